"""The choice between the kernels, which are in direct.py, staged.py and cpu.py."""

from typing import TYPE_CHECKING

from kernelforge.frontend.dsl import PrimFunc
from kernelforge.ops.linear import cpu, direct, staged
from kernelforge.ops.linear.problem import Problem

if TYPE_CHECKING:
    from kernelforge.plugin import Kernel


def build(kernel: "Kernel") -> PrimFunc:
    problem, knobs = Problem(kernel), dict(kernel.config.knobs)
    if not kernel.target.is_cuda:
        return cpu.build(problem)
    if kernel.config.strategy == "staged":
        return staged.build(problem, staged.Knobs(**knobs))
    return direct.build(problem, direct.Knobs(**knobs), kernel.target.has_pdl)
