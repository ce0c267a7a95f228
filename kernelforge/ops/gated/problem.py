"""What the GPU's and the CPU's kernels share: each op's activation, and the tensors."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.frontend.dsl import Expr, size, strided, wide

if TYPE_CHECKING:
    from kernelforge.plugin import Key

#: A polynomial for log2 of the normal distribution's tail past t, highest term first. It is a minimax fit of the error
#: in max(t, 1) times the tail, which is 1.5e-8, and it goes on falling for every t.
_LOG2_NORMAL_TAIL = (
    -2.3349437e-06,
    3.37377496e-05,
    -0.000161293516,
    -0.000191704341,
    0.00712686637,
    -0.0525336154,
    -0.459198296,
    -1.151106,
    -1.0,
)


def times_sigmoid(value: Expr, of: Expr) -> Expr:
    return value / (1 + T.exp(-of))


def _gelu(x: Expr) -> Expr:
    """With erf this would be bound by arithmetic. The error is no more than erf's in float32."""
    tail = T.exp2(functools.reduce(lambda total, term: total * T.abs(x) + term, _LOG2_NORMAL_TAIL))
    return x * T.Select(x < 0, tail, 1 - tail)


ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "silu_and_mul": lambda x: times_sigmoid(x, x),
    "gelu_and_mul": _gelu,
    # (1 + tanh(z)) / 2 is the sigmoid of 2z, which is cheaper and does not cancel where z is negative.
    "gelu_tanh_and_mul": lambda x: times_sigmoid(x, math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)),
}


class Problem:
    """The sizes and tensor parameters of a family. The strides between rows are always run-time values."""

    def __init__(self, family: "Key", *, any_strides: bool) -> None:
        self.dtype, self._activation = family.dtype, ACTIVATIONS[family.op]
        self.outer, self.inner, self.cols = size("outer"), size("inner"), family.size("cols")
        self.x = strided("x", (self.outer, self.inner, 2, self.cols), self.dtype, 4 if any_strides else 2)
        self.y = strided("y", (self.outer, self.inner, self.cols), self.dtype, 3 if any_strides else 2)

    def result(self, gate: Expr, value: Expr) -> Expr:
        return T.cast(self._activation(wide(gate)) * wide(value), self.dtype)
