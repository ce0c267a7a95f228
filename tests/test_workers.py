import os
import signal
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kernelforge import BuildError
from kernelforge.tuner.jobs import PRELOADED
from kernelforge.workers.pool import Pool
from kernelforge.workers.process import LocalWorker, WorkerGoneError, WorkerLostError
from tests.helpers import python


@pytest.fixture
def worker():
    worker = LocalWorker("json")
    yield worker
    worker.close()


@pytest.mark.parametrize(
    ("task", "arguments", "reason"),
    [
        (os.abort, (), "crashed: Aborted"),
        (os._exit, (3,), "exited with status 3"),
        (signal.raise_signal, (9,), "was killed"),
    ],
)
def test_a_task_that_ends_its_process_is_named_and_the_next_gets_a_new_one(worker, task, arguments, reason):
    first = worker.call(os.getpid)
    with pytest.raises(WorkerLostError, match=reason):
        worker.call(task, *arguments)
    assert worker.call(os.getpid) != first


def test_an_error_leaves_the_process_as_it_is(worker):
    first = worker.call(os.getpid)
    with pytest.raises(BuildError, match="ValueError: invalid literal"):
        worker.call(int, "x")
    assert worker.call(os.getpid) == first


def test_the_answer_of_an_interrupted_call_never_reaches_the_next(worker):
    """Ray cancels a task in this way."""
    worker.call(int)
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            worker.call(os.system, f"kill -USR1 {os.getpid()}; sleep 5")
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert worker.call(int, "7") == 7


def test_the_tuners_server_leaves_cuda_to_its_workers():
    """Importing TVM-FFI or TileLang starts the driver, which a forked process could then not use."""
    program = f"import sys, {PRELOADED}; print({{'tvm_ffi', 'tilelang'}} & sys.modules.keys())"
    assert python(program) == "set()\n"


def test_closing_ends_a_task_with_its_children_and_removes_its_files(worker, tmp_path):
    scratch, marker = worker.call(tempfile.gettempdir), tmp_path / "pid"
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(worker.call, subprocess.call, ["sh", "-c", 'echo $$ > "$0"; exec sleep 1000', marker])
        while not (marker.exists() and marker.read_text()):
            time.sleep(0.01)
        worker.close()
        with pytest.raises(WorkerGoneError):
            running.result()
    assert not os.path.exists(scratch)
    # An orphan that nothing has reaped has an empty command line.
    command, deadline = Path("/proc", marker.read_text().strip(), "cmdline"), time.monotonic() + 60
    while command.exists() and command.read_bytes():
        assert time.monotonic() < deadline


def test_a_pool_runs_a_task_again_when_its_worker_is_killed(worker, tmp_path):
    marker = repr(str(tmp_path / "x"))
    once = f"import os\nif not os.path.exists({marker}): open({marker}, 'w'); os.kill(os.getpid(), 9)"
    pool = Pool([worker])
    assert (pool.submit(exec, once).result(), (tmp_path / "x").exists()) == (None, True)
    pool.close()
