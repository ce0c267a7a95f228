"""A worker on this machine."""

import atexit
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Protocol, TypeVar, cast

from kernelforge.errors import BuildError

Result = TypeVar("Result")
_SERVE = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]);"
    "from kernelforge.workers.server import serve; serve(sys.argv[2], int(sys.argv[3]))"
)


class WorkerLostError(BuildError):
    """The task ended its process, or took too long over something that it had asked to be watched."""

    def __init__(self, reason: str, subject: object = None, was_killed: bool = False) -> None:
        super().__init__(reason, subject, was_killed)
        #: `was_killed` means from outside, as for lack of memory, and so maybe through no fault of the subject.
        self.reason, self.subject, self.was_killed = reason, subject, was_killed

    def __str__(self) -> str:
        return f"a worker {self.reason}"


class WorkerGoneError(BuildError):
    """The worker was closed, or its machine left the cluster. It takes no more tasks."""


class Worker(Protocol):
    def call(self, task: Callable[..., Result], *arguments: object) -> Result:
        """Run a module's function, one at a time. After a WorkerLostError, the next call gets a new process."""

    def restart(self) -> None:
        """Give the next call a new process."""

    def close(self) -> None:
        """Any thread may call this, and it ends a running call."""


def _search_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


class _Server:
    def __init__(self, module: str) -> None:
        self.requests, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-c", _SERVE, json.dumps(_search_path()), module, str(theirs.fileno())]
            # In a session of its own, it sees no Ctrl-C. Its stdout is stderr, since ours is kept for results.
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=2, pass_fds=[theirs.fileno()], start_new_session=True
            )
        atexit.register(self._stop)

    def _stop(self) -> None:
        self.requests.close()
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(5)


_servers: dict[str, _Server] = {}
_starting = threading.Lock()


def start_server(module: str) -> socket.socket:
    """The server whose workers start with this module imported. This does not wait for the import."""
    with _starting:
        if module not in _servers or _servers[module].process.poll() is not None:
            _servers[module] = _Server(module)
        return _servers[module].requests


class _Process:
    def __init__(self, module: str) -> None:
        (self._socket, channel), (self._control, control) = socket.socketpair(), socket.socketpair()
        self._connection = Connection(os.dup(self._socket.fileno()))
        self._is_up, self._ending, self._status = False, threading.Lock(), b""
        with channel, control:
            socket.send_fds(start_server(module), [b"."], [channel.fileno(), control.fileno()])
        self._scratch = tempfile.mkdtemp(prefix="kernelforge-")
        self._connection.send((self._scratch, _search_path()))

    def run(self, task: Callable[..., Any], arguments: tuple[object, ...]) -> tuple[str, Any]:
        """The worker's answer: a result, or an error."""
        subject = seconds = None
        try:
            if not self._is_up:
                self._connection.recv()
                self._is_up = True
            self._connection.send((task, arguments))
            while self._connection.poll(seconds):
                kind, value = self._connection.recv()
                if kind != "watch":
                    return kind, value
                subject, seconds = value
        except (EOFError, OSError):
            raise self._loss(subject) from None
        raise WorkerLostError(f"did not finish within {seconds:g} s", subject)

    def _loss(self, subject: object) -> WorkerLostError:
        status = int(self.end() or -signal.SIGKILL)
        if status == -signal.SIGKILL:
            return WorkerLostError("was killed, perhaps for lack of memory", subject, True)
        if status >= 0:
            return WorkerLostError(f"exited with status {status}", subject)
        return WorkerLostError(f"crashed: {signal.strsignal(-status)}", subject)

    def end(self) -> bytes:
        """Wait until it has let go of its device and its files. Returns its exit status, if it had begun."""
        with self._ending, contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)
            try:
                self._status = self._status or (self._control.recv(16) if self._is_up else b"")
            finally:
                self._socket.shutdown(socket.SHUT_RDWR)
        # Its keeper does this too, if it has begun.
        shutil.rmtree(self._scratch, ignore_errors=True)
        return self._status

    def __del__(self) -> None:
        self._socket.close()
        self._control.close()


class LocalWorker:
    """Its process starts at the first call, with `module` imported."""

    def __init__(self, module: str) -> None:
        self._module, self._lock, self._is_closed = module, threading.Lock(), False
        self._process: _Process | None = None

    def call(self, task: Callable[..., Result], *arguments: object) -> Result:
        with self._lock:
            self._check_open()
            try:
                process = self._process = self._process or _Process(self._module)
            except OSError as error:
                raise BuildError(f"cannot start a worker process: {error.strerror}") from None
        try:
            kind, value = process.run(task, arguments)
            if isinstance(value, WorkerLostError):
                raise value
        except BaseException:
            # After an interrupt too, or the next call would get this one's answer.
            self.restart()
            self._check_open()
            raise
        if kind == "error":
            raise value
        return cast(Result, value)

    def restart(self) -> None:
        with self._lock:
            process, self._process = self._process, None
        if process:
            process.end()

    def close(self) -> None:
        self._is_closed = True
        self.restart()

    def _check_open(self) -> None:
        if self._is_closed:
            raise WorkerGoneError("the worker was closed") from None
