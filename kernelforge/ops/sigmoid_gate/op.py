import math
from collections.abc import Mapping

from kernelforge.ops.hardware import VECTOR_BYTES
from kernelforge.plugin import Config, Dim, Key, Op, Target, Tensor
from kernelforge.signature import ITEM_BYTES

#: The last dimension of the gate.
_GATES = {"full": "cols", "row": "1"}
#: Up to this many elements, a call takes as long as one thread does, so each thread gets few of them.
_FEW_ELEMENTS = 2**16


def _tensors(dtype: str, options: Mapping[str, str]) -> dict[str, Tensor]:
    rows = Tensor(dtype, ("rows", "cols"), folded=True)
    gate = Tensor(dtype, ("rows", _GATES[options["gate"]]), folded=True)
    return {"x": rows, "gate": gate, "addend": rows._replace(optional=True), "y": rows}


def _vectors(key: Key, vector_bytes: int) -> Config:
    lanes = math.gcd(vector_bytes // ITEM_BYTES[key.dtype], key.size("cols"))
    return Config.of("vectors", lanes=lanes, threads=256)


def _configs(family: Key, target: Target) -> list[Config]:
    if not target.is_cuda:
        return [Config.of("portable")]
    return sorted({_vectors(family, vector_bytes) for vector_bytes in (4, VECTOR_BYTES)})


def _default(key: Key, target: Target) -> Config:
    if not target.is_cuda:
        return Config.of("portable")
    return _vectors(key, 4 if key.size("rows") * key.size("cols") <= _FEW_ELEMENTS else VECTOR_BYTES)


def _view_configs(family: Key, target: Target) -> list[Config]:
    return [Config.of("strided", lanes=1, threads=256)] if target.is_cuda else []


OPS = [
    Op(
        name="sigmoid_gate",
        summary="x * sigmoid(gate), plus addend if it is given. gate has the shape of x, or one number for each row.",
        dims=(Dim("rows", ranged=True), Dim("cols")),
        options={"gate": tuple(_GATES)},
        inputs=("x", "gate", "addend"),
        outputs=("y",),
        takes_out=True,
        out_may_be=("x", "addend"),
        tensors=_tensors,
        strategies=("vectors", "portable"),
        configs=_configs,
        default=_default,
        view_configs=_view_configs,
        flops=lambda key: 5 * key.size("rows") * key.size("cols"),
    )
]
