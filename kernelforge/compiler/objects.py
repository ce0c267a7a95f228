"""Objects: grouping kernels into translation units, and the keys that those have."""

import functools
import importlib.util
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from kernelforge.compiler import toolchain
from kernelforge.compiler.digest import digest, module_digests, source_digest
from kernelforge.frontend.declaration import Kernel, Op
from kernelforge.frontend.loader import FOLDER, source_files
from kernelforge.store.files import checksum
from kernelforge.targets import Target

# nvcc spends about a second on TileLang's headers in each translation unit, and a tenth of that on a kernel.
GROUP_SIZE = 16
_LOWERING = "kernelforge.compiler.lower"


class ObjectPlan(NamedTuple):
    key: str
    op: Op
    kernels: tuple[Kernel, ...]

    def name(self, index: int) -> str:
        """A kernel's name, as profilers show it. The key makes it unique within any library."""
        kernel = self.kernels[index]
        return f"{self.op.name}_{kernel.family.dtype}_{kernel.config.strategy}_{self.key[:10]}_{index}"


@functools.cache
def _source_digests(op: Op) -> dict[str, str]:
    """Those of an op's kernel source and the helpers that it uses, by name."""
    digests = module_digests(f"{op.package}.kernel")
    if op.plugin and (package := importlib.util.find_spec(op.package)):
        # There is no telling which of these a kernel reads.
        folder = Path(next(iter(package.submodule_search_locations or ())))
        native = sorted(path for path in source_files(folder) if path.suffix != ".py")
        digests |= {path.relative_to(folder).as_posix(): checksum(path.read_bytes()) for path in native}
    if op.plugin == FOLDER:
        digests = dict(sorted((name.replace(op.package, op.name), each) for name, each in digests.items()))
    return digests


def kernel_source(op: Op) -> str:
    return digest(sorted(_source_digests(op).values()))[:16]


@functools.cache
def _lowering_source() -> str:
    return source_digest(_LOWERING)


def object_parts(op: Op, target: Target) -> dict[str, str]:
    """What the keys of an op's objects have in common, by name."""
    return {
        **{f"the source of {name}": each[:16] for name, each in _source_digests(op).items()},
        "kernelforge's lowering code": _lowering_source()[:16],
        "the op's signature": digest(op.signature)[:16],
        **toolchain.compile_versions(target),
        "the compiler's flags": " ".join(toolchain.compile_flags(target)),
    }


def plan_objects(op: Op, groups: Iterable[Iterable[Kernel]]) -> list[ObjectPlan]:
    """Cut groups of one op's kernels for one target into objects. Kernels of different groups never share one."""
    ordered = [sorted(set(group)) for group in groups]
    common = digest(object_parts(op, ordered[0][0].target))
    parts = {tuple(group[at : at + GROUP_SIZE]) for group in ordered for at in range(0, len(group), GROUP_SIZE)}
    return [ObjectPlan(digest(common, part), op, part) for part in sorted(parts)]
