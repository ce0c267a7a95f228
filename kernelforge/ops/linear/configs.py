"""The configs of a family, and the one that serves a key until it is tuned."""

import math

from kernelforge.ops.hardware import SLAB, VECTOR_BYTES, WARP
from kernelforge.plugin import Config, Key, Target

VECTOR = VECTOR_BYTES // 2  # in elements
#: Tiles are cut for an H100's count. Any other gives the same results.
_PROCESSORS = 132
#: The elements of the weight that a call prefetches: what memory delivers between two kernels.
_WARM = 4 << 20
_LINE = 64
_WIDEST_TILE = 256


def parts_of(key: Key) -> int:
    """How many matrices of n rows the weight holds."""
    return 2 if key.op == "gated_linear" else 1


def _up_to_multiple(value: float, of: int) -> int:
    return math.ceil(value / of) * of


def _warm(width: int, blocks: int, depth: int, total: int) -> int:
    return min(_up_to_multiple(total / (width * blocks), _LINE), _up_to_multiple(depth, _LINE))


def direct(
    family: Key, block_m: int, width: int, warps: int, steps: int, resident: int, total: int = _WARM, slices: int = 0
) -> Config:
    n, k, parts = family.size("n"), family.size("k"), parts_of(family)
    slices = slices or max(8 // block_m, 2)
    block_n, step_k = max(width // parts, 1), slices * 4 * VECTOR
    warps = min(warps, math.ceil(k / step_k))
    return Config.of(
        "direct",
        lanes=VECTOR if k % VECTOR == 0 else 1,
        block_m=block_m,
        block_n=block_n,
        slices=slices,
        warps=warps,
        steps=min(steps, math.ceil(k / (warps * step_k))),
        resident=resident,
        warm=_warm(parts * block_n, min(math.ceil(n / block_n), resident * _PROCESSORS), k, total),
    )


def staged(
    family: Key, block_m: int, splits: int, blocks: int = 1, kilobytes: int = 110, total: int = _WARM, block_k: int = 0, **more: int
) -> Config:
    n, k, parts = family.size("n"), family.size("k"), parts_of(family)
    waves = math.ceil(parts * n * splits / (_WIDEST_TILE * _PROCESSORS * blocks))
    block_n = _up_to_multiple(n * splits / (_PROCESSORS * blocks * waves), 8)
    lines = kilobytes * 1024 // (2 * _LINE)
    block_k = block_k or (2 * _LINE if 8 * (parts * block_n + block_m) <= lines else _LINE)
    x_lines = block_m * block_k // _LINE
    spare = _up_to_multiple(SLAB - block_m, x_lines)
    stages = min((lines - spare) // ((parts * block_n + block_m) * block_k // _LINE), 10)
    depth = _up_to_multiple(k / splits, block_k)
    resident = max(blocks, 2) if kilobytes <= 110 else 1
    first_blocks = min(math.ceil(n / block_n) * splits, resident * _PROCESSORS)
    return Config.of(
        "staged",
        block_m=block_m,
        block_n=block_n,
        block_k=block_k,
        stages=max(min(stages, depth // block_k), 2),
        splits=splits,
        resident=resident,
        warm=_warm(parts * block_n, first_blocks, depth, total),
        **more,
    )


def _choice(key: Key, target: Target, rows: int) -> Config:
    n, k = parts_of(key) * key.size("n"), key.size("k")
    block_m = min(max(1 << (rows - 1).bit_length(), 8), SLAB)
    if rows == 1:
        return direct(key, 1, 4, 8, 2, 3)
    if target.name != "sm_90a" or k % VECTOR or (rows <= 8 and n <= 3072):
        return direct(key, 8, 16, 8, 2, 2)
    return staged(key, block_m, 2 if n <= 4096 else 1, blocks=2 if n > 20000 else 1)


def candidates(family: Key, target: Target) -> list[Config]:
    if not target.is_cuda:
        return [Config.of("portable")]
    if family.dtype == "float32":
        return []
    return sorted({_choice(family, target, rows) for rows in (1, 8, 16, 32, 64)})


def default(key: Key, target: Target) -> Config:
    return _choice(key, target, key.size("rows")) if target.is_cuda else Config.of("portable")


def for_views(family: Key, target: Target) -> list[Config]:
    if not target.is_cuda:
        return [Config.of("strided")]
    return [Config.of("strided", **dict(direct(family, 8, 16, 8, 1, 2).knobs) | {"lanes": 1})]
