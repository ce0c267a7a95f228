import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.ops.dsl import Buffer, Expr, PrimFunc, assume_aligned, assume_multiples, size, strided, wide

if TYPE_CHECKING:
    from kernelforge.keys import Key
    from kernelforge.ops.declaration import Kernel

Formula = Callable[[Expr, Expr], Expr]
PREFETCHED_VECTORS = 2048  # of each input, on each multiprocessor


def _keeping_nan(pick: Formula) -> Formula:
    """The hardware's max and min drop a NaN, and torch's keep it."""
    return lambda a, b: T.Select(T.isnan(a), a, T.Select(T.isnan(b), b, pick(a, b)))


FORMULAS: dict[str, Formula] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": T.pow,
    "maximum": _keeping_nan(T.max),
    "minimum": _keeping_nan(T.min),
}


def build(kernel: "Kernel") -> PrimFunc:
    knobs = dict(kernel.config.knobs)
    problem = _Problem(kernel.family, any_col_stride=knobs["lanes"] == 1 or not kernel.target.is_cuda)
    if not kernel.target.is_cuda:
        return _portable(problem, **knobs)
    cuda: Callable[..., PrimFunc] = _strided if kernel.config.strategy == "strided" else _dense
    return cuda(problem, kernel.target.has_pdl, **knobs)


class _Problem:
    """The shapes of a family, and its tensor parameters with run-time strides."""

    def __init__(self, family: "Key", *, any_col_stride: bool) -> None:
        self.dtype, self._formula = family.dtype, FORMULAS[family.op]
        self.broadcast = dict(family.options).get("broadcast", "none")
        self.b_has_cols = self.broadcast in ("none", "row")
        self.shape = outer, inner, cols = size("outer"), size("inner"), size("cols")
        self.b_shape = self._pick(outer, inner, cols, broadcast_axis=1)
        self.a, self.b, self.y = (
            strided(name, shape, self.dtype, len(shape) - (not any_col_stride))
            for name, shape in (("a", self.shape), ("b", self.b_shape), ("y", self.shape))
        )

    def _pick(self, i: Expr, j: Expr, col: Expr, broadcast_axis: int) -> tuple[Expr, ...]:
        forms = {"none": (i, j, col), "row": (col,), "column": (i, j, broadcast_axis), "scalar": (broadcast_axis,) * 2}
        return forms[self.broadcast]

    def b_index(self, i: Expr, j: Expr, col: Expr) -> tuple[Expr, ...]:
        return self._pick(i, j, col, broadcast_axis=0)

    def unrounded(self, a: Expr, b: Expr) -> Expr:
        return self._formula(wide(a), wide(b))

    def result(self, a: Expr, b: Expr) -> Expr:
        return T.cast(self.unrounded(a, b), self.dtype)


@T.macro
def _load_broadcast(p: _Problem, v: Buffer, step: Expr, right: Buffer, row: Expr, col: Expr, lanes: int) -> None:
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


