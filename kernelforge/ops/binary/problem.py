"""What the GPU's and the CPU's kernels share: each op's formula, and the tensors."""

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.frontend.dsl import Expr, size, strided, wide

if TYPE_CHECKING:
    from kernelforge.plugin import Key

Formula = Callable[[Expr, Expr], Expr]


def _keeping_nan(pick: Formula) -> Formula:
    """The hardware's max and min drop a NaN, and torch's keep it."""
    return lambda a, b: T.Select(T.isnan(a), a, T.Select(T.isnan(b), b, pick(a, b)))


def _short_pow(a: Expr, b: Expr) -> Expr:
    """For 16-bit results. powf carries its logarithm in two floats, which they do not need, at twice the cost."""
    # A base of 1 or a power of 0 gives 1, even where the other is infinite or NaN.
    magnitude = T.exp2(T.Select(T.abs(a) == 1, 0.0, b) * T.log2(T.Select(b == 0, 1.0, T.abs(a))))
    even_part = 2 * T.trunc(0.5 * b)
    is_even, is_odd = even_part == b, T.abs(b - even_part) == 1
    has_no_root = (a < 0) & (a > -T.infinity("float32")) & T.Not(is_even | is_odd)
    return T.copysign(magnitude, T.Select(is_odd, a, 1.0)) * T.Select(has_no_root, T.float32(math.nan), 1.0)


FORMULAS: dict[str, Formula] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": T.pow,
    "maximum": _keeping_nan(T.max),
    "minimum": _keeping_nan(T.min),
}


class Problem:
    """The shapes of a family, and its tensor parameters with run-time strides."""

    def __init__(self, family: "Key", *, any_col_stride: bool) -> None:
        self.dtype = family.dtype
        self._formula = _short_pow if family.op == "pow" and self.dtype != "float32" else FORMULAS[family.op]
        self.broadcast = dict(family.options).get("broadcast", "none")
        self.b_has_cols = self.broadcast in ("none", "row")
        self.shape = outer, inner, cols = size("outer"), size("inner"), size("cols")
        self.b_shape = self._pick(outer, inner, cols, broadcast_axis=1)
        self.a, self.b, self.y = (
            strided(name, shape, self.dtype, len(shape) if any_col_stride else len(shape) - 1)
            for name, shape in (("a", self.shape), ("b", self.b_shape), ("y", self.shape))
        )

    def _pick(self, i: Expr, j: Expr, col: Expr, broadcast_axis: int) -> tuple[Expr, ...]:
        forms = {"none": (i, j, col), "row": (col,), "column": (i, j, broadcast_axis), "scalar": (broadcast_axis,) * 2}
        return forms[self.broadcast]

    def b_index(self, i: Expr, j: Expr, col: Expr) -> tuple[Expr, ...]:
        return self._pick(i, j, col, broadcast_axis=0)

    def unrounded(self, a: Expr, b: Expr) -> Expr:
        return self._formula(wide(a), wide(b))

    def result(self, a: Expr, b: Expr) -> Expr:
        return T.cast(self.unrounded(a, b), self.dtype)
