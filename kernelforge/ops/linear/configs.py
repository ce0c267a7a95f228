"""The configs of a family, and the one that serves a key until it is tuned."""

from kernelforge.ops.hardware import VECTOR_BYTES
from kernelforge.plugin import Config, Key, Target

VECTOR = VECTOR_BYTES // 2  # in elements


def parts_of(key: Key) -> int:
    """How many matrices of n rows the weight holds."""
    return 2 if key.op == "gated_linear" else 1


def _direct(strategy: str, lanes: int) -> Config:
    return Config.of(strategy, lanes=lanes, block_m=8, block_n=16, warps=8, steps=2, span=1, warm=64, early=2, lead=64)


def candidates(family: Key, target: Target) -> list[Config]:
    if not target.is_cuda:
        return [Config.of("portable")]
    if family.dtype == "float32":
        return []
    return [_direct("direct", VECTOR if family.size("k") % VECTOR == 0 else 1)]


def default(key: Key, target: Target) -> Config:
    return candidates(key, target)[0]


def for_views(family: Key, target: Target) -> list[Config]:
    return [_direct("strided", 1) if target.is_cuda else Config.of("strided")]
