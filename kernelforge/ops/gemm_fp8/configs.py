"""The configs of a family, and the one that serves a key until it is tuned."""

import math

from kernelforge.ops.fp8_support import without_fp8
from kernelforge.ops.hardware import SLAB, VECTOR, VECTOR_BYTES
from kernelforge.plugin import Config, Key, Target

#: The default is chosen for an H100's count. Any other gives the same results.
_PROCESSORS = 132


def _hopper(block_m: int, block_n: int, stages: int, cluster: int = 1, buffers: int = 2) -> Config:
    return Config.of("hopper", block_m=block_m, block_n=block_n, stages=stages, cluster=cluster, buffers=buffers)


#: With few rows, only tiles as narrow as these give every multiprocessor one.
_SMALL, _NARROW = _hopper(64, 64, 8, buffers=1), _hopper(128, 64, 8, buffers=1)
_LOW, _SQUARE, _WIDE = _hopper(64, 128, 8), _hopper(128, 128, 4), _hopper(128, 256, 4)
_WIDE_PAIRS = _hopper(128, 256, 4, cluster=2)
_OTHER_PAIRS = _hopper(128, 256, 3, cluster=2, buffers=4), _hopper(128, 192, 4, cluster=2, buffers=3)
#: With fewer, the half of a pair that may have no rows costs more than pairs gain.
_LEAST_PAIRED_ROWS = 2048
# These fit the 99 KB of shared memory that the smallest GPUs have.
_TILED_LOW = Config.of("tiled", block_m=64, block_n=64, stages=3, threads=128, resident=2, lanes=VECTOR_BYTES)
_TILED = Config.of("tiled", block_m=128, block_n=128, stages=3, threads=256, resident=1, lanes=VECTOR_BYTES)
_STRIDED = Config.of("strided", block_m=64, block_n=64, stages=2, threads=256, resident=1, lanes=1)


def _takes_tma(key: Key, target: Target) -> bool:
    return target.name == "sm_90a" and key.size("n") % VECTOR == 0


def _tiles(key: Key, config: Config) -> int:
    knobs = dict(config.knobs)
    return math.ceil(key.size("rows") / knobs["block_m"]) * math.ceil(key.size("n") / knobs["block_n"])


def candidates(family: Key, target: Target) -> list[Config]:
    if not target.is_cuda:
        return [Config.of("portable")]
    if without_fp8(target):
        return []
    hopper = [_SMALL, _NARROW, _LOW, _SQUARE, _WIDE, _WIDE_PAIRS, *_OTHER_PAIRS] if _takes_tma(family, target) else []
    return [*hopper, _TILED, _TILED_LOW]


def default(key: Key, target: Target) -> Config:
    """The smallest tile that is done in one turn of the multiprocessors, or else the largest."""
    if not target.is_cuda:
        return Config.of("portable")
    wide = _WIDE_PAIRS if key.size("rows") >= _LEAST_PAIRED_ROWS else _WIDE
    tiles = (_SMALL, _LOW, _SQUARE, wide) if _takes_tma(key, target) else (_TILED_LOW, _TILED)
    if key.size("rows") <= SLAB:
        return tiles[0]
    return next((config for config in tiles if _tiles(key, config) <= _PROCESSORS), tiles[-1])


def for_views(family: Key, target: Target) -> list[Config]:
    return [_STRIDED] if target.is_cuda and not without_fp8(target) else []
