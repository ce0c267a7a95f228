import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.ops.dsl import Expr, PrimFunc, assume_aligned, size, strided, wide
from kernelforge.ops.vectors import PREFETCHED_VECTORS, as_vectors, vector_offset, vectors_a_line

if TYPE_CHECKING:
    from kernelforge.frontend.declaration import Kernel
    from kernelforge.keys import Key

#: A polynomial for log2 of the normal distribution's tail past t, highest term first. It is a minimax fit of the error
#: in max(t, 1) times the tail, which is 1.5e-8, and it goes on falling for every t.
_LOG2_NORMAL_TAIL = (
    -2.3349437e-06,
    3.37377496e-05,
    -0.000161293516,
    -0.000191704341,
    0.00712686637,
    -0.0525336154,
    -0.459198296,
    -1.151106,
    -1.0,
)


def _times_sigmoid(value: Expr, of: Expr) -> Expr:
    return value / (1 + T.exp(-of))


def _gelu(x: Expr) -> Expr:
    """With erf this would be bound by arithmetic. The error is no more than erf's in float32."""
    tail = T.exp2(functools.reduce(lambda total, term: total * T.abs(x) + term, _LOG2_NORMAL_TAIL))
    return x * T.Select(x < 0, tail, 1 - tail)


ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "silu_and_mul": lambda x: _times_sigmoid(x, x),
    "gelu_and_mul": _gelu,
    # (1 + tanh(z)) / 2 is the sigmoid of 2z, which is cheaper and does not cancel where z is negative.
    "gelu_tanh_and_mul": lambda x: _times_sigmoid(x, math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)),
}


def build(kernel: "Kernel") -> PrimFunc:
    knobs = dict(kernel.config.knobs)
    if not kernel.target.is_cuda:
        return _portable(_Problem(kernel.family, any_strides=True), **knobs)
    problem = _Problem(kernel.family, any_strides=kernel.config.strategy == "strided")
    return _vectors(problem, kernel.target.has_pdl, **knobs)


class _Problem:
    """The sizes and tensor parameters of a family. The strides between rows are always run-time values."""

    def __init__(self, family: "Key", *, any_strides: bool) -> None:
        self.dtype, self._activation = family.dtype, ACTIVATIONS[family.op]
        self.outer, self.inner, self.cols = size("outer"), size("inner"), family.size("cols")
        self.x = strided("x", (self.outer, self.inner, 2, self.cols), self.dtype, 4 if any_strides else 2)
        self.y = strided("y", (self.outer, self.inner, self.cols), self.dtype, 3 if any_strides else 2)

    def result(self, gate: Expr, value: Expr) -> Expr:
        return T.cast(self._activation(wide(gate)) * wide(value), self.dtype)


def _vectors(p: _Problem, pdl: bool, *, lanes: int, steps: int, threads: int) -> PrimFunc:
    """A thread takes `steps` vectors of the output, which a block covers without regard to where rows end."""
    per_row = p.cols // lanes
    per_line = vectors_a_line(p.dtype, lanes)

    @T.prim_func
    def gated(x: p.x, y: p.y, processors: T.int32) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(T.ceildiv(p.outer * p.inner * per_row, steps * threads), threads=threads) as block:
            assume_aligned((x, y), lanes)
            source, result = as_vectors(x, lanes), as_vectors(y, lanes)
            reads = T.alloc_local((steps, 2), "int64")
            writes = T.alloc_local((steps,), "int64")
            halves = T.alloc_local((steps, 2, lanes), p.dtype)
            vectors = T.alloc_var("int64", p.outer * p.inner * per_row)
            first = T.alloc_var("int64", T.cast(block, "int64") * steps * threads + T.get_thread_binding())
            for step in T.unroll(steps):
                i = T.alloc_var("int64", 0)
                j = T.alloc_var("int64", T.truncdiv(first + step * threads, per_row))
                col = T.alloc_var("int64", (first + step * threads - j * per_row) * lanes)
                if p.outer > 1:
                    i = T.truncdiv(j, p.inner)
                    j -= i * p.inner
                reads[step, 0] = vector_offset(x, (i, j, 0, col), lanes)
                reads[step, 1] = reads[step, 0] + vector_offset(x, (0, 0, 1, 0), lanes)
                writes[step] = vector_offset(y, (i, j, col), lanes)
            if pdl:
                if first < PREFETCHED_VECTORS * processors and T.get_thread_binding() % per_line == 0:
                    for step in T.unroll(steps):
                        if first + step * threads < vectors:
                            for half in T.unroll(2):
                                T.prefetch_l2(source[reads[step, half], 0])
                T.pdl_sync()
                T.pdl_trigger()
            for step in T.unroll(steps):
                if first + step * threads < vectors:
                    for half in T.unroll(2):
                        for lane in T.vectorized(lanes):
                            halves[step, half, lane] = source[reads[step, half], lane]
            for step in T.unroll(steps):
                if first + step * threads < vectors:
                    for lane in T.unroll(lanes):
                        halves[step, 0, lane] = p.result(halves[step, 0, lane], halves[step, 1, lane])
                    for lane in T.vectorized(lanes):
                        result[writes[step], lane] = halves[step, 0, lane]

    return gated


def _portable(p: _Problem, *, lanes: int) -> PrimFunc:
    @T.prim_func
    def gated(x: p.x, y: p.y) -> None:
        with T.Kernel(1):
            for i, j, tile, lane in T.grid(p.outer, p.inner, p.cols // lanes, lanes):
                col = tile * lanes + lane
                y[i, j, col] = p.result(x[i, j, 0, col], x[i, j, 1, col])

    return gated
