"""What the GPU's and the CPU's kernels share: the tensors, the arithmetic, and the parameters of each op."""

from typing import TYPE_CHECKING, Any, NamedTuple

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr, PrimFunc, size, strided, wide
from kernelforge.ops.gated.problem import ACTIVATIONS

if TYPE_CHECKING:
    from kernelforge.plugin import Key


class Arguments(NamedTuple):
    """Only the fused op has a residual, and its y is x. Only the gated op has a gate."""

    x: Buffer
    residual: Buffer
    weight: Buffer
    y: Buffer
    eps: Expr
    offset: Expr
    processors: Expr
    gate: Buffer = None

    @property
    def tensors(self) -> tuple[Buffer, ...]:
        tensors = self.x, self.weight, self.y if self.residual is None else self.residual
        return tensors if self.gate is None else (*tensors, self.gate)


#: A macro that takes `Arguments`.
Body = Any


class Problem:
    """The sizes and tensor parameters of a family. The strides between rows are always run-time values."""

    def __init__(self, family: "Key", *, any_strides: bool) -> None:
        self.dtype = family.dtype
        self.is_fused, self.is_gated = family.op == "fused_add_rms_norm", family.op == "gated_rms_norm"
        self.outer, self.inner, self.cols = size("outer"), size("inner"), family.size("cols")
        shape, free = (self.outer, self.inner, self.cols), 3 if any_strides else 2
        self.x, self.residual, self.gate, self.y = (
            strided(name, shape, self.dtype, free) for name in ("x", "residual", "gate", "y")
        )
        self.weight = strided("weight", (self.cols,), self.dtype, 1 if any_strides else 0)


def scaled(value: Expr, scale: Expr, weight: Expr, offset: Expr) -> Expr:
    return value * scale * (wide(weight) + offset)


def gated(value: Expr, gate: Expr) -> Expr:
    return value * ACTIVATIONS["silu_and_mul"](wide(gate))


def as_function(p: Problem, body: Body) -> PrimFunc:
    """The body with the parameters of the op that the problem is of."""

    def rms_norm(x: p.x, weight: p.weight, y: p.y, eps: T.float32, offset: T.float32, processors: T.int32) -> None:
        body(Arguments(x, None, weight, y, eps, offset, processors))

    def fused_add_rms_norm(
        x: p.x, residual: p.residual, weight: p.weight, eps: T.float32, offset: T.float32, processors: T.int32
    ) -> None:
        body(Arguments(x, residual, weight, x, eps, offset, processors))

    def gated_rms_norm(x: p.x, gate: p.gate, weight: p.weight, y: p.y, eps: T.float32, processors: T.int32) -> None:
        body(Arguments(x, None, weight, y, eps, T.float32(0), processors, gate))

    return T.prim_func(fused_add_rms_norm if p.is_fused else gated_rms_norm if p.is_gated else rms_norm)
