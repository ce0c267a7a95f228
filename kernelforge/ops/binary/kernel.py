"""The GPU kernels: one for contiguous tensors, and one for views."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr, PrimFunc, assume_aligned, assume_multiples
from kernelforge.ops.binary import cpu
from kernelforge.ops.binary.problem import Problem
from kernelforge.ops.vectors import PREFETCHED_VECTORS, as_vectors, vector_offset, vectors_a_line

if TYPE_CHECKING:
    from kernelforge.plugin import Kernel


def build(kernel: "Kernel") -> PrimFunc:
    if not kernel.target.is_cuda:
        return cpu.build(kernel)
    knobs = dict(kernel.config.knobs)
    problem = Problem(kernel.family, any_col_stride=knobs["lanes"] == 1)
    cuda: Callable[..., PrimFunc] = _strided if kernel.config.strategy == "strided" else _dense
    return cuda(problem, kernel.target.has_pdl, **knobs)


@T.macro
def _load_broadcast(p: Problem, v: Buffer, step: Expr, right: Buffer, row: Expr, col: Expr, lanes: int) -> None:
    """A row's or a column's values for the vector that starts at (row, col)."""
    cols = p.shape[2]
    if T.truncmod(cols, lanes) != 0:
        # The vector may run on into the following rows.
        at = T.alloc_local((2,), "int64")
        at[0] = row
        at[1] = col
        for lane in T.unroll(lanes):
            v[step, lane] = right[at[int(p.b_has_cols)]]
            at[1] += 1
            if at[1] == cols:
                at[0] += 1
                at[1] = 0
    elif p.b_has_cols:
        for lane in T.vectorized(lanes):
            v[step, lane] = right[col // lanes * lanes + lane]
    else:
        for lane in T.unroll(lanes):
            v[step, lane] = right[row]


def _dense(p: Problem, pdl: bool, *, lanes: int, steps: int, threads: int) -> PrimFunc:
    """Contiguous tensors are one flat run, whatever their width. A thread takes `steps` vectors of `lanes` elements."""
    outer, inner, cols = p.shape
    elements = outer * inner * cols
    per_line = vectors_a_line(p.dtype, lanes)
    needs_place = p.broadcast in ("row", "column")

    def in_b(at: Expr, row: Expr, col: Expr) -> Expr:
        return {"none": at, "row": col, "column": row, "scalar": 0}[p.broadcast]

    def fetches_b(at: Expr, row: Expr, col: Expr) -> Expr:
        """Of the threads that share a part of b, those at its first use prefetch it."""
        return {"none": True, "row": row == 0, "column": col < per_line * lanes, "scalar": at == 0}[p.broadcast]

    def start(vector: Expr, step: Expr) -> Expr:
        # Under a name of its own, this would no longer be known for a multiple of the lanes.
        return (vector + step * threads) * lanes

    @T.prim_func
    def binary(
        a: T.Tensor(p.shape, p.dtype),
        b: T.Tensor(p.b_shape, p.dtype),
        y: T.Tensor(p.shape, p.dtype),
        processors: T.int32,
    ) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(T.ceildiv(elements, steps * threads * lanes), threads=threads) as block:
            T.annotate_restrict_buffers(a, b, y)
            left, result = (T.Tensor((elements,), p.dtype, tensor.data) for tensor in (a, y))
            right = T.Tensor((math.prod(p.b_shape),), p.dtype, b.data)
            u = T.alloc_local((steps, lanes), p.dtype)
            v = T.alloc_local((steps, lanes), p.dtype)
            rows = T.alloc_local((steps,), "int64")
            columns = T.alloc_local((steps,), "int64")
            # In registers these hide a product of sizes from TileLang's prover, which would double the time to lower.
            total = T.alloc_var("int64", elements)
            first = T.alloc_var("int64", T.cast(block, "int64") * steps * threads + T.get_thread_binding())
            if needs_place:
                for step in T.unroll(steps):
                    rows[step] = T.truncdiv(start(first, step), cols)
                    columns[step] = start(first, step) - rows[step] * cols
            if pdl:
                if lanes > 1:
                    if first < PREFETCHED_VECTORS * processors and T.get_thread_binding() % per_line == 0:
                        for step in T.unroll(steps):
                            at = start(first, step)
                            if at < total:
                                T.prefetch_l2(left[at])
                                if fetches_b(at, rows[step], columns[step]):
                                    T.prefetch_l2(right[in_b(at, rows[step], columns[step])])
                T.pdl_sync()
                T.pdl_trigger()
            if start(first, steps - 1) + lanes <= total:
                # Every load is issued before the first store, which may alias it.
                for step in T.unroll(steps):
                    for lane in T.vectorized(lanes):
                        u[step, lane] = left[start(first, step) + lane]
                    if needs_place:
                        _load_broadcast(p, v, step, right, rows[step], columns[step], lanes)
                    else:
                        for lane in T.vectorized(lanes):
                            v[step, lane] = right[in_b(start(first, step) + lane, 0, 0)]
                for step in T.unroll(steps):
                    for lane in T.unroll(lanes):
                        u[step, lane] = p.result(u[step, lane], v[step, lane])
                    for lane in T.vectorized(lanes):
                        result[start(first, step) + lane] = u[step, lane]
            elif steps * lanes > 1:
                for offset in T.unroll(steps * lanes, unroll_factor=1):
                    at = start(first, offset // lanes) + offset % lanes
                    if at < total:
                        result[at] = p.result(left[at], right[in_b(at, T.truncdiv(at, cols), T.truncmod(at, cols))])

    return binary


def _strided(p: Problem, pdl: bool, *, lanes: int, threads: int) -> PrimFunc:
    """A thread takes one vector of one row. With a single lane, columns may be strided too."""
    outer, inner, cols = p.shape
    per_row = cols // lanes
    vectors = outer * inner * per_row

    @T.prim_func
    def binary(a: p.a, b: p.b, y: p.y) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(T.ceildiv(vectors, threads), threads=threads) as block:
            T.annotate_restrict_buffers(a, b, y)
            assume_multiples([cols], lanes)
            assume_aligned((a, b, y) if p.b_has_cols else (a, y), lanes)
            u = T.alloc_local((lanes,), p.dtype)
            v = T.alloc_local((lanes,), p.dtype)
            # Held in registers, since TileLang would repeat the divisions in every index.
            at = T.alloc_local((3,), "int64")
            vector = T.cast(block, "int64") * threads + T.get_thread_binding()
            at[1] = T.truncdiv(vector, per_row)
            at[2] = vector - at[1] * per_row
            at[0] = T.truncdiv(at[1], inner)
            at[1] -= at[0] * inner
            i, j, col = at[0], at[1], at[2]
            result, place = as_vectors(y, lanes), T.alloc_var("int64", vector_offset(y, (i, j, col * lanes), lanes))
            if pdl:
                T.pdl_sync()
                T.pdl_trigger()
            if at[0] < outer:
                for lane in T.vectorized(lanes):
                    u[lane] = a[i, j, col * lanes + lane]
                for lane in T.vectorized(lanes):
                    v[lane] = b[p.b_index(i, j, col * lanes + lane)]
                for lane in T.unroll(lanes):
                    u[lane] = p.result(u[lane], v[lane])
                for lane in T.vectorized(lanes):
                    result[place, lane] = u[lane]

    return binary
