"""The GPU kernel."""

from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.frontend.dsl import PrimFunc, assume_aligned
from kernelforge.ops.gated import cpu
from kernelforge.ops.gated.problem import Problem
from kernelforge.ops.vectors import PREFETCHED_VECTORS, as_vectors, vector_offset, vectors_a_line

if TYPE_CHECKING:
    from kernelforge.plugin import Kernel


def build(kernel: "Kernel") -> PrimFunc:
    if not kernel.target.is_cuda:
        return cpu.build(kernel)
    problem = Problem(kernel.family, any_strides=kernel.config.strategy == "strided")
    return _vectors(problem, kernel.target.has_pdl, **dict(kernel.config.knobs))


def _vectors(p: Problem, pdl: bool, *, lanes: int, steps: int, threads: int) -> PrimFunc:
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
