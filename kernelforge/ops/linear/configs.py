"""The configs of a family, and the one that serves a key until it is tuned.

Under PDL a kernel's blocks start wherever the previous kernel leaves room. If two land on one multiprocessor and none
on another, the call takes up to half as long again. So a config has either as many blocks as fit on the GPU, or more.
"""

import math

from kernelforge.ops.hardware import GROUP, HALF_OF_SHARED_BYTES, LINE, LINE_BYTES, SLAB, VECTOR
from kernelforge.plugin import Config, Key, Target

#: Tiles are cut for an H100's count. Any other gives the same results.
_PROCESSORS = 132
#: Clusters of four cannot use them all.
_PROCESSORS_IN_FOURS = 112
#: The 16-bit elements of the weight that a call prefetches: about what memory delivers between two kernels.
_WARM = 4 << 20
_WIDEST_TILE = 128
_WIDEST_FP8_TILE = 192
_MOST_STAGES, _MOST_WAYS = 32, 8
#: The warps that widen an FP8 weight on a multiprocessor. With more than 8 rows of x, they need more registers.
_MOST_LOW_WARPS, _MOST_WARPS = 16, 12
#: The least k that is worth splitting.
_LEAST_SPLIT = 1024


def parts_of(key: Key) -> int:
    """How many matrices of n rows the weight holds."""
    return 2 if key.op.startswith("gated_") else 1


def is_fp8(key: Key) -> bool:
    return key.op.endswith("_fp8")


def _weight_rows(key: Key) -> int:
    return parts_of(key) * key.size("n")


def _up_to_multiple(value: float, of: int) -> int:
    return math.ceil(value / of) * of


def _packed(key: Key) -> int:
    """The weight's elements in 16 bits."""
    return 2 if is_fp8(key) else 1


def _warm(key: Key, rows_at_once: int, depth: int, total: int = _WARM) -> int:
    return _up_to_multiple(min(total * _packed(key) / rows_at_once, depth), LINE * _packed(key))


def _direct(key: Key, block_m: int, width: int, warps: int, resident: int, warm: int = _WARM) -> Config:
    """`width` counts the rows of the weight that a block reads."""
    k, slices = key.size("k"), 8 if block_m == 1 else 2
    step_k = slices * 4 * VECTOR * _packed(key)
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
        warm=_warm(key, min(_weight_rows(key), width * resident * _PROCESSORS), k, warm),
    )


def _block_n(key: Key, splits: int, resident: int, widest: int, multiple: int) -> int:
    """That which shares the columns out evenly among the fewest waves."""
    places = (_PROCESSORS_IN_FOURS if splits == 4 else _PROCESSORS) * resident // splits
    waves = math.ceil(_weight_rows(key) / (widest * places))
    return _up_to_multiple(key.size("n") / (places * waves), multiple)


def _room(resident: int) -> int:
    """The bytes that a block has for its stages."""
    return 2 * HALF_OF_SHARED_BYTES // resident - 4096


def _staged_config(key: Key, knobs: dict[str, int], splits: int, resident: int, total: int = _WARM) -> Config:
    rows_at_once = min(_weight_rows(key) * splits, parts_of(key) * knobs["block_n"] * resident * _PROCESSORS)
    warm = _warm(key, rows_at_once, math.ceil(key.size("k") / splits), total)
    return Config.of("staged", **knobs, splits=splits, resident=resident, warm=warm)


