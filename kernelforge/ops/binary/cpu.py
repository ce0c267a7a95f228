"""The kernel for `cpu`."""

from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.frontend.dsl import PrimFunc
from kernelforge.ops.binary.problem import Problem

if TYPE_CHECKING:
    from kernelforge.plugin import Kernel


def build(kernel: "Kernel") -> PrimFunc:
    p, lanes = Problem(kernel.family, any_col_stride=True), dict(kernel.config.knobs)["lanes"]
    outer, inner, cols = p.shape

    @T.prim_func
    def binary(a: p.a, b: p.b, y: p.y) -> None:
        with T.Kernel(1):
            T.annotate_restrict_buffers(a, b, y)
            values = T.alloc_local((lanes,), "float32")
            for i, j, tile in T.grid(outer, inner, T.ceildiv(cols, lanes)):
                for lane in T.serial(lanes):
                    col = tile * lanes + lane
                    if col < cols:
                        values[lane] = p.unrounded(a[i, j, col], b[p.b_index(i, j, col)])
                for lane in T.serial(lanes):
                    col = tile * lanes + lane
                    if col < cols:
                        y[i, j, col] = T.cast(values[lane], p.dtype)

    return binary
