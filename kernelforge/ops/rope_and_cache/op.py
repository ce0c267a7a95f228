import math
from collections.abc import Mapping

from kernelforge.ops.hardware import VECTOR_BYTES
from kernelforge.plugin import Config, Dim, Key, Op, Target, Tensor
from kernelforge.signature import ITEM_BYTES

#: Up to this many elements, a call takes as long as one thread does, and memory is not the limit.
_FEW_ELEMENTS = 2**17
#: Past this many, there are more threads than a GPU runs at once.
_MANY_ELEMENTS = 2**21


def _tensors(dtype: str, options: Mapping[str, str]) -> dict[str, Tensor]:
    def heads(count: str) -> Tensor:
        dims = ("tokens", count, "head_size")
        return Tensor(dtype, dims, folded=True, passed_as=(("tokens", f"{count}*head_size"), dims))

    cache = Tensor(dtype, ("pages", "page_size", "kv_heads", "head_size"))
    norm = Tensor(dtype, ("head_size",), optional=True)
    return {
        "positions": Tensor(options["position_dtype"], ("tokens",), folded=True),
        "query": heads("q_heads"),
        "key": heads("kv_heads"),
        "value": heads("kv_heads"),
        "table": Tensor("float32" if options["table_dtype"] == "float32" else dtype, ("table_rows", "rotary_dim")),
        "key_cache": cache,
        "value_cache": cache,
        "slots": Tensor(options["slot_dtype"], ("tokens",), folded=True),
        "q_norm": norm,
        "k_norm": norm,
    }


def _vectors(key: Key, vector_bytes: int, steps: int, threads: int) -> Config:
    lanes = math.gcd(vector_bytes // ITEM_BYTES[key.dtype], key.size("head_size"), key.size("rotary_dim") // 2)
    return Config.of("vectors", lanes=lanes, steps=min(steps, key.size("q_heads")), threads=threads)


def _configs(family: Key, target: Target) -> list[Config]:
    if not target.is_cuda:
        return [Config.of("portable")]
    # Narrow vectors spread few tokens over more threads. More steps keep more bytes in flight, and read less table.
    shapes = ((8, 1, 128), (VECTOR_BYTES, 1, 128), (VECTOR_BYTES, 2, 128), (VECTOR_BYTES, 4, 128))
    return sorted({_vectors(family, *shape) for shape in shapes})


def _default(key: Key, target: Target) -> Config:
    if not target.is_cuda:
        return Config.of("portable")
    elements = key.size("tokens") * (key.size("q_heads") + 2 * key.size("kv_heads")) * key.size("head_size")
    if elements <= _MANY_ELEMENTS:
        return _vectors(key, 8 if elements <= _FEW_ELEMENTS else VECTOR_BYTES, 1, 128)
    # Heads that allow only narrow vectors need more steps to keep as many bytes in flight.
    lanes = dict(_vectors(key, VECTOR_BYTES, 1, 128).knobs)["lanes"]
    return _vectors(key, VECTOR_BYTES, 2 if lanes * ITEM_BYTES[key.dtype] == VECTOR_BYTES else 4, 128)


def _view_configs(family: Key, target: Target) -> list[Config]:
    return [Config.of("strided", lanes=1, steps=1, threads=128)] if target.is_cuda else []


def _flops(key: Key) -> int:
    """Four products and two sums for each pair. The norms are not counted, since a call may have none."""
    return 3 * key.size("tokens") * (key.size("q_heads") + key.size("kv_heads")) * key.size("rotary_dim")


def _untouched_bytes(key: Key) -> int:
    """The caches are never read, and are written only at the tokens' slots."""
    tokens, page_size = key.size("tokens"), key.size("page_size")
    slots = math.ceil(tokens / page_size) * page_size
    return 2 * (2 * slots - tokens) * key.size("kv_heads") * key.size("head_size") * ITEM_BYTES[key.dtype]


OPS = [
    Op(
        name="rope_and_cache",
        summary="Normalise each head of query and key where a weight is given, with offset added to that weight. Then"
        " rotate both in place, and store key and value in the caches at slots. A slot is page * page_size plus a place"
        " in that page. One outside the caches stores nothing.",
        dims=(
            Dim("tokens", ranged=True),
            Dim("q_heads"),
            Dim("kv_heads"),
            Dim("head_size"),
            Dim("page_size"),
            Dim("rotary_dim", default="head_size", multiple=2, at_most="head_size"),
        ),
        unkeyed_dims={"table_rows": "tokens", "pages": "ceildiv(tokens, page_size)"},
        options={"is_neox": ("true", "false")},
        keywords=("is_neox",),
        implied={
            "table_dtype": ("same", "float32"),
            "position_dtype": ("int64", "int32"),
            "slot_dtype": ("int64", "int32"),
        },
        inputs=("positions", "query", "key", "value", "table", "key_cache", "value_cache", "slots", "q_norm", "k_norm"),
        mutates=("query", "key", "key_cache", "value_cache"),
        pools=("key_cache", "value_cache"),
        scalars={"eps": 1e-6, "offset": 0.0},
        outputs=(),
        tensors=_tensors,
        strategies=("vectors", "portable"),
        configs=_configs,
        default=_default,
        view_configs=_view_configs,
        flops=_flops,
        untouched_bytes=_untouched_bytes,
    )
]
