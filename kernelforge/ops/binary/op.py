from collections.abc import Mapping

from kernelforge.ops.hardware import VECTOR_BYTES
from kernelforge.plugin import Config, Dim, Key, Op, Target, Tensor
from kernelforge.signature import ITEM_BYTES

#: The dimensions of b.
_BROADCASTS = {"none": ("rows", "cols"), "row": ("cols",), "column": ("rows", "1"), "scalar": ("1",)}
_RESULTS = {
    "add": "a + b",
    "sub": "a - b",
    "mul": "a * b",
    "div": "a / b",
    "pow": "a ** b",
    "maximum": "The larger of a and b",
    "minimum": "The smaller of a and b",
}


def _tensors(dtype: str, options: Mapping[str, str]) -> dict[str, Tensor]:
    whole, broadcast = Tensor(dtype, ("rows", "cols"), folded=True), options["broadcast"]
    return {"a": whole, "b": Tensor(dtype, _BROADCASTS[broadcast], folded=broadcast != "row"), "y": whole}


def _lanes(key: Key) -> int:
    return VECTOR_BYTES // ITEM_BYTES[key.dtype]


def _configs(family: Key, target: Target) -> list[Config]:
    lanes = _lanes(family)
    if not target.is_cuda:
        return [Config.of("explicit_parallel", lanes=lanes), Config.of("direct", lanes=1)]
    vectors = [
        Config.of("explicit_parallel", lanes=lanes // part, steps=steps, threads=threads)
        for part, steps, threads in ((1, 1, 128), (1, 1, 256), (1, 2, 128), (2, 1, 256))
    ]
    return [*vectors, Config.of("direct", lanes=1, steps=1, threads=512)]


def _default(key: Key, target: Target) -> Config:
    if not target.is_cuda:
        return Config.of("explicit_parallel", lanes=_lanes(key))
    return Config.of("explicit_parallel", lanes=_lanes(key), steps=1, threads=256)


def _view_configs(family: Key, target: Target) -> list[Config]:
    if not target.is_cuda:
        return []
    return [Config.of("strided", lanes=lanes, threads=256) for lanes in (_lanes(family), 1)]


OPS = [
    Op(
        name=name,
        summary=f"{result}, element by element. b has the shape of a, or is a row, a column or one element.",
        dims=(Dim("rows", ranged=True), Dim("cols", ranged=True)),
        options={"broadcast": tuple(_BROADCASTS)},
        inputs=("a", "b"),
        outputs=("y",),
        takes_out=True,
        out_may_be=("a", "b"),
        tensors=_tensors,
        strategies=("direct", "explicit_parallel"),
        configs=_configs,
        default=_default,
        view_configs=_view_configs,
        flops=lambda key: key.size("rows") * key.size("cols"),
    )
    for name, result in _RESULTS.items()
]
