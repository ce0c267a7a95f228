"""Workers on a Ray cluster. Each is a local worker inside a Ray task or actor, so it fails just as one does here.

All that a task needs travels in its arguments, and all that it makes in its result.
"""

import contextlib
import functools
import logging
import os
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from kernelforge.errors import BuildError, KernelForgeError, printable
from kernelforge.workers.process import LocalWorker, Result, WorkerGoneError

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError:
    raise BuildError("--ray needs Ray; install it with `pip install 'kernelforge-aot[ray]'`") from None

#: How often Ray runs a task again when its own worker or its node dies.
_RETRIES = 5
_CONNECT_SECONDS = 10
_local_worker = functools.cache(LocalWorker)


class Node(NamedTuple):
    id: str
    cores: int
    gpus: int


def _run(module: str, task: Callable[..., Any] | None, arguments: tuple[object, ...]) -> tuple[bool, Any]:
    """No task means a restart. Errors are returned, since Ray would wrap them in a traceback."""
    try:
        if task is None:
            _local_worker(module).restart()
        return True, task and _local_worker(module).call(task, *arguments)
    except KernelForgeError as error:
        return False, error


class _Host:
    def run(self, module: str, task: Callable[..., Any] | None, arguments: tuple[object, ...]) -> tuple[bool, Any]:
        return _run(module, task, arguments)


class RayWorker:
    def __init__(self, module: str, start: Callable[..., Any], stop: Callable[[Any], None]) -> None:
        """`start` takes the arguments of `_run`. `stop` takes the reference to its result, or None between calls."""
        self._module, self._start, self._stop = module, start, stop
        self._running, self._lock, self._is_closed = None, threading.Lock(), False

    def call(self, task: Callable[..., Result], *arguments: object) -> Result:
        result: Result = self._send(task, arguments)
        return result

    def restart(self) -> None:
        self._send(None, ())

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._stop(self._running)

    def _send(self, task: Callable[..., Any] | None, arguments: tuple[object, ...]) -> Any:
        with self._lock:
            if self._is_closed:
                raise WorkerGoneError("the worker was closed")
            self._running = running = self._start(self._module, task, arguments)
        try:
            while not ray.wait([running], timeout=0.2)[0]:
                if self._is_closed:
                    raise WorkerGoneError("the worker was closed")
            succeeded, value = ray.get(running)
        except ray.exceptions.ActorUnschedulableError:
            raise WorkerGoneError("a node has left the Ray cluster") from None
        except ray.exceptions.RayError as error:
            raise WorkerGoneError(_describe(error)) from None
        finally:
            self._running = None
        if not succeeded:
            raise value
        return value


def _describe(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    advice = "; each node needs this version of kernelforge" * ("kernelforge" in lines[-1])
    return f"Ray could not run a task: {printable(lines[-1])}{advice}"


class Cluster:
    def __init__(self) -> None:
        self._task = ray.remote(num_cpus=1, max_retries=_RETRIES)(_run)
        self._actor = ray.remote(num_cpus=0, max_restarts=_RETRIES, max_task_retries=_RETRIES)(_Host)

    @property
    def cores(self) -> int:
        return int(ray.cluster_resources().get("CPU", 0))

    def nodes(self) -> list[Node]:
        alive = {each["NodeID"]: each["Resources"] for each in ray.nodes() if each["Alive"]}
        return [Node(name, int(has.get("CPU", 0)), int(has.get("GPU", 0))) for name, has in sorted(alive.items())]

    def worker(self, module: str) -> RayWorker:
        """Each call is a task for one core of any node."""
        return RayWorker(module, self._task.remote, lambda running: None if running is None else ray.cancel(running))

    def worker_on(self, node: Node, module: str, *, gpus: int) -> RayWorker:
        """It has its GPUs to itself until it is closed. Its first call waits until they are free."""
        place = NodeAffinitySchedulingStrategy(node.id, soft=False)
        actor: Any = self._actor.options(num_gpus=gpus, scheduling_strategy=place).remote()
        return RayWorker(module, actor.run.remote, lambda _: ray.kill(actor))


def _check_reachable(address: str) -> None:
    """Ray itself would try for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port) or parts.path:
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except ValueError:
        raise BuildError(f'--ray takes the HOST:PORT of a head node, or "auto", not {printable(address)}') from None
    except OSError as error:
        raise BuildError(f"no Ray cluster answers at {printable(address)}: {error.strerror or error}") from None


@contextlib.contextmanager
def connect(address: str) -> Iterator[Cluster]:
    """Join a running cluster. This never starts one."""
    if address != "auto":
        _check_reachable(address)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise BuildError(f"cannot join the Ray cluster at {printable(address)}: {str(error).strip()}") from None
    try:
        yield Cluster()
    finally:
        ray.shutdown()
