"""The choice between the kernels, which are in hopper.py, fitted.py, tiled.py and cpu.py."""

from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.frontend.dsl import PrimFunc
from kernelforge.ops.grouped_gemm import cpu, fitted, hopper, tiled
from kernelforge.ops.grouped_gemm.problem import Problem, Tensors

if TYPE_CHECKING:
    from kernelforge.plugin import Kernel


def _fitted(p: Problem, knobs: fitted.Knobs) -> PrimFunc:
    @T.prim_func
    def grouped_gemm(a: p.a, b: p.b, ends: p.ends, c: p.c, processors: T.int32) -> None:
        T.annotate_pass_configs(fitted.PASS_CONFIGS)
        fitted.launch(p, knobs, Tensors(a, b, ends, c), processors)

    return grouped_gemm


def _tiled(p: Problem, knobs: tiled.Knobs, pdl: bool) -> PrimFunc:
    @T.prim_func
    def grouped_gemm(a: p.a, b: p.b, ends: p.ends, c: p.c) -> None:
        T.annotate_pass_configs(tiled.PASS_CONFIGS)
        tiled.launch(p, knobs, Tensors(a, b, ends, c), pdl)

    return grouped_gemm


def build(kernel: "Kernel") -> PrimFunc:
    if not kernel.target.is_cuda:
        return cpu.build(kernel)
    strategy, knobs = kernel.config.strategy, dict(kernel.config.knobs)
    problem = Problem(kernel.family, any_strides=strategy == "strided")
    if strategy in ("persistent", "streaming"):
        return hopper.build(problem, hopper.Knobs(**knobs))
    if strategy == "fitted":
        return _fitted(problem, fitted.Knobs(**knobs))
    return _tiled(problem, tiled.Knobs(**knobs), kernel.target.has_pdl)
