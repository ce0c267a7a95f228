"""Objects: grouping kernels into translation units, and compiling the missing ones in parallel."""

import os
import signal
import threading
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from kernelforge.compiler import toolchain
from kernelforge.compiler.digest import digest, source_digest
from kernelforge.errors import BuildError
from kernelforge.keys import Json
from kernelforge.ops.declaration import Kernel, Op
from kernelforge.progress import Progress
from kernelforge.signature import Signature
from kernelforge.store.cache import Cache, Object

if TYPE_CHECKING:
    from concurrent.futures import Future

# nvcc spends about a second on TileLang's headers in each translation unit, and a tenth of that on a kernel.
GROUP_SIZE = 16


class ObjectPlan(NamedTuple):
    key: str
    op: Op
    kernels: tuple[Kernel, ...]

    def name(self, index: int) -> str:
        """A kernel's name, as profilers show it. The key makes it unique within any library."""
        kernel = self.kernels[index]
        return f"{self.op.name}_{kernel.family.dtype}_{kernel.config.strategy}_{self.key[:10]}_{index}"


def kernel_source(op: Op) -> str:
    """A digest of an op's kernel source and the helpers that it uses."""
    return source_digest(f"{op.package}.kernel")[:16]


def plan_objects(op: Op, groups: Iterable[Iterable[Kernel]]) -> list[ObjectPlan]:
    """Cut groups of one op's kernels for one target into objects. Kernels of different groups never share one."""
    ordered = [sorted(set(group)) for group in groups]
    target = ordered[0][0].target
    tools = toolchain.compile_versions(target), toolchain.compile_flags(target)
    common = digest(kernel_source(op), source_digest("kernelforge.compiler.lower"), op.signature, tools)
    parts = {tuple(group[at : at + GROUP_SIZE]) for group in ordered for at in range(0, len(group), GROUP_SIZE)}
    return [ObjectPlan(digest(common, part), op, part) for part in sorted(parts)]


def compile_objects(cache: Cache, plans: Sequence[ObjectPlan], jobs: int | None, progress: Progress) -> None:
    """Lower every kernel, compile each object once its kernels are ready, and store it."""
    if not plans:
        return
    import multiprocessing
    import queue
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

    # Workers fork from a server that has imported TileLang, so that its seconds of import are spent once.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["kernelforge.compiler.worker"])
    total = sum(len(plan.kernels) for plan in plans)
    pool = ProcessPoolExecutor(min(jobs or len(os.sched_getaffinity(0)), total), context, _start_worker)
    finished: queue.SimpleQueue[tuple[ObjectPlan, int | None, Future[object]]] = queue.SimpleQueue()
    lowered: dict[str, dict[int, tuple[str, Json]]] = {plan.key: {} for plan in plans}

    def watch(plan: ObjectPlan, index: int | None, future: "Future[object]") -> None:
        future.add_done_callback(lambda done: finished.put((plan, index, done)))

    try:
        with progress.task("compiling", total + len(plans)) as advance:
            for plan in plans:
                for at, kernel in enumerate(plan.kernels):
                    watch(plan, at, pool.submit(_lower, plan.op.package, plan.op.signature, kernel, plan.name(at)))
            for _ in range(total + len(plans)):
                plan, index, future = finished.get()
                result, ready = future.result(), lowered[plan.key]
                if isinstance(result, bytes):
                    cache.write_object(plan.key, Object(result, [ready[at][1] for at in sorted(ready)]))
                    ready.clear()
                elif isinstance(result, tuple) and index is not None:
                    ready[index] = result
                    if len(ready) == len(plan.kernels):
                        watch(plan, None, pool.submit(_compile, plan.kernels, [ready[at][0] for at in sorted(ready)]))
                advance()
    except BrokenProcessPool:
        raise BuildError("a compiler process died; if memory ran out, try a smaller -j") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    import multiprocessing

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    # Ctrl-C is the parent's to report.
    signal.signal(signal.SIGINT, lambda *_: os._exit(1))
    threading.Thread(target=exit_with_parent, daemon=True).start()


def _lower(package: str, signature: Signature, kernel: Kernel, name: str) -> tuple[str, Json]:
    try:
        from kernelforge.compiler.worker import lower

        source, entry = lower(package, signature, kernel, name)
    except Exception as error:
        cause = error if isinstance(error, BuildError) else f"{type(error).__name__}: {error}"
        raise BuildError(f"cannot lower {kernel}: {cause}") from None
    return source, entry


def _compile(kernels: Sequence[Kernel], sources: Sequence[str]) -> bytes:
    # Each kernel's source is named after it, so that the compiler's log says which one is at fault.
    text = "".join(f'#line 1 "{kernel}"\n{source}\n' for kernel, source in zip(kernels, sources, strict=True))
    try:
        return toolchain.compile_object(kernels[0].target, text)
    except BuildError as error:
        raise BuildError(f"cannot compile {kernels[0].family.op} for {kernels[0].target.name}: {error}") from None
