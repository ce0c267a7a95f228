"""The kernel for `cpu`."""

from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.frontend.dsl import PrimFunc
from kernelforge.ops.gated.problem import Problem

if TYPE_CHECKING:
    from kernelforge.plugin import Kernel


def build(kernel: "Kernel") -> PrimFunc:
    p, lanes = Problem(kernel.family, any_strides=True), dict(kernel.config.knobs)["lanes"]

    @T.prim_func
    def gated(x: p.x, y: p.y) -> None:
        with T.Kernel(1):
            for i, j, tile, lane in T.grid(p.outer, p.inner, p.cols // lanes, lanes):
                col = tile * lanes + lane
                y[i, j, col] = p.result(x[i, j, 0, col], x[i, j, 1, col])

    return gated
