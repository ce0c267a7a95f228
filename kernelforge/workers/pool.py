"""Several workers that take tasks from one queue."""

import queue
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from kernelforge.workers.process import Result, Worker, WorkerLostError


def call_again_if_killed(worker: Worker, task: Callable[..., Result], *arguments: object) -> Result:
    try:
        return worker.call(task, *arguments)
    except WorkerLostError as lost:
        if not lost.was_killed:
            raise
    return worker.call(task, *arguments)


class Pool:
    def __init__(self, workers: Sequence[Worker]) -> None:
        self.size, self._workers, self._threads = len(workers), workers, ThreadPoolExecutor(len(workers))
        # The worker that was used last is warm, and one that is never needed never starts.
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in workers:
            self._idle.put(worker)

    def submit(self, task: Callable[..., Result], *arguments: object) -> Future[Result]:
        def run() -> Result:
            worker = self._idle.get()
            try:
                return call_again_if_killed(worker, task, *arguments)
            finally:
                self._idle.put(worker)

        return self._threads.submit(run)

    def close(self) -> None:
        """Ends the running tasks, and cancels the others."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()
        self._threads.shutdown()
