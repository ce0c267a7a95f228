"""The configs of a family, and the one that serves a key until it is tuned."""

import math

from kernelforge.ops.grouped_gemm.op import FITTED_DEEP, FITTED_TALL
from kernelforge.ops.hardware import VECTOR, VECTOR_BYTES
from kernelforge.plugin import Config, Key, Target

#: `direct` holds the ids of its tokens in registers.
_MOST_DIRECT_PAIRS = 128
#: Above this many times its `block_m` tokens, `direct` is far slower than a sort.
_MOST_DIRECT_TURNS = 4
#: Those of `direct`: its `block_m` and slices, and for each product its columns and its most steps.
_DIRECT_TILES = (1, 8, 2, 2, 4, 3), (4, 2, 4, 4, 8, 4), (8, 2, 8, 2, 8, 4)
#: In FP8 a step is twice as long, and x takes twice the registers.
_DIRECT_FP8_TILES = (1, 8, 4, 1, 4, 2), (1, 8, 4, 1, 8, 1), (4, 2, 8, 2, 8, 2), (8, 2, 8, 2, 8, 2)
_WARPS, _MOST_WAYS = 8, 10
#: The sort counts them in shared memory.
_MOST_EXPERTS = 16384
_FITTED_LOW = Config.of("fitted", block_m=32, block_n=64, block_k=256, stages=4, slab=16, box_m=16, evict_b=1)
_FITTED_MIDDLING = Config.of("fitted", block_m=192, block_n=128, block_k=64, stages=5, slab=16, box_m=32)
_FITTED_FP8 = (
    Config.of("fitted", block_m=32, block_n=128, block_k=256, stages=4, slab=16, box_m=16, evict_b=1),
    Config.of("fitted", block_m=64, block_n=128, block_k=256, stages=3, slab=16, box_m=16, evict_b=1),
    Config.of("fitted", block_m=128, block_n=128, block_k=128, stages=4, slab=16, box_m=32),
)
_TILED_FP8 = (
    Config.of("tiled", block_m=16, block_n=64, stages=4, resident=4, lanes=VECTOR),
    Config.of("tiled", block_m=64, block_n=128, stages=3, resident=2, lanes=VECTOR),
)
_STRIDED_FP8 = Config.of("strided", block_m=16, block_n=32, stages=2, resident=1, lanes=1)


def is_fp8(key: Key) -> bool:
    return key.op == "fused_moe_fp8"


def _is_in_vectors(key: Key) -> bool:
    return key.size("hidden") % VECTOR == 0 and key.size("inner") % VECTOR == 0


def _direct(key: Key, tile: tuple[int, ...]) -> Config:
    hidden, inner, top_k = map(key.size, ("hidden", "inner", "top_k"))
    block_m, slices, up_n, up_steps, down_n, down_steps = tile
    step_k = slices * 4 * (VECTOR_BYTES if is_fp8(key) else VECTOR)
    up_warps = min(_WARPS, math.ceil(hidden / step_k))
    up_steps = min(up_steps, math.ceil(hidden / (up_warps * step_k)))
    ways = math.ceil(top_k / math.ceil(top_k / _MOST_WAYS))
    down_warps = max(min(_WARPS // ways, inner // (down_steps * step_k)), 1)
    up_resident = 2 if block_m == 8 else 3 if up_steps > 1 or is_fp8(key) else 4
    return Config.of(
        "direct",
        block_m=block_m,
        slices=slices,
        up_n=up_n,
        down_n=down_n,
        up_warps=up_warps,
        down_warps=down_warps,
        up_steps=up_steps,
        down_steps=min(down_steps, math.ceil(inner / (down_warps * step_k))),
        up_resident=up_resident * (_WARPS // up_warps if is_fp8(key) else 1),
        down_resident=2,
        ways=ways,
    )


def _tiled(strategy: str, lanes: int) -> Config:
    """It fits the 99 KB of shared memory that the smallest GPUs have."""
    if lanes == 1:
        return Config.of(strategy, block_m=64, block_n=64, block_k=32, stages=3, threads=128, resident=2, lanes=1)
    return Config.of(strategy, block_m=64, block_n=128, block_k=64, stages=3, threads=128, resident=2, lanes=lanes)


def _for_few(key: Key) -> list[Config]:
    if not _is_in_vectors(key):
        return []
    configs = [_direct(key, tile) for tile in (_DIRECT_FP8_TILES if is_fp8(key) else _DIRECT_TILES)]
    return [config for config in configs if _block_m(config) * key.size("top_k") <= _MOST_DIRECT_PAIRS]


def _for_many(key: Key, target: Target) -> list[Config]:
    """Those for fewer rows first."""
    if is_fp8(key):
        return [*_FITTED_FP8, _TILED_FP8[0]] if target.name == "sm_90a" else [*_TILED_FP8]
    if not _is_in_vectors(key):
        return [_tiled("tiled", 1)]
    if target.name != "sm_90a":
        return [_tiled("tiled", VECTOR)]
    return [_FITTED_LOW, FITTED_DEEP, _FITTED_MIDDLING, FITTED_TALL, _tiled("tiled", VECTOR)]


def _block_m(config: Config) -> int:
    return dict(config.knobs)["block_m"]


def candidates(family: Key, target: Target) -> list[Config]:
    if not target.is_cuda:
        return [Config.of("portable")]
    if family.dtype == "float32" or family.size("experts") > _MOST_EXPERTS:
        return []
    return [*_for_few(family), *_for_many(family, target)]


def default(key: Key, target: Target) -> Config:
    if not target.is_cuda:
        return Config.of("portable")
    tokens, many = key.size("tokens"), _for_many(key, target)
    if few := [config for config in _for_few(key) if tokens <= _block_m(config)]:
        return few[0]
    rows_each = tokens * key.size("top_k") / key.size("experts")
    best = [config for config in many if config.strategy == many[0].strategy]
    tall_enough = [config for config in best if 1.5 * rows_each <= _block_m(config)]
    return tall_enough[0] if tall_enough else max(many, key=_block_m)


def suits(key: Key, config: Config) -> bool:
    return config.strategy != "direct" or key.size("tokens") <= _MOST_DIRECT_TURNS * _block_m(config)


def for_views(family: Key, target: Target) -> list[Config]:
    if not target.is_cuda:
        return []
    return [_STRIDED_FP8 if is_fp8(family) else _tiled("strided", 1)]
