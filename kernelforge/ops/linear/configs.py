"""The configs of a family, and the one that serves a key until it is tuned.

Under PDL a kernel's blocks start wherever the previous kernel leaves room. If two land on one multiprocessor and none
on another, the call takes up to half as long again. So a config has either as many blocks as fit on the GPU, or more.
"""

import math

from kernelforge.ops.hardware import HALF_OF_SHARED_BYTES, LINE, SLAB, VECTOR
from kernelforge.plugin import Config, Key, Target

#: Tiles are cut for an H100's count. Any other gives the same results.
_PROCESSORS = 132
#: Clusters of four cannot use them all.
_PROCESSORS_IN_FOURS = 112
#: The elements of the weight that a call prefetches: about what memory delivers between two kernels.
_WARM = 4 << 20
_WIDEST_TILE = 128
_MOST_STAGES = 32
#: The least k that is worth splitting.
_LEAST_SPLIT = 1024


def parts_of(key: Key) -> int:
    """How many matrices of n rows the weight holds."""
    return 2 if key.op == "gated_linear" else 1


def _weight_rows(key: Key) -> int:
    return parts_of(key) * key.size("n")


def _up_to_multiple(value: float, of: int) -> int:
    return math.ceil(value / of) * of


def _warm(rows_at_once: int, depth: int, total: int = _WARM) -> int:
    return _up_to_multiple(min(total / rows_at_once, depth), LINE)


def _direct(key: Key, block_m: int, width: int, warps: int, resident: int, warm: int = _WARM) -> Config:
    """`width` counts the rows of the weight that a block reads."""
    k, slices = key.size("k"), 8 if block_m == 1 else 2
    step_k = slices * 4 * VECTOR
    warps = min(warps, math.ceil(k / step_k))
    return Config.of(
        "direct",
        lanes=VECTOR if k % VECTOR == 0 else 1,
        block_m=block_m,
        block_n=width // parts_of(key),
        slices=slices,
        warps=warps,
        steps=2 if k > warps * step_k and k % VECTOR == 0 else 1,
        resident=resident,
        warm=_warm(min(_weight_rows(key), width * resident * _PROCESSORS), k, warm),
    )


def _staged(key: Key, block_m: int, splits: int, resident: int, *, deep: bool = False) -> Config:
    """A block that is alone takes just over half of the shared memory, or if it is `deep`, nearly all."""
    places = (_PROCESSORS_IN_FOURS if splits == 4 else _PROCESSORS) * resident // splits
    waves = math.ceil(_weight_rows(key) / (min(_WIDEST_TILE, 2 * _WIDEST_TILE // resident) * places))
    block_n = _up_to_multiple(key.size("n") / (places * waves), 8)
    width, room = parts_of(key) * block_n, 2 * HALF_OF_SHARED_BYTES // resident - 4096
    block_k = 2 * LINE if 4 * (width + block_m) * 4 * LINE <= room else LINE
    stage_bytes = 2 * (width + block_m) * block_k
    spare_bytes = 2 * _up_to_multiple((SLAB - block_m) * LINE, block_m * block_k)
    stages = (room - spare_bytes) // stage_bytes
    if resident == 1 and not deep:
        stages = min(max((HALF_OF_SHARED_BYTES - spare_bytes) // stage_bytes + 1, 4), stages)
    warm = _warm(min(_weight_rows(key) * splits, width * resident * _PROCESSORS), math.ceil(key.size("k") / splits))
    knobs = {"block_m": block_m, "block_n": block_n, "block_k": block_k, "stages": min(stages, _MOST_STAGES)}
    return Config.of("staged", **knobs, splits=splits, resident=resident, warm=warm)


def _staged_choices(key: Key, block_m: int) -> list[Config]:
    """The likeliest first. A narrow tile is bound by the latency of its instructions, so it is better to split k."""
    rows = _weight_rows(key)
    if rows > _WIDEST_TILE * _PROCESSORS:
        return [_staged(key, block_m, 1, 2), *([_staged(key, block_m, 1, 4)] if block_m <= 16 else [])]
    if rows > 64 * _PROCESSORS or key.size("k") < _LEAST_SPLIT:
        splits = [1]
    elif rows > 32 * _PROCESSORS:
        splits = [1, 2]
    else:
        splits = [4, 2] if rows <= 12 * _PROCESSORS and key.size("k") > 2 * _LEAST_SPLIT else [2, 1]
    first, *others = (_staged(key, block_m, each, 1) for each in splits)
    deep = _staged(key, block_m, splits[0], 1, deep=True)
    # With many rows, x takes much of each stage.
    return [first, deep, *others] if block_m <= 16 else [deep, first, *others]


def _choices(key: Key, target: Target, rows: int) -> list[Config]:
    """For that many rows, the likeliest first."""
    elements, block_m = _weight_rows(key) * key.size("k"), min(max(1 << (rows - 1).bit_length(), 8), SLAB)
    if rows == 1:
        wide, narrow = [_direct(key, 1, 4, 8, 3, warm) for warm in (_WARM // 2, _WARM)], _direct(key, 1, 2, 8, 4)
        direct = [*wide, narrow] if _weight_rows(key) > 12 * _PROCESSORS else [narrow, *wide]
    else:
        # With a short k, 16 warps take it all in one turn.
        is_short = key.size("k") <= 16 * LINE
        direct = [_direct(key, 8, 16, 8, 2) if block_m == 8 and not is_short else _direct(key, 16, 16, 16, 1)]
    if target.name != "sm_90a" or key.size("k") % VECTOR:
        return direct
    staged = _staged_choices(key, block_m)
    if block_m > 16:
        return staged
    # A small weight's time is mostly latency, of which `direct` has less.
    return [*direct, *staged] if elements <= (4 * _WARM if rows == 1 else _WARM) else [*staged, *direct]


def candidates(family: Key, target: Target) -> list[Config]:
    if not target.is_cuda:
        return [Config.of("portable")]
    if family.dtype == "float32":
        return []
    return sorted({config for rows in (1, 8, 16, 32, 64) for config in _choices(family, target, rows)})


def default(key: Key, target: Target) -> Config:
    return _choices(key, target, key.size("rows"))[0] if target.is_cuda else Config.of("portable")


def for_views(family: Key, target: Target) -> list[Config]:
    if not target.is_cuda:
        return [Config.of("strided")]
    return [Config.of("strided", **dict(_direct(family, 8, 16, 8, 2).knobs) | {"lanes": 1, "steps": 1})]
