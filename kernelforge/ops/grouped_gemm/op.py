import math
from collections.abc import Mapping

from kernelforge.ops.hardware import VECTOR
from kernelforge.plugin import Config, Dim, Key, Op, Target, Tensor

#: The dimensions of a, b and c.
LAYOUTS = {
    "nt": (("rows", "k"), ("groups", "n", "k"), ("rows", "n")),
    "nn": (("rows", "k"), ("groups", "k", "n"), ("rows", "n")),
    "tn": (("rows", "n"), ("rows", "k"), ("groups", "n", "k")),
    "tt": (("rows", "n"), ("k", "rows"), ("groups", "n", "k")),
}


def _tensors(dtype: str, options: Mapping[str, str]) -> dict[str, Tensor]:
    a, b, c = (Tensor(dtype, dims) for dims in LAYOUTS[options["layout"]])
    return {"a": a, "b": b, "ends": Tensor("int32", ("groups",)), "c": c}


def layout_of(key: Key) -> str:
    return dict(key.options).get("layout", "nt")


def sums_rows(key: Key) -> bool:
    return layout_of(key)[0] == "t"


def _tile(strategy: str, block_m: int, block_n: int, block_k: int, stages: int, **others: int) -> Config:
    return Config.of(strategy, block_m=block_m, block_n=block_n, block_k=block_k, stages=stages, **others)


_WIDE = _tile("persistent", 128, 256, 64, 4, buffers=2)
_WIDE_PAIRS = _tile("persistent", 128, 256, 64, 4, buffers=2, cluster=2)
# Narrower tiles waste less of the last wave.
_NARROWER = tuple(_tile("persistent", 128, 192, 64, 4, buffers=3, cluster=cluster) for cluster in (1, 2))
# Where memory is the limit, deep steps win: each reads a longer run of a weight's row.
_DEEP = _tile("persistent", 128, 128, 128, 3, buffers=2, box_m=32)
_STREAMS_WEIGHTS = (
    _tile("streaming", 64, 64, 256, 3, buffers=1, box_m=16, evict_b=1),
    _tile("streaming", 64, 64, 128, 3, buffers=1, box_m=16, evict_b=1, resident=2),
    _tile("streaming", 64, 128, 128, 4, buffers=2, box_m=16),
)
#: For groups of hundreds of rows, and of about a hundred. fused_moe takes these too.
FITTED_TALL = _tile("fitted", 256, 128, 64, 4, slab=16, box_m=32)
FITTED_DEEP = _tile("fitted", 128, 128, 128, 3, slab=16, box_m=16, evict_b=1, burst=256)
_STREAMS_OUTPUT = _tile("streaming", 64, 128, 64, 3, buffers=2, resident=2)


def _takes_tma(key: Key, target: Target) -> bool:
    return target.name == "sm_90a" and key.size("n") % VECTOR == 0 and key.size("k") % VECTOR == 0


def _lanes(key: Key) -> dict[str, int]:
    """The widest access that contiguous tensors allow."""
    # In tt, b's rows count as padded to whole vectors. A single row has no stride to show that.
    lengths = {**dict(key.dims), "rows": VECTOR if key.size("k") > 1 else 1}
    a, b, c = (math.gcd(VECTOR, lengths[last]) for *_, last in LAYOUTS[layout_of(key)])
    return {"a_lanes": a, "b_lanes": b, "c_lanes": min(c, 2)}


def _by_elements(strategy: str, lanes: Mapping[str, int]) -> Config:
    """A tile that is small enough for single elements to wait in registers."""
    return _tile(strategy, 128, 64, 32, 3, threads=128, resident=3 if strategy == "tiled" else 2, **lanes)


def _tiled(key: Key) -> list[Config]:
    """For few rows first. All fit the 99 KB of shared memory that the smallest GPUs have."""
    lanes = _lanes(key)
    if 1 in (lanes["a_lanes"], lanes["b_lanes"]):
        return [_by_elements("tiled", lanes)]
    return [
        _tile("tiled", 64, 64, 64, 4, threads=128, resident=3, **lanes),
        _tile("tiled", 128, 128, 64, 3, threads=256, resident=2, **lanes),
    ]


def _configs(family: Key, target: Target) -> list[Config]:
    if not target.is_cuda:
        return [Config.of("portable", block_m=16, block_n=64)]
    if not _takes_tma(family, target):
        return _tiled(family)
    for_few_rows = [_STREAMS_OUTPUT] if sums_rows(family) else [FITTED_TALL, FITTED_DEEP, _DEEP, *_STREAMS_WEIGHTS]
    return [_WIDE, _WIDE_PAIRS, *_NARROWER, *for_few_rows, *_tiled(family)]


def _default(key: Key, target: Target) -> Config:
    if not target.is_cuda:
        return _configs(key, target)[0]
    each = key.size("rows") / key.size("groups")
    if not _takes_tma(key, target):
        return _tiled(key)[0 if each <= 64 else -1]
    if each <= 16:
        return _STREAMS_OUTPUT if sums_rows(key) else _STREAMS_WEIGHTS[0]
    # Not `fitted`: a record that never tried the default's strategy would be passed over.
    return _DEEP if each <= 64 and not sums_rows(key) else _WIDE


def _view_configs(family: Key, target: Target) -> list[Config]:
    if not target.is_cuda:
        return []
    # In tt, the rows of a contiguous b start on a vector only when there is a multiple of 8 of them.
    unpadded = [_by_elements("tiled", _lanes(family) | {"b_lanes": 1})] if layout_of(family) == "tt" else []
    return [*unpadded, _by_elements("strided", dict.fromkeys(_lanes(family), 1))]


OPS = [
    Op(
        name="grouped_gemm",
        summary="A matrix product for each group of rows. ends, on the device, says where each group's rows end.",
        dims=(Dim("rows", ranged=True), Dim("groups"), Dim("n"), Dim("k")),
        dtypes=("float16", "bfloat16"),
        options={"layout": tuple(LAYOUTS)},
        keywords=("layout",),
        inputs=("a", "b", "ends"),
        outputs=("c",),
        takes_out=True,
        tensors=_tensors,
        strategies=("persistent", "fitted", "streaming", "tiled", "portable"),
        configs=_configs,
        default=_default,
        view_configs=_view_configs,
        flops=lambda key: 2 * math.prod(map(key.size, ("rows", "n", "k"))),
    )
]
