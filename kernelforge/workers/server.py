"""The far side of a worker: a server that imports a slow module once, and forks a worker for each request.

Each worker has a keeper, its parent. When the worker's owner hangs up or dies, the keeper kills it with all that it
started, which it can do even while a kernel spins. It then removes the worker's files and reports how it ended.
"""

import contextlib
import gc
import importlib
import os
import resource
import shutil
import signal
import socket
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import NoReturn

from kernelforge.errors import BuildError, KernelForgeError
from kernelforge.workers.process import WorkerLostError

#: The connection to this process's owner, if it is a worker.
_owner: Connection | None = None
_watched: list[tuple[object, float | None]] = [(None, None)]


@contextlib.contextmanager
def watched(subject: object, seconds: float) -> Iterator[None]:
    """If the worker dies within this, or takes longer, its owner blames the subject."""
    if _owner is None:
        yield
        return
    _watched.append((subject, seconds))
    _owner.send(("watch", _watched[-1]))
    try:
        yield
    finally:
        _watched.pop()
        _owner.send(("watch", _watched[-1]))


def give_up(reason: str) -> NoReturn:
    """End a worker that is no longer to be trusted, with no tidying that could fail. The subject is blamed."""
    if _owner is None:
        raise BuildError(reason)
    _owner.send(("error", WorkerLostError(reason, _watched[-1][0])))
    os._exit(1)


def serve(module: str, descriptor: int) -> None:
    # An import that is cut short can then remove its temporary files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        importlib.import_module(module)
    except KeyboardInterrupt:
        os._exit(0)
    except Exception:
        # A task that needs the module imports it again, and its owner then hears of the error.
        pass
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = socket.socket(fileno=descriptor)

    def start(channel: int, control: int) -> None:
        requests.close()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        _keep(channel, socket.socket(fileno=control))

    while descriptors := socket.recv_fds(requests, 1, 2)[1]:
        _fork(start, *descriptors)
        for each in descriptors:
            os.close(each)
    os._exit(0)


def _fork(run: Callable[..., None], *arguments: object) -> int:
    if pid := os.fork():
        return pid
    try:
        run(*arguments)
    except (ConnectionError, EOFError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _keep(channel: int, control: socket.socket) -> None:
    owner = Connection(channel)
    scratch, sys.path[:] = owner.recv()

    def work() -> None:
        control.close()
        os.setpgid(0, 0)
        _work(owner, scratch)

    worker = _fork(work)
    owner.close()
    with contextlib.suppress(OSError):
        os.setpgid(worker, worker)

    def kill() -> None:
        with contextlib.suppress(OSError):
            os.killpg(worker, signal.SIGKILL)

    def kill_on_hang_up() -> None:
        with contextlib.suppress(OSError):
            control.recv(1)
        kill()

    threading.Thread(target=kill_on_hang_up, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    kill()
    shutil.rmtree(scratch, ignore_errors=True)
    control.sendall(str(status).encode())


def _work(owner: Connection, scratch: str) -> None:
    global _owner
    _owner, tempfile.tempdir = owner, scratch
    os.chdir("/")
    # A compiler must not keep the connection open after this process has died.
    os.set_inheritable(owner.fileno(), False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    owner.send(("result", None))
    while True:
        try:
            task, arguments = owner.recv()
            reply = "result", task(*arguments)
        except KernelForgeError as error:
            reply = "error", error
        except Exception:
            reply = "error", BuildError(f"a worker failed:\n{traceback.format_exc().rstrip()}")
        owner.send(reply)
