"""The choice between the GPU kernels, which are in hopper.py and tiled.py."""

from typing import TYPE_CHECKING

from kernelforge.frontend.dsl import PrimFunc
from kernelforge.ops.grouped_gemm import cpu, hopper, tiled
from kernelforge.ops.grouped_gemm.problem import Problem

if TYPE_CHECKING:
    from kernelforge.plugin import Kernel


def build(kernel: "Kernel") -> PrimFunc:
    if not kernel.target.is_cuda:
        return cpu.build(kernel)
    strategy, knobs = kernel.config.strategy, dict(kernel.config.knobs)
    problem = Problem(kernel.family, any_strides=strategy == "strided")
    if strategy in ("persistent", "streaming"):
        return hopper.build(problem, hopper.Knobs(**knobs))
    return tiled.build(problem, tiled.Knobs(**knobs), kernel.target.has_pdl)
