"""Lowering and compiling in workers, on this machine or a cluster."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import TYPE_CHECKING, NamedTuple

from kernelforge.compiler import toolchain
from kernelforge.compiler.objects import ObjectPlan, object_parts
from kernelforge.errors import BuildError, KernelError, OutOfHostMemoryError, describe_error
from kernelforge.frontend.declaration import Kernel
from kernelforge.frontend.loader import Parcel
from kernelforge.keys import Json
from kernelforge.progress import Progress
from kernelforge.store.cache import Cache, Object
from kernelforge.workers.limits import usable_bytes, usable_cores
from kernelforge.workers.pool import Pool
from kernelforge.workers.process import LocalWorker, Result, WorkerLostError
from kernelforge.workers.server import watched

if TYPE_CHECKING:
    from kernelforge.workers.cluster import Cluster

#: Lowering one kernel, or compiling one object, is taken to hang after this.
MOST_SECONDS = 900
#: The memory that one job takes at its peak: a worker with TileLang, and nvcc.
_JOB_BYTES = 1 << 30
_NO_MEMORY = "a compiler ran out of memory, or was killed, even at -j 1; give the build at least 2 GiB"
_PRELOADED = "kernelforge.compiler.worker"


class Lowered(NamedTuple):
    kernel: Kernel
    source: str
    entry: Json


class Compiler:
    """`start` runs jobs in threads, a few at a time and in order, and they hand their steps to the workers."""

    def __init__(self, pool: Pool, niceness: int) -> None:
        self._pool, self._niceness, self._jobs = pool, niceness, ThreadPoolExecutor(2 * pool.size)

    def start(self, job: Callable[..., Result], *arguments: object) -> Future[Result]:
        return self._jobs.submit(job, *arguments)

    def lower(self, plan: ObjectPlan) -> list[Callable[[], Lowered]]:
        """For each kernel, a function that waits for it. This and `compile` raise KernelError for a kernel's fault."""
        parcel, parts = Parcel.of(plan.op), object_parts(plan.op, plan.kernels[0].target)
        return [
            self._step(f"lower {kernel}", _lower, parcel, parts, kernel, plan.name(at))
            for at, kernel in enumerate(plan.kernels)
        ]

    def compile(self, lowered: Sequence[Lowered]) -> Object:
        kernels = [each.kernel for each in lowered]
        # Each kernel's source is named after it, so that the compiler's log says which one is at fault.
        text = "".join(f'#line 1 "{each.kernel}"\n{each.source}\n' for each in lowered)
        versions = toolchain.compile_versions(kernels[0].target)
        try:
            binary = self._step("compile", _compile, versions, kernels[0], text)()
        except KernelError as error:
            at_fault = [kernel for kernel in kernels if str(kernel) in error.reason] or kernels
            raise KernelError(f"compile {', '.join(map(str, at_fault))}", error.reason) from None
        return Object(binary, [each.entry for each in lowered])

    def _step(self, doing: str, task: Callable[..., Result], *arguments: object) -> Callable[[], Result]:
        future: Future[Result] = self._pool.submit(_in_time, MOST_SECONDS, self._niceness, task, *arguments)

        def wait() -> Result:
            try:
                return future.result()
            except OutOfHostMemoryError as error:
                raise BuildError(f"{_NO_MEMORY}: {error}") from None
            except WorkerLostError as lost:
                if lost.was_killed:
                    raise BuildError(_NO_MEMORY) from None
                raise KernelError(doing, f"the compiler {lost.reason}") from None

        return wait

    def close(self) -> None:
        self._jobs.shutdown(wait=False, cancel_futures=True)
        self._pool.close()
        self._jobs.shutdown()


def default_jobs() -> int:
    """One for each core that this process may use, as far as its memory goes. One job's share is left for itself."""
    return max(1, int(min(usable_cores(), usable_bytes() / _JOB_BYTES - 1)))


@contextlib.contextmanager
def open_compiler(
    jobs: int | None, cluster: "Cluster | None", progress: Progress, *, in_background: bool = False
) -> Iterator[Compiler]:
    """Its workers end with it however that ends. In the background, they yield to a process that times kernels."""
    size = jobs or (max(cluster.cores, 1) if cluster else default_jobs())
    workers = [(cluster.worker if cluster else LocalWorker)(_PRELOADED) for _ in range(size)]
    compiler = Compiler(Pool(workers, progress), 10 if in_background else 0)
    try:
        yield compiler
    finally:
        compiler.close()


def compile_objects(
    cache: Cache, plans: Sequence[ObjectPlan], compiler: Compiler, progress: Progress
) -> dict[str, Object]:
    """Each is stored as soon as it is made. Returns them by key."""

    def make(plan: ObjectPlan) -> tuple[ObjectPlan, Object]:
        return plan, compiler.compile([wait() for wait in compiler.lower(plan)])

    made: dict[str, Object] = {}
    with progress.task("compiling", sum(len(plan.kernels) for plan in plans)) as advance:
        for done in as_completed([compiler.start(make, plan) for plan in plans]):
            plan, made[plan.key] = done.result()
            cache.write_object(plan.key, made[plan.key])
            for _ in plan.kernels:
                advance()
    return made


# The rest runs in a worker.


def _in_time(seconds: float, niceness: int, task: Callable[..., Result], *arguments: object) -> Result:
    os.nice(max(niceness - os.nice(0), 0))
    with watched(None, seconds):
        return task(*arguments)


def _check_alike(wanted: dict[str, str], found: dict[str, str]) -> None:
    """Otherwise a node would make other bytes than the key promises."""
    for name in {**wanted, **found}:
        if wanted.get(name) != found.get(name):
            raise BuildError(
                f"a worker on {os.uname().nodename} differs from this command in {name}: it has {found.get(name)},"
                f" not {wanted.get(name)}; every node needs the same kernelforge, plugin packages and compiler"
            )


def _lower(parcel: Parcel, parts: dict[str, str], kernel: Kernel, name: str) -> Lowered:
    op = parcel.open()
    _check_alike(parts, object_parts(op, kernel.target))
    from kernelforge.compiler.worker import lower

    try:
        return Lowered(kernel, *lower(op.package, op.signature, kernel, name))
    except Exception as error:
        reason = str(error) if isinstance(error, BuildError) else describe_error(error, op.package)
        raise KernelError(f"lower {kernel}", reason) from None


def _compile(versions: dict[str, str], first: Kernel, text: str) -> bytes:
    _check_alike(versions, toolchain.compile_versions(first.target))
    return toolchain.compile_object(first.target, text)
