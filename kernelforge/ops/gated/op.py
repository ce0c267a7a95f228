import math
from collections.abc import Mapping

from kernelforge.ops.hardware import VECTOR_BYTES
from kernelforge.plugin import Config, Dim, Key, Op, Target, Tensor
from kernelforge.signature import ITEM_BYTES

#: Each op's activation, and its operations for an element of the output.
_ACTIVATIONS = {
    "silu_and_mul": ("SiLU", 5),
    "gelu_and_mul": ("GELU", 6),
    "gelu_tanh_and_mul": ("GELU's tanh approximation", 8),
}


def _tensors(dtype: str, options: Mapping[str, str]) -> dict[str, Tensor]:
    x = Tensor(dtype, ("rows", "2", "cols"), folded=True, passed_as=(("rows", "2*cols"),))
    return {"x": x, "y": Tensor(dtype, ("rows", "cols"), folded=True)}


def _widest(key: Key) -> int:
    """The lanes of the widest vector that both halves of a row start on."""
    return math.gcd(VECTOR_BYTES // ITEM_BYTES[key.dtype], key.size("cols"))


def _vectors(lanes: int, steps: int, threads: int) -> Config:
    return Config.of("explicit_parallel", lanes=lanes, steps=steps, threads=threads)


def _default(key: Key, target: Target) -> Config:
    if not target.is_cuda:
        return Config.of("explicit_parallel", lanes=_widest(key))
    # Narrow vectors need more steps to keep as many bytes in flight.
    return _vectors(_widest(key), 1 if _widest(key) * ITEM_BYTES[key.dtype] == VECTOR_BYTES else 4, 256)


def _configs(family: Key, target: Target) -> list[Config]:
    default, lanes = _default(family, target), _widest(family)
    if not target.is_cuda:
        return [default, Config.of("direct", lanes=1)]
    wide = [_vectors(lanes, steps, threads) for steps, threads in ((1, 128), (1, 256), (1, 1024), (2, 128))]
    # Narrow vectors spread the arithmetic of few rows over more threads.
    narrow = [_vectors(max(lanes // part, 1), 1, threads) for part, threads in ((2, 128), (2, 256), (4, 128))]
    return [*sorted({default, *wide, *narrow}), Config.of("direct", lanes=1, steps=1, threads=256)]


def _view_configs(family: Key, target: Target) -> list[Config]:
    return [Config.of("strided", lanes=1, steps=2, threads=256)] if target.is_cuda else []


def _declare(name: str, activation: str, operations: int) -> Op:
    return Op(
        name=name,
        summary=f"{activation} of the first half of each row of x, times the second half.",
        dims=(Dim("rows", ranged=True), Dim("cols")),
        inputs=("x",),
        outputs=("y",),
        takes_out=True,
        tensors=_tensors,
        strategies=("direct", "explicit_parallel"),
        configs=_configs,
        default=_default,
        view_configs=_view_configs,
        flops=lambda key: operations * key.size("rows") * key.size("cols"),
    )


OPS = [_declare(name, *rest) for name, rest in _ACTIVATIONS.items()]
