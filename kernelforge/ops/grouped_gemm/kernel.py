from typing import TYPE_CHECKING

from kernelforge.ops.dsl import PrimFunc
from kernelforge.ops.grouped_gemm import hopper, portable, tiled
from kernelforge.ops.grouped_gemm.problem import Problem

if TYPE_CHECKING:
    from kernelforge.frontend.declaration import Kernel


def build(kernel: "Kernel") -> PrimFunc:
    strategy, knobs = kernel.config.strategy, dict(kernel.config.knobs)
    problem = Problem(kernel.family, any_strides=strategy in ("portable", "strided"))
    if strategy == "portable":
        return portable.build(problem, **knobs)
    if strategy in ("persistent", "streaming"):
        return hopper.build(problem, hopper.Knobs(**knobs))
    return tiled.build(problem, tiled.Knobs(**knobs), kernel.target.has_pdl)
