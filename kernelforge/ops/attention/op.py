from collections.abc import Mapping

from kernelforge.ops.hardware import VECTOR_BYTES
from kernelforge.plugin import Config, Dim, Key, Op, Scalar, Target, Tensor
from kernelforge.signature import ITEM_BYTES

VECTOR = VECTOR_BYTES // 2  # in elements
#: The most that a warp's registers hold.
LARGEST_HEAD = 256
#: No key holds the lengths, so counts of bytes and operations are for sequences of this many tokens.
TYPICAL_LENGTH = 1024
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


def _split(strategy: str, lanes: int) -> Config:
    return Config.of(strategy, lanes=lanes, warps=6, resident=1, stages=2, mergers=8, early=2, lead=3, in_flight=8, fit=2)


def _configs(family: Key, target: Target) -> list[Config]:
    if not target.is_cuda:
        return [Config.of("portable")]
    if family.dtype == "float32" or family.size("head_size") > LARGEST_HEAD:
        return []
    return [_split("split", VECTOR if family.size("head_size") % VECTOR == 0 else 1)]


def _view_configs(family: Key, target: Target) -> list[Config]:
    return [_split("strided", 1)] if target.is_cuda else []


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
        view_configs=_view_configs,
        flops=lambda key: 4 * TYPICAL_LENGTH * key.size("batch") * key.size("q_heads") * key.size("head_size"),
        untouched_bytes=_untouched_bytes,
    )
]
