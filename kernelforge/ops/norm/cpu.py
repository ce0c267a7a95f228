"""The kernel for `cpu`."""

from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.frontend.dsl import Expr, PrimFunc, wide
from kernelforge.ops.norm.problem import Arguments, Problem, as_function, gated, scaled

if TYPE_CHECKING:
    from kernelforge.plugin import Kernel

#: Squares are summed in runs of this many, since one running sum of a long row would lose its small terms.
_RUN = 256


def build(kernel: "Kernel") -> PrimFunc:
    p = Problem(kernel.family, any_strides=True)

    def value(a: Arguments, *index: Expr) -> Expr:
        return wide(a.x[index]) + wide(a.residual[index]) if p.is_fused else wide(a.x[index])

    def result(a: Arguments, cell: Expr, scale: Expr, *index: Expr) -> Expr:
        norm = scaled(cell, scale, a.weight[index[-1]], a.offset)
        return gated(norm, a.gate[index]) if p.is_gated else norm

    @T.macro
    def body(a: Arguments) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(1):
            T.annotate_restrict_buffers(*a.tensors)
            cell, of_run, squares, scale = [T.alloc_local((1,), "float32") for _ in range(4)]
            for i, j in T.grid(p.outer, p.inner):
                squares[0] = 0
                for run in T.serial(-(-p.cols // _RUN)):
                    of_run[0] = 0
                    for place in T.serial(T.min(_RUN, p.cols - run * _RUN)):
                        cell[0] = value(a, i, j, run * _RUN + place)
                        of_run[0] += cell[0] * cell[0]
                    squares[0] += of_run[0]
                scale[0] = 1 / T.sqrt(squares[0] / p.cols + a.eps)
                for col in T.serial(p.cols):
                    cell[0] = value(a, i, j, col)
                    if p.is_fused:
                        a.residual[i, j, col] = T.cast(cell[0], p.dtype)
                    a.y[i, j, col] = T.cast(result(a, cell[0], scale[0], i, j, col), p.dtype)

    return as_function(p, body)