def _staged(key: Key, block_m: int, splits: int, resident: int, *, deep: bool = False) -> Config:
    """A block that is alone takes just over half of the shared memory, or if it is `deep`, nearly all."""
    block_n = _block_n(key, splits, resident, min(_WIDEST_TILE, 2 * _WIDEST_TILE // resident), 8)
    width, room = parts_of(key) * block_n, _room(resident)
    block_k = 2 * LINE if 4 * (width + block_m) * 4 * LINE <= room else LINE
    stage_bytes = 2 * (width + block_m) * block_k
    spare_bytes = 2 * _up_to_multiple((SLAB - block_m) * LINE, block_m * block_k)
    stages = (room - spare_bytes) // stage_bytes
    if resident == 1 and not deep:
        stages = min(max((HALF_OF_SHARED_BYTES - spare_bytes) // stage_bytes + 1, 4), stages)
    knobs = {"block_m": block_m, "block_n": block_n, "block_k": block_k, "stages": min(stages, _MOST_STAGES)}
    return _staged_config(key, knobs, splits, resident)


def _staged_fp8(
    key: Key, block_m: int, splits: int, resident: int = 1, *, wgmma: bool = False, warm: int = _WARM // 2
) -> Config:
    """As `_staged`. It has as many warps as have their registers, if each then has a group at hand and one coming."""
    block_n = _block_n(key, splits, resident, _WIDEST_FP8_TILE // resident, (SLAB if wgmma else 16) // parts_of(key))
    width = parts_of(key) * block_n
    group_bytes = (width + 2 * block_m) * LINE_BYTES
    groups = min(_room(resident) // group_bytes, _MOST_STAGES)
    warps = _MOST_LOW_WARPS if block_m == 8 else _MOST_WARPS
    most_ways = max(min(warps // resident // (width // 16), groups // 2, _MOST_WAYS), 1)
    ways = most_ways if wgmma else 1 << most_ways.bit_length() - 1
    per_stage = 1 if wgmma or ways == 1 else 2
    if resident == 1 and block_m <= 16:
        groups = min(_up_to_multiple(max(HALF_OF_SHARED_BYTES // group_bytes + 1, 4 * ways), ways), groups)
    stages = groups // ways * ways // per_stage
    knobs = {"block_m": block_m, "block_n": block_n, "block_k": per_stage * GROUP, "stages": stages}
    return _staged_config(key, knobs | {"ways": ways, "wgmma": int(wgmma)}, splits, resident, warm)


def _staged_fp8_choices(key: Key, block_m: int) -> list[Config]:
    """The likeliest first. Warps split k within a block, so a cluster need do it only to fill the GPU.

    Every warp reads all the rows of x. With many of those WGMMA does better, unless its tiles of 64 are too few.
    """
    rows, can_split = _weight_rows(key), key.size("k") >= _LEAST_SPLIT
    narrow = [_staged_fp8(key, block_m, 1)]
    if can_split and rows <= 12 * _PROCESSORS:
        splits = [4, 2] if key.size("k") > 2 * _LEAST_SPLIT else [2]
        narrow = [*(_staged_fp8(key, block_m, each) for each in splits), *narrow]
    if block_m <= 16:
        choices = [*narrow, _staged_fp8(key, block_m, 1, warm=_WARM)]
        return [_staged_fp8(key, block_m, 1, 2), *choices] if rows > _WIDEST_FP8_TILE * _PROCESSORS else choices
    whole, halved = (_staged_fp8(key, block_m, each, wgmma=True) for each in (1, 2))
    if rows > SLAB * _PROCESSORS:
        return [whole, halved] if can_split and rows <= _WIDEST_FP8_TILE * _PROCESSORS // 2 else [whole]
    if rows > 32 * _PROCESSORS:
        return [whole, *narrow]
    if not can_split or rows <= 16 * _PROCESSORS:
        return [*narrow, halved if can_split else whole]
    return [halved, *narrow] if block_m == SLAB else [*narrow, halved]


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
    packed, block_m = _packed(key), min(max(1 << (rows - 1).bit_length(), 8), SLAB)
    elements = _weight_rows(key) * key.size("k") // packed
    if rows == 1:
        # A block takes the same length of k in a turn, whatever the weight's dtype.
        warps, resident = (4, 5) if is_fp8(key) else (8, 3)
        wide = [_direct(key, 1, 4, warps, resident, warm) for warm in (_WARM // 2, _WARM)]
        narrow = _direct(key, 1, 2, warps, 4 * packed)
        direct = [*wide, narrow] if _weight_rows(key) > 12 * _PROCESSORS else [narrow, *wide]
    else:
        # With a short k, 16 warps take it all in one turn.
        is_short = key.size("k") <= 16 * LINE
        is_low = block_m == 8 and not is_short
        direct = [_direct(key, 8, 16, 8, 2) if is_low else _direct(key, 16, 16, 16 // packed, 1)]
    if target.name != "sm_90a" or key.size("k") % VECTOR:
        return direct
    staged = (_staged_fp8_choices if is_fp8(key) else _staged_choices)(key, block_m)
    if block_m > 16:
        return staged
    # A small weight's time is mostly latency, of which `direct` has less.
    small = (4 * _WARM if rows == 1 else _WARM) // (3 if is_fp8(key) else 1)
    return [*direct, *staged] if elements <= small else [*staged, *direct]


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
