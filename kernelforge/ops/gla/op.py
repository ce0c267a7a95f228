import dataclasses
import itertools
import math
from collections.abc import Mapping

from kernelforge.ops.hardware import VECTOR_BYTES, WARP
from kernelforge.plugin import Config, Dim, Key, Op, Target, Tensor
from kernelforge.signature import ITEM_BYTES

_MOST_STEPS = 8  # state vectors that a thread holds in registers at once


def _state_dtype(dtype: str, options: Mapping[str, str]) -> str:
    return "float32" if options.get("state_dtype") == "float32" else dtype


def _tensors(dtype: str, options: Mapping[str, str]) -> dict[str, Tensor]:
    keys = Tensor(dtype, ("batch", "heads", "dim_k"))
    values = Tensor(dtype, ("batch", "heads", "dim_v"))
    state = Tensor(_state_dtype(dtype, options), ("batch", "heads", "dim_k", "dim_v"))
    pool = state._replace(dims=("pool_size", *state.dims[1:]))
    slots = Tensor(options.get("slot_dtype", "int32"), ("batch",))
    states = {"state": state, "new_state": state, "pool": pool, "slots": slots}
    return {"q": keys, "k": keys, "v": values, "gk": keys, "o": values, **states}


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _tiling(strategy: str, key: Key, lanes: int, block_v: int, threads: int, passes: int) -> Config:
    """Fit a wanted tile to the head: no wider than it or than a warp, and with no more threads than it has vectors."""
    across = min(_power_of_two(min(block_v, key.size("dim_v"))) // lanes, WARP)
    threads = max(WARP, min(threads, across * _power_of_two(key.size("dim_k"))))
    steps = min(math.ceil(key.size("dim_k") / (threads // across * passes)), _MOST_STEPS)
    # Up to four steps fit the 64 registers at which a multiprocessor holds 1,024 threads.
    resident = min(1024 // threads, 8) if steps <= 4 else 1
    return Config.of(
        strategy, lanes=lanes, across=across, threads=threads, steps=steps, resident=resident, early=2, ahead=0
    )


def _streaming(key: Key, block_v: int, threads: int, passes: int) -> Config:
    widest = VECTOR_BYTES // ITEM_BYTES[_state_dtype(key.dtype, dict(key.options))]
    return _tiling("streaming", key, math.gcd(widest, key.size("dim_v")), block_v, threads, passes)


def _portable(key: Key, block_v: int) -> Config:
    return Config.of("portable", block_v=min(block_v, key.size("dim_v")))


def _default_tiles(key: Key) -> tuple[tuple[int, int, int], ...]:
    """For few heads in flight, which narrow tiles spread further, and for many. In place, narrow rows are slow."""
    state_bytes = ITEM_BYTES[_state_dtype(key.dtype, dict(key.options))]
    for_many = (256 // state_bytes, 512, 2) if key.op == "gla_decode_inplace" else (64, 256, 1)
    return (32, 256, 1), for_many


def _configs(family: Key, target: Target) -> list[Config]:
    if not target.is_cuda:
        return sorted({_portable(family, block_v) for block_v in (32, 128)})
    tiles = itertools.product((16, 32, 64, 128), (128, 256, 512), (1, 2))
    plain = {_streaming(family, block_v, threads, passes) for block_v, threads, passes in tiles}
    configs = {_streaming(family, *tile) for tile in _default_tiles(family)}
    for config in plain:
        knobs = dict(config.knobs)
        if not 2 <= knobs["steps"] <= 4:
            continue
        configs.add(config)
        # These pay only where a row of the tile fills a cache line.
        if knobs["across"] >= 8 and knobs["threads"] >= 256:
            changes = [{"ahead": 2}]
            if knobs["threads"] == 256:
                changes += [{"resident": 1}, {"early": 3}]
            configs.update(Config.of(config.strategy, **knobs | change) for change in changes)
    return sorted(configs)


def _default(key: Key, target: Target) -> Config:
    if not target.is_cuda:
        return _portable(key, 128)
    for_few, for_many = _default_tiles(key)
    return _streaming(key, *(for_few if key.size("batch") * key.size("heads") < 256 else for_many))


def _view_configs(family: Key, target: Target) -> list[Config]:
    return [_tiling("strided", family, 1, 32, 256, 1)] if target.is_cuda else []


_DECODE = Op(
    name="gla_decode",
    summary="One decode step of gated linear attention. A scale of None or at most 0 means dim_k ** -0.5.",
    dims=(Dim("batch", ranged=True), Dim("heads"), Dim("dim_k"), Dim("dim_v")),
    options={"state_dtype": ("same", "float32")},
    inputs=("q", "k", "v", "gk", "state"),
    scalars=("scale",),
    outputs=("o", "new_state"),
    tensors=_tensors,
    strategies=("streaming", "portable"),
    configs=_configs,
    default=_default,
    view_configs=_view_configs,
    # For each element of the state: the decay, the outer product, their sum, and the product with q.
    flops=lambda key: 5 * math.prod(size for _, size in key.dims),
)
_IN_PLACE = dataclasses.replace(
    _DECODE,
    name="gla_decode_inplace",
    summary="gla_decode on the states pool[slots], in place. A slot outside the pool is padding: its row of o is zero.",
    implied={"slot_dtype": ("int32", "int64")},
    unkeyed_dims={"pool_size": "batch"},
    inputs=("q", "k", "v", "gk", "pool", "slots"),
    mutates=("pool",),
    pools=("pool",),
    outputs=("o",),
)
OPS = [_DECODE, _IN_PLACE]
