import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.ops.dsl import Expr, PrimFunc, assume_aligned, assume_multiples, size, strided, wide

if TYPE_CHECKING:
    from kernelforge.ops.declaration import Kernel

Formula = Callable[[Expr, Expr], Expr]
FORMULAS: dict[str, Formula] = {"add": operator.add}
PREFETCHED_VECTORS = 2048  # of each input, on each multiprocessor


def build(kernel: "Kernel") -> PrimFunc:
    formula, dtype, knobs = FORMULAS[kernel.family.op], kernel.family.dtype, dict(kernel.config.knobs)
    if not kernel.target.is_cuda:
        return _portable(formula, dtype, **knobs)
    cuda: Callable[..., PrimFunc] = _strided if kernel.config.strategy == "strided" else _dense
    return cuda(formula, dtype, kernel.target.has_pdl, **knobs)


def _dense(formula: Formula, dtype: str, pdl: bool, *, lanes: int, steps: int, threads: int) -> PrimFunc:
    """Contiguous tensors are one flat run, whatever their width. A thread takes `steps` vectors of `lanes` elements."""
    shape = outer, inner, cols = size("outer"), size("inner"), size("cols")
    total = outer * inner * cols
    stride = threads * lanes

    @T.prim_func
    def binary(
        a: T.Tensor(shape, dtype), b: T.Tensor(shape, dtype), y: T.Tensor(shape, dtype), processors: T.int32
    ) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(T.ceildiv(total, steps * stride), threads=threads) as block:
            T.annotate_restrict_buffers(a, b, y)
            left, right, result = (T.Tensor((total,), dtype, tensor.data) for tensor in (a, b, y))
            u = T.alloc_local((steps, lanes), dtype)
            v = T.alloc_local((steps, lanes), dtype)
            first = T.cast(block, "int64") * steps * stride + T.get_thread_binding() * lanes
            if pdl:
                if lanes > 1:
                    # The first blocks start while the previous kernel drains, and use that time to warm L2.
                    if block < PREFETCHED_VECTORS // (steps * threads) * processors and T.get_thread_binding() % 8 == 0:
                        for step in T.unroll(steps):
                            if first + step * stride < total:
                                T.prefetch_l2(left[first + step * stride])
                                T.prefetch_l2(right[first + step * stride])
                T.pdl_sync()
                T.pdl_trigger()
            if first + (steps - 1) * stride + lanes <= total:
                # Every load is issued before the first store, which may alias it.
                for step in T.unroll(steps):
                    for lane in T.vectorized(lanes):
                        u[step, lane] = left[first + step * stride + lane]
                    for lane in T.vectorized(lanes):
                        v[step, lane] = right[first + step * stride + lane]
                for step in T.unroll(steps):
                    for lane in T.unroll(lanes):
                        u[step, lane] = T.cast(formula(wide(u[step, lane]), wide(v[step, lane])), dtype)
                    for lane in T.vectorized(lanes):
                        result[first + step * stride + lane] = u[step, lane]
            elif steps * lanes > 1:
                for step, lane in T.grid(steps, lanes):
                    at = first + step * stride + lane
                    if at < total:
                        result[at] = T.cast(formula(wide(left[at]), wide(right[at])), dtype)

    return binary


def _strided(formula: Formula, dtype: str, pdl: bool, *, lanes: int, threads: int) -> PrimFunc:
    """A thread takes one vector of one row. With a single lane, columns may be strided too."""
    shape = outer, inner, cols = size("outer"), size("inner"), size("cols")
    free = 2 if lanes > 1 else 3
    per_row = cols // lanes
    vectors = outer * inner * per_row

    @T.prim_func
    def binary(
        a: strided("a", shape, dtype, free), b: strided("b", shape, dtype, free), y: strided("y", shape, dtype, free)
    ) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(T.ceildiv(vectors, threads), threads=threads) as block:
            T.annotate_restrict_buffers(a, b, y)
            assume_multiples([cols], lanes)
            assume_aligned((a, b, y), lanes)
            u = T.alloc_local((lanes,), dtype)
            v = T.alloc_local((lanes,), dtype)
            # Held in registers, since TileLang would repeat the divisions in every index.
            at = T.alloc_local((3,), "int64")
            vector = T.cast(block, "int64") * threads + T.get_thread_binding()
            at[1] = T.truncdiv(vector, per_row)
            at[2] = vector - at[1] * per_row
            at[0] = T.truncdiv(at[1], inner)
            at[1] -= at[0] * inner
            i, j, col = at[0], at[1], at[2]
            if pdl:
                T.pdl_sync()
                T.pdl_trigger()
            if vector < vectors:
                for lane in T.vectorized(lanes):
                    u[lane] = a[i, j, col * lanes + lane]
                for lane in T.vectorized(lanes):
                    v[lane] = b[i, j, col * lanes + lane]
                for lane in T.unroll(lanes):
                    u[lane] = T.cast(formula(wide(u[lane]), wide(v[lane])), dtype)
                for lane in T.vectorized(lanes):
                    y[i, j, col * lanes + lane] = u[lane]

    return binary


def _portable(formula: Formula, dtype: str, *, lanes: int) -> PrimFunc:
    shape = outer, inner, cols = size("outer"), size("inner"), size("cols")

    @T.prim_func
    def binary(
        a: strided("a", shape, dtype, 3), b: strided("b", shape, dtype, 3), y: strided("y", shape, dtype, 3)
    ) -> None:
        with T.Kernel(1):
            T.annotate_restrict_buffers(a, b, y)
            values = T.alloc_local((lanes,), "float32")
            for i, j, tile in T.grid(outer, inner, T.ceildiv(cols, lanes)):
                for lane in T.serial(lanes):
                    col = tile * lanes + lane
                    if col < cols:
                        values[lane] = formula(wide(a[i, j, col]), wide(b[i, j, col]))
                for lane in T.serial(lanes):
                    col = tile * lanes + lane
                    if col < cols:
                        y[i, j, col] = T.cast(values[lane], dtype)

    return binary
