"""Whether a tuning record is of today's kernels. Its source digest says so quickly, or else its fingerprints do."""

import contextlib
import functools
from collections.abc import Iterable, Mapping

from kernelforge.compiler import toolchain
from kernelforge.compiler.digest import digest
from kernelforge.compiler.former_sources import former_sources
from kernelforge.compiler.objects import kernel_source
from kernelforge.errors import BuildError
from kernelforge.frontend.declaration import Kernel, Op, TracedOp
from kernelforge.keys import Config, Key
from kernelforge.store.tuning import Record
from kernelforge.targets import Target

#: In place of the fingerprint of a kernel that TileLang cannot lower.
NO_CODE = "none"


def kernels_of(op: Op, key: Key, config: Config, target: Target) -> list[Kernel]:
    """One for each choice of the op's implied options."""
    return [Kernel(family, config, target) for family in op.signature.expand(op.signature.family(key))]


def config_fingerprint(kernels: Iterable[Kernel], fingerprints: Mapping[Kernel, str]) -> str:
    return digest([fingerprints[kernel] for kernel in kernels])[:16]


def has_todays_source(op: Op, record: Record) -> bool:
    """If so it holds, and nothing need be lowered. If not, it may still hold by its fingerprints."""
    if isinstance(op, TracedOp):
        return False
    if not record.fingerprints:
        return record.source == kernel_source(op) or record.source in former_sources(op, record.target)
    return record.source == kernel_source(op) and has_todays_tilelang(record)


def has_todays_tilelang(record: Record) -> bool:
    """Another version may generate other code from the same source."""
    today = _tilelang_version()
    return today is None or record.versions.get("tilelang", today) == today


@functools.cache
def _tilelang_version() -> str | None:
    """A host that only measures has none."""
    with contextlib.suppress(BuildError):
        return toolchain.package_version("tilelang", "tilelang")
    return None
