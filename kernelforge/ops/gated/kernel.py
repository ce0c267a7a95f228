import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.ops.dsl import Expr, PrimFunc, assume_aligned, size, strided, wide

if TYPE_CHECKING:
    from kernelforge.keys import Key
    from kernelforge.ops.declaration import Kernel

PREFETCHED_VECTORS = 2048  # of each half, on each multiprocessor


def _times_sigmoid(value: Expr, of: Expr) -> Expr:
    return value / (1 + T.exp(-of))


ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "silu_and_mul": lambda x: _times_sigmoid(x, x),
    "gelu_and_mul": lambda x: 0.5 * x * (1 + T.erf(x * math.sqrt(0.5))),
    # (1 + tanh(z)) / 2 is the sigmoid of 2z, which is cheaper and does not cancel where z is negative.
    "gelu_tanh_and_mul": lambda x: _times_sigmoid(x, math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)),
}


def build(kernel: "Kernel") -> PrimFunc:
    knobs = dict(kernel.config.knobs)
    if not kernel.target.is_cuda:
        return _portable(_Problem(kernel.family, any_strides=True), **knobs)
    return _vectors(
        _Problem(kernel.family, any_strides=kernel.config.strategy == "strided"), kernel.target.has_pdl, **knobs
    )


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
    vectors = p.outer * p.inner * per_row
    per_line = 128 // (lanes * T.dtype(p.dtype).bytes)

    @T.prim_func
    def gated(x: p.x, y: p.y, processors: T.int32) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(T.ceildiv(vectors, steps * threads), threads=threads) as block:
            assume_aligned((x, y), lanes)
            halves = T.alloc_local((steps, 2, lanes), p.dtype)
            # Each step's outer index, inner index and vector in the row.
            at = T.alloc_local((steps, 3), "int64")
            thread = T.get_thread_binding()
            first = T.cast(block, "int64") * steps * threads + thread
            for step in T.unroll(steps):
                at[step, 0] = 0
                at[step, 1] = T.truncdiv(first + step * threads, per_row)
                at[step, 2] = first + step * threads - at[step, 1] * per_row
                if p.outer > 1:
                    at[step, 0] = T.truncdiv(at[step, 1], p.inner)
                    at[step, 1] -= at[step, 0] * p.inner
            if pdl:
                # The first blocks start while the previous kernel drains, and use that time to warm L2.
                if block < PREFETCHED_VECTORS // (steps * threads) * processors and thread % per_line == 0:
                    for step in T.unroll(steps):
                        if first + step * threads < vectors:
                            for half in T.unroll(2):
                                T.prefetch_l2(x[at[step, 0], at[step, 1], half, at[step, 2] * lanes])
                T.pdl_sync()
                T.pdl_trigger()
            for step in T.unroll(steps):
                if first + step * threads < vectors:
                    for half in T.unroll(2):
                        for lane in T.vectorized(lanes):
                            halves[step, half, lane] = x[at[step, 0], at[step, 1], half, at[step, 2] * lanes + lane]
            for step in T.unroll(steps):
                if first + step * threads < vectors:
                    for lane in T.unroll(lanes):
                        halves[step, 0, lane] = p.result(halves[step, 0, lane], halves[step, 1, lane])
                    for lane in T.vectorized(lanes):
                        y[at[step, 0], at[step, 1], at[step, 2] * lanes + lane] = halves[step, 0, lane]

    return gated


def _portable(p: _Problem, *, lanes: int) -> PrimFunc:
    @T.prim_func
    def gated(x: p.x, y: p.y) -> None:
        with T.Kernel(1):
            for i, j, tile, lane in T.grid(p.outer, p.inner, p.cols // lanes, lanes):
                col = tile * lanes + lane
                y[i, j, col] = p.result(x[i, j, 0, col], x[i, j, 1, col])

    return gated
