"""Lowering and compiling in workers, on this machine or a cluster."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import TYPE_CHECKING

from kernelforge.compiler import tasks, toolchain
from kernelforge.compiler.flags import Setting
from kernelforge.compiler.lowered import Lowered, Subject
from kernelforge.compiler.objects import ObjectPlan, object_parts, saved_parts
from kernelforge.errors import BuildError, KernelError, OutOfHostMemoryError, printable
from kernelforge.frontend.declaration import Kernel, TracedOp
from kernelforge.frontend.loader import Parcel
from kernelforge.frontend.saved import SavedProgram
from kernelforge.progress import Progress
from kernelforge.store.cache import Cache, Object
from kernelforge.workers.limits import usable_bytes, usable_cores
from kernelforge.workers.pool import Pool
from kernelforge.workers.process import LocalWorker, Result, WorkerLostError

if TYPE_CHECKING:
    from kernelforge.workers.cluster import Cluster

#: Lowering one kernel, or compiling one object, is taken to hang after this.
MOST_SECONDS = 900
#: The memory that one job takes at its peak: a worker with TileLang, and nvcc.
_JOB_BYTES = 1 << 30
_NO_MEMORY = "a compiler ran out of memory, or was killed, even at -j 1; give the build at least 2 GiB"
#: What a compiler says when two kernels bring the same prelude, and that has no include guard, or when their dynamic
#: shared memory has one name and two types.
_DEFINED_TWICE = r"redefinition|already been (defined|declared)|incompatible with previous"
_PRELOADED = "kernelforge.compiler.worker"


class Compiler:
    """`start` runs jobs in threads, a few at a time and in order, and they hand their steps to the workers."""

    def __init__(self, pool: Pool, niceness: int) -> None:
        self._pool, self._niceness, self._jobs = pool, niceness, ThreadPoolExecutor(2 * pool.size)

    def start(self, job: Callable[..., Result], *arguments: object) -> Future[Result]:
        return self._jobs.submit(job, *arguments)

    def lower(self, plan: ObjectPlan) -> list[Callable[[], Lowered]]:
        """For each kernel, a function that waits for it. This and `compile` raise KernelError for a kernel's fault."""
        if isinstance(op := plan.op, TracedOp):
            return [self._lower_traced(op, kernel, plan.name(at)) for at, kernel in enumerate(plan.kernels)]
        parcel, parts = Parcel.of(plan.op), object_parts(plan.op, plan.kernels[0].target)
        return [
            self._step(f"lower {kernel}", tasks.lower_kernel, parcel, parts, kernel, plan.name(at))
            for at, kernel in enumerate(plan.kernels)
        ]

    def _lower_traced(self, op: TracedOp, kernel: Kernel, name: str) -> Callable[[], Lowered]:
        try:
            saved, *arguments = op.program(kernel)
        except KernelError as error:
            failed: Future[Lowered] = Future()
            failed.set_exception(error)
            return failed.result
        return self.lower_saved(saved, kernel, name, *arguments)

    def lower_saved(self, saved: SavedProgram, subject: Subject, *arguments: object) -> Callable[[], Lowered]:
        """The arguments are the rest of `lower_saved`'s."""
        parts = saved_parts(subject.target)
        return self._step(f"lower {subject}", tasks.lower_program, parts, saved, subject, *arguments)

    def compile(self, lowered: Sequence[Lowered]) -> Object:
        """Kernels with the same flags and headers share an image. An entry says where its own lies in the binary."""
        alike: dict[Setting, list[int]] = {}
        for place, each in enumerate(lowered):
            alike.setdefault(each.setting, []).append(place)
        binary, entries = b"", [each.entry for each in lowered]
        pending = [(places, self._image([lowered[place] for place in places])) for places in alike.values()]
        while pending:
            places, wait = pending.pop(0)
            try:
                image = wait()
            except KernelError as error:
                if len(places) == 1 or not re.search(_DEFINED_TWICE, error.reason):
                    raise
                pending += [([place], self._image([lowered[place]])) for place in places]
                continue
            for place in places:
                entries[place] = {**entries[place], "image": [len(binary), len(binary) + len(image)]}
            binary += image
        return Object(binary, entries)

    def _image(self, lowered: Sequence[Lowered]) -> Callable[[], bytes]:
        kernels, target = [each.kernel for each in lowered], lowered[0].kernel.target
        # Each kernel's source is named after it, so that the compiler's log says which one is at fault.
        names = [re.sub(r'["\\]', "'", printable(str(kernel))) for kernel in kernels]
        text = "".join(f'#line 1 "{name}"\n{each.source}\n' for name, each in zip(names, lowered, strict=True))
        versions, setting = toolchain.compile_versions(target), lowered[0].setting
        compiled = self._step("compile", tasks.compile_source, versions, target, setting.head + text, setting)

        def wait() -> bytes:
            try:
                image: bytes = compiled()
            except KernelError as error:
                at_fault = [kernel for kernel in kernels if str(kernel) in error.reason] or kernels
                raise KernelError(f"compile {', '.join(map(str, at_fault))}", error.reason) from None
            return image

        return wait

    def _step(self, doing: str, task: Callable[..., Result], *arguments: object) -> Callable[[], Result]:
        future: Future[Result] = self._pool.submit(tasks.in_time, MOST_SECONDS, self._niceness, task, *arguments)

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
