"""Objects: grouping kernels into translation units, and the keys that those have."""

from collections.abc import Iterable
from typing import NamedTuple

from kernelforge.compiler import toolchain
from kernelforge.compiler.digest import compiler_digest, digest
from kernelforge.compiler.sources import sources_of
from kernelforge.frontend.declaration import Kernel, Op, TracedOp
from kernelforge.targets import Target
from kernelforge.tilelang_versions import OLDEST_TILELANG, TILELANG

# nvcc spends about a second on TileLang's headers in each translation unit, and a tenth of that on a kernel.
GROUP_SIZE = 16
_LOWERING, _LOWERING_SAVED = "kernelforge.compiler.lower", "kernelforge.compiler.lower_saved"


class ObjectPlan(NamedTuple):
    key: str
    op: Op
    kernels: tuple[Kernel, ...]

    def name(self, index: int) -> str:
        """A kernel's name, as profilers show it. The key makes it unique within any library."""
        kernel = self.kernels[index]
        return f"{self.op.name}_{kernel.family.dtype}_{kernel.config.strategy}_{self.key[:10]}_{index}"


def kernel_source(op: Op) -> str:
    """A digest of all the source that shapes an op's kernels. It is the same on a machine that has no compiler."""
    return "" if isinstance(op, TracedOp) else sources_of(op).digest


def traced_programs(op: Op, kernels: Iterable[Kernel]) -> list[object]:
    """What takes the place of its source in the keys of a `jit` entry's kernels."""
    return list(map(op.identity, kernels)) if isinstance(op, TracedOp) else []


def saved_parts(target: Target) -> dict[str, str]:
    """What the keys of all saved programs have in common, by name."""
    toolchain.require_tilelang(OLDEST_TILELANG, "a recording or a jit entry")
    return _tool_parts(_LOWERING_SAVED, target)


def _tool_parts(lowering: str, target: Target) -> dict[str, str]:
    return {
        "kernelforge's lowering code": compiler_digest(lowering)[:16],
        **toolchain.compile_versions(target),
        "the compiler's flags": " ".join(toolchain.compile_flags(target)),
    }


def object_parts(op: Op, target: Target) -> dict[str, str]:
    """What the keys of an op's objects have in common, by name."""
    signature = {"the op's signature": digest(op.signature)[:16]}
    if isinstance(op, TracedOp):
        return signature | saved_parts(target)
    toolchain.require_tilelang(OLDEST_TILELANG if op.plugin else TILELANG, op.name)
    sources = sources_of(op)
    torch = {"torch": toolchain.package_version("torch", "torch")} if sources.imports_torch else {}
    return {**sources.parts, **torch, **signature, **_tool_parts(_LOWERING, target)}


def plan_objects(op: Op, groups: Iterable[Iterable[Kernel]]) -> list[ObjectPlan]:
    """Cut groups of one op's kernels for one target into objects. Kernels of different groups never share one."""
    ordered = [sorted(set(group)) for group in groups]
    common = digest(object_parts(op, ordered[0][0].target))
    parts = {tuple(group[at : at + GROUP_SIZE]) for group in ordered for at in range(0, len(group), GROUP_SIZE)}
    return [ObjectPlan(digest(common, part, *traced_programs(op, part)), op, part) for part in sorted(parts)]
