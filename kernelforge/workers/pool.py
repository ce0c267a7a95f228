"""Several workers that take tasks from one queue."""

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from kernelforge.errors import OutOfHostMemoryError
from kernelforge.progress import SILENT, Progress
from kernelforge.workers.process import Result, Worker, WorkerLostError


def call_again_if_killed(worker: Worker, task: Callable[..., Result], *arguments: object) -> Result:
    try:
        return worker.call(task, *arguments)
    except WorkerLostError as lost:
        if not lost.was_killed:
            raise
    return worker.call(task, *arguments)


class Pool:
    """Where a task runs out of memory, the pool halves its workers and runs it again, until one worker is left."""

    def __init__(self, workers: Sequence[Worker], progress: Progress = SILENT) -> None:
        self.size, self._workers, self._threads = len(workers), workers, ThreadPoolExecutor(len(workers))
        # The worker that was used last is warm, and one that is never needed never starts.
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in workers:
            self._idle.put(worker)
        self._progress, self._lock = progress, threading.Lock()
        #: How many workers are in service, and how many should be.
        self._serving = self._wanted = self.size

    def submit(self, task: Callable[..., Result], *arguments: object) -> Future[Result]:
        def run() -> Result:
            while True:
                worker, serving = self._take()
                try:
                    return call_again_if_killed(worker, task, *arguments)
                except (OutOfHostMemoryError, WorkerLostError) as error:
                    if serving == 1 or (isinstance(error, WorkerLostError) and not error.was_killed):
                        raise
                    self._shrink(serving // 2)
                finally:
                    self._idle.put(worker)

        return self._threads.submit(run)

    def _take(self) -> tuple[Worker, int]:
        """An idle worker, and how many are in service. Those that are no longer wanted are ended first."""
        while True:
            worker = self._idle.get()
            with self._lock:
                if self._serving <= self._wanted:
                    return worker, self._serving
                self._serving -= 1
            worker.restart()

    def _shrink(self, size: int) -> None:
        with self._lock:
            if size < self._wanted:
                self._wanted = size
                self._progress.notice(f"a compiler ran out of memory; going on with -j {size}")

    def close(self) -> None:
        """Ends the running tasks, and cancels the others."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()
        self._threads.shutdown()
