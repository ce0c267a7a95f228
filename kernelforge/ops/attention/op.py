import math
from collections.abc import Mapping

from kernelforge.ops.hardware import HALF_OF_SHARED_BYTES, VECTOR
from kernelforge.plugin import Config, Dim, Key, Op, Scalar, Target, Tensor
from kernelforge.signature import ITEM_BYTES

#: The most that a warp's registers hold.
LARGEST_HEAD = 256
#: No key holds the lengths, so counts of bytes and operations are for sequences of this many tokens.
TYPICAL_LENGTH = 1024
#: The tokens that a warp takes at a time, and the depth of its matrix instruction.
TILE = 16
_MOST_STAGES = 8
_INDEX_DTYPES = ("int32", "int64")


def _tensors(dtype: str, options: Mapping[str, str]) -> dict[str, Tensor]:
    heads = Tensor(dtype, ("batch", "q_heads", "head_size"))
    cache = Tensor(dtype, ("pages", "page_size", "kv_heads", "head_size"))
    return {
        "query": heads,
        "key_cache": cache,
        "value_cache": cache,
        "block_table": Tensor(options["table_dtype"], ("batch", "table_width")),
        "seq_lens": Tensor(options["length_dtype"], ("batch",)),
        "o": heads,
    }


def padded_head(head_size: int) -> int:
    return math.ceil(head_size / TILE) * TILE


def _stage_bytes(key: Key) -> int:
    """A tile's keys and values in shared memory."""
    return 2 * TILE * (padded_head(key.size("head_size")) + VECTOR) * ITEM_BYTES[key.dtype]


def _split(key: Key, target: Target, warps: int, mergers: int) -> Config:
    """A block takes over half of the shared memory. Under PDL, two could otherwise land on one multiprocessor."""
    room = target.shared_bytes // _stage_bytes(key)
    warps = min(warps, room // 2)
    stages = min(max(HALF_OF_SHARED_BYTES // (warps * _stage_bytes(key)) + 1, 2), room // warps, _MOST_STAGES)
    lanes = VECTOR if key.size("head_size") % VECTOR == 0 else 1
    return Config.of("split", lanes=lanes, warps=warps, stages=stages, mergers=mergers)


def _warp_counts(key: Key) -> tuple[int, int]:
    """The first are enough to keep memory busy, and leave fewer pieces to join."""
    return (8, 12) if key.size("head_size") <= 64 else (4, 8) if key.size("head_size") <= 128 else (4, 6)


def _configs(family: Key, target: Target) -> list[Config]:
    if not target.is_cuda:
        return [Config.of("portable")]
    if family.dtype == "float32" or family.size("head_size") > LARGEST_HEAD:
        return []
    return sorted({_split(family, target, warps, each) for warps in _warp_counts(family) for each in (1, 4, 16)})


def _default(key: Key, target: Target) -> Config:
    if not target.is_cuda:
        return Config.of("portable")
    heads = key.size("batch") * key.size("q_heads")
    return _split(key, target, _warp_counts(key)[0], 16 if heads <= 64 else 4 if heads <= 512 else 1)


def _view_configs(family: Key, target: Target) -> list[Config]:
    return [Config.of("strided", lanes=1, warps=4, stages=1, mergers=4)] if target.is_cuda else []


def _untouched_bytes(key: Key) -> int:
    """Negative where a typical sequence is longer than the one page that is counted for it."""
    token_bytes = 2 * key.size("kv_heads") * key.size("head_size") * ITEM_BYTES[key.dtype]
    return key.size("batch") * (key.size("page_size") - TYPICAL_LENGTH) * token_bytes


OPS = [
    Op(
        name="paged_attention",
        summary="Attention of one token for each sequence, over the first seq_lens tokens of its pages."
        " A scale of None means head_size ** -0.5, and a window above 0 keeps only that many last tokens.",
        dims=(
            Dim("batch", ranged=True),
            Dim("q_heads", multiple_of="kv_heads"),
            Dim("kv_heads"),
            Dim("head_size"),
            Dim("page_size"),
        ),
        unkeyed_dims={"pages": "batch", "table_width": "batch"},
        implied={"table_dtype": _INDEX_DTYPES, "length_dtype": _INDEX_DTYPES},
        inputs=("query", "key_cache", "value_cache", "block_table", "seq_lens"),
        pools=("key_cache", "value_cache"),
        scalars={"scale": Scalar("float64", optional=True), "window": Scalar("int32", 0)},
        outputs=("o",),
        takes_out=True,
        tensors=_tensors,
        strategies=("split", "portable"),
        configs=_configs,
        default=_default,
        view_configs=_view_configs,
        flops=lambda key: 4 * TYPICAL_LENGTH * key.size("batch") * key.size("q_heads") * key.size("head_size"),
        untouched_bytes=_untouched_bytes,
    )
]