def _dense(p: _Problem, pdl: bool, *, lanes: int, steps: int, threads: int) -> PrimFunc:
    """Contiguous tensors are one flat run, whatever their width. A thread takes `steps` vectors of `lanes` elements."""
    outer, inner, cols = p.shape
    total = outer * inner * cols
    stride = threads * lanes
    needs_place = p.broadcast in ("row", "column")

    def in_b(at: Expr, row: Expr, col: Expr) -> Expr:
        return {"none": at, "row": col, "column": row, "scalar": 0}[p.broadcast]

    @T.prim_func
    def binary(
        a: T.Tensor(p.shape, p.dtype),
        b: T.Tensor(p.b_shape, p.dtype),
        y: T.Tensor(p.shape, p.dtype),
        processors: T.int32,
    ) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(T.ceildiv(total, steps * stride), threads=threads) as block:
            T.annotate_restrict_buffers(a, b, y)
            left, result = (T.Tensor((total,), p.dtype, tensor.data) for tensor in (a, y))
            right = T.Tensor((math.prod(p.b_shape),), p.dtype, b.data)
            u = T.alloc_local((steps, lanes), p.dtype)
            v = T.alloc_local((steps, lanes), p.dtype)
            rows = T.alloc_local((steps,), "int64")
            columns = T.alloc_local((steps,), "int64")
            first = T.cast(block, "int64") * steps * stride + T.get_thread_binding() * lanes
            if needs_place:
                for step in T.unroll(steps):
                    rows[step] = T.truncdiv(first + step * stride, cols)
                    columns[step] = first + step * stride - rows[step] * cols
            if pdl:
                if lanes > 1:
                    # The first blocks start while the previous kernel drains, and use that time to warm L2.
                    if block < PREFETCHED_VECTORS // (steps * threads) * processors and T.get_thread_binding() % 8 == 0:
                        for step in T.unroll(steps):
                            if first + step * stride < total:
                                T.prefetch_l2(left[first + step * stride])
                                # Of the threads that share a part of b, those of its first row or column fetch it.
                                if _is_first(p, rows[step], columns[step], first, 8 * lanes):
                                    T.prefetch_l2(right[in_b(first + step * stride, rows[step], columns[step])])
                T.pdl_sync()
                T.pdl_trigger()
            if first + (steps - 1) * stride + lanes <= total:
                # Every load is issued before the first store, which may alias it.
                for step in T.unroll(steps):
                    for lane in T.vectorized(lanes):
                        u[step, lane] = left[first + step * stride + lane]
                    if needs_place:
                        _load_broadcast(p, v, step, right, rows[step], columns[step], lanes)
                    else:
                        for lane in T.vectorized(lanes):
                            v[step, lane] = right[in_b(first + step * stride + lane, 0, 0)]
                for step in T.unroll(steps):
                    for lane in T.unroll(lanes):
                        u[step, lane] = p.result(u[step, lane], v[step, lane])
                    for lane in T.vectorized(lanes):
                        result[first + step * stride + lane] = u[step, lane]
            elif steps * lanes > 1:
                for offset in T.unroll(steps * lanes, unroll_factor=1):
                    at = first + offset // lanes * stride + offset % lanes
                    if at < total:
                        result[at] = p.result(left[at], right[in_b(at, T.truncdiv(at, cols), T.truncmod(at, cols))])

    return binary


def _is_first(p: _Problem, row: Expr, col: Expr, first: Expr, line: int) -> Expr:
    return {"none": True, "row": row == 0, "column": col < line, "scalar": first == 0}[p.broadcast]


def _strided(p: _Problem, pdl: bool, *, lanes: int, threads: int) -> PrimFunc:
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
            if pdl:
                T.pdl_sync()
                T.pdl_trigger()
            if vector < vectors:
                for lane in T.vectorized(lanes):
                    u[lane] = a[i, j, col * lanes + lane]
                for lane in T.vectorized(lanes):
                    v[lane] = b[p.b_index(i, j, col * lanes + lane)]
                for lane in T.unroll(lanes):
                    u[lane] = p.result(u[lane], v[lane])
                for lane in T.vectorized(lanes):
                    y[i, j, col * lanes + lane] = u[lane]

    return binary


def _portable(p: _Problem, *, lanes: int) -> PrimFunc:
    outer, inner, cols = p.shape

    @T.prim_func
    def binary(a: p.a, b: p.b, y: p.y) -> None:
        with T.Kernel(1):
            T.annotate_restrict_buffers(a, b, y)
            values = T.alloc_local((lanes,), "float32")
            for i, j, tile in T.grid(outer, inner, T.ceildiv(cols, lanes)):
                for lane in T.serial(lanes):
                    col = tile * lanes + lane
                    if col < cols:
                        values[lane] = p.unrounded(a[i, j, col], b[p.b_index(i, j, col)])
                for lane in T.serial(lanes):
                    col = tile * lanes + lane
                    if col < cols:
                        y[i, j, col] = T.cast(values[lane], p.dtype)

    return binary
