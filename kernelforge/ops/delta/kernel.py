"""Which kernel serves an op on a target."""

from typing import TYPE_CHECKING

from kernelforge.frontend.dsl import PrimFunc
from kernelforge.ops.delta import conv, cpu, rule

if TYPE_CHECKING:
    from kernelforge.plugin import Kernel


def build(kernel: "Kernel") -> PrimFunc:
    if kernel.family.op == "gated_delta_decode":
        return rule.build(kernel) if kernel.target.is_cuda else cpu.build_rule(kernel)
    return conv.build(kernel) if kernel.target.is_cuda else cpu.build_convolution(kernel)
