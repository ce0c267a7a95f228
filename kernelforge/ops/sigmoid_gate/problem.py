"""What the GPU's and the CPU's kernels share: the tensors and the arithmetic."""

from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.frontend.dsl import Expr, size, strided, wide
from kernelforge.ops.gated.problem import times_sigmoid

if TYPE_CHECKING:
    from kernelforge.plugin import Kernel


class Problem:
    """The sizes and tensor parameters of a family. The strides between rows are always run-time values."""

    def __init__(self, kernel: "Kernel") -> None:
        self.dtype, self.is_by_row = kernel.family.dtype, dict(kernel.family.options).get("gate") == "row"
        self.outer, self.inner, self.cols = size("outer"), size("inner"), kernel.family.size("cols")
        rows, free = (self.outer, self.inner), 2 if kernel.config.strategy == "vectors" else 3
        self.x, self.y = (strided(name, (*rows, self.cols), self.dtype, free) for name in ("x", "y"))
        self.gate = strided("gate", (*rows, 1 if self.is_by_row else self.cols), self.dtype, free)
        # These sizes are 0 in a call without an addend.
        addend_rows = size("addend_outer"), size("addend_inner")
        self.addend = strided("addend", (*addend_rows, self.cols), self.dtype, free)
        self.has_addend = addend_rows[0] > 0

    def gate_column(self, col: Expr) -> Expr:
        return 0 if self.is_by_row else col

    def result(self, x: Expr, gate: Expr, addend: Expr) -> Expr:
        return T.cast(times_sigmoid(wide(x), wide(gate)) + wide(addend), self.dtype)
