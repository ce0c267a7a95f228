import math
from collections.abc import Mapping

from kernelforge.ops.hardware import VECTOR_BYTES
from kernelforge.plugin import Config, Dim, Key, Op, Target, Tensor
from kernelforge.signature import ITEM_BYTES

_OPTIONS = {"is_neox": ("true", "false")}
_IMPLIED = {"table_dtype": ("same", "float32")}
_STRATEGIES = ("vectors", "portable")


def _table(dtype: str, options: Mapping[str, str], width: str) -> Tensor:
    return Tensor("float32" if options["table_dtype"] == "float32" else dtype, ("table_rows", width))


def _rope_tensors(dtype: str, options: Mapping[str, str]) -> dict[str, Tensor]:
    dims = ("batch", "seq_len", "heads", "head_dim")
    x = Tensor(dtype, dims, passed_as=(("seq_len", "head_dim"), dims))
    return {"x": x, "table": _table(dtype, options, "head_dim"), "y": x}


def _rotary_embedding_tensors(dtype: str, options: Mapping[str, str]) -> dict[str, Tensor]:
    def heads(count: str) -> Tensor:
        dims = ("tokens", count, "head_size")
        return Tensor(dtype, dims, folded=True, passed_as=(("tokens", f"{count}*head_size"), dims))

    return {
        "positions": Tensor(options["position_dtype"], ("tokens",), folded=True),
        "query": heads("q_heads"),
        "key": heads("kv_heads")._replace(optional=True),
        "cos_sin_cache": _table(dtype, options, "rotary_dim"),
    }


def _geometry(key: Key) -> tuple[int, int, int]:
    """The heads of a token, their size, and how much of each is rotated."""
    if key.op == "rope":
        return key.size("heads"), key.size("head_dim"), key.size("head_dim")
    return key.size("q_heads") + key.size("kv_heads"), key.size("head_size"), key.size("rotary_dim")


def _vectors(key: Key, vector_bytes: int, steps: int, threads: int) -> Config:
    heads, head_size, rotary_dim = _geometry(key)
    lanes = math.gcd(vector_bytes // ITEM_BYTES[key.dtype], head_size, rotary_dim // 2)
    return Config.of("vectors", lanes=lanes, steps=min(steps, heads), threads=threads)


def _configs(family: Key, target: Target) -> list[Config]:
    if not target.is_cuda:
        return [Config.of("portable")]
    # Narrow vectors spread few tokens over more threads. A second step halves the reads of the table.
    shapes = ((8, 1, 128), (8, 1, 256), (16, 1, 128), (16, 1, 256), (16, 2, 128))
    return sorted({_default(family, target), *(_vectors(family, *shape) for shape in shapes)})


def _default(key: Key, target: Target) -> Config:
    if not target.is_cuda:
        return Config.of("portable")
    # Heads that allow only narrow vectors need more steps to keep as many bytes in flight.
    lanes = dict(_vectors(key, 16, 1, 128).knobs)["lanes"]
    return _vectors(key, 16, 1, 128) if lanes * ITEM_BYTES[key.dtype] == VECTOR_BYTES else _vectors(key, 16, 4, 256)


def _view_configs(family: Key, target: Target) -> list[Config]:
    steps = min(_geometry(family)[0], 2)
    return [Config.of("strided", lanes=1, steps=steps, threads=256)] if target.is_cuda else []


def _flops(key: Key) -> int:
    """Four products and two sums for each pair."""
    heads, _, rotary_dim = _geometry(key)
    tokens = key.size("batch") * key.size("seq_len") if key.op == "rope" else key.size("tokens")
    return 3 * tokens * heads * rotary_dim


def _unrotated_bytes(key: Key) -> int:
    heads, head_size, rotary_dim = _geometry(key)
    return 2 * key.size("tokens") * heads * (head_size - rotary_dim) * ITEM_BYTES[key.dtype]


OPS = [
    Op(
        name="rope",
        summary="Rotate x, at positions from 0, by a table of cosines and sines.",
        dims=(
            Dim("seq_len", ranged=True, at_most="table_rows"),
            Dim("head_dim", multiple=2),
            Dim("batch", ranged=True, default=1),
            Dim("heads", default=1),
        ),
        unkeyed_dims={"table_rows": "seq_len"},
        options=_OPTIONS,
        keywords=("is_neox",),
        implied=_IMPLIED,
        inputs=("x", "table"),
        outputs=("y",),
        takes_out=True,
        out_may_be=("x",),
        tensors=_rope_tensors,
        strategies=_STRATEGIES,
        configs=_configs,
        default=_default,
        view_configs=_view_configs,
        flops=_flops,
    ),
    Op(
        name="rotary_embedding",
        summary="Rotate query and key in place, each token by its position's row of cos_sin_cache."
        " The tokens may be several axes, such as [batch, seq].",
        dims=(
            Dim("tokens", ranged=True),
            Dim("q_heads"),
            Dim("kv_heads"),
            Dim("head_size"),
            Dim("rotary_dim", default="head_size", multiple=2, at_most="head_size"),
        ),
        unkeyed_dims={"table_rows": "tokens"},
        options=_OPTIONS,
        keywords=("is_neox",),
        implied={**_IMPLIED, "position_dtype": ("int64", "int32")},
        inputs=("positions", "query", "key", "cos_sin_cache"),
        mutates=("query", "key"),
        positional=("positions", "query", "key", "head_size", "cos_sin_cache", "is_neox"),
        outputs=(),
        tensors=_rotary_embedding_tensors,
        strategies=_STRATEGIES,
        configs=_configs,
        default=_default,
        view_configs=_view_configs,
        flops=_flops,
        untouched_bytes=_unrotated_bytes,
    ),
]
