"""The GPU kernel."""

from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr, PrimFunc, assume_aligned, wide
from kernelforge.ops.hardware import WARP
from kernelforge.ops.norm import cpu
from kernelforge.ops.norm.problem import Arguments, Body, Problem, as_function
from kernelforge.ops.vectors import PREFETCHED_VECTORS, vectors_a_line

if TYPE_CHECKING:
    from kernelforge.plugin import Kernel


def build(kernel: "Kernel") -> PrimFunc:
    if not kernel.target.is_cuda:
        return cpu.build(kernel)
    p = Problem(kernel.family, any_strides=kernel.config.strategy == "strided")
    return as_function(p, _by_rows(p, kernel.target.has_pdl, **dict(kernel.config.knobs)))


def _by_rows(p: Problem, pdl: bool, *, lanes: int, steps: int, team: int, threads: int) -> Body:
    """A team of threads takes a row, and each of them `steps` vectors. A team is a block, or a part of one warp.

    A row that is longer than that takes several passes, and is read again once its squares are summed.
    """
    vectors = p.cols // lanes
    passes = -(-vectors // (team * steps))
    rows_a_block, warps = threads // team, team // WARP
    per_line = min(vectors_a_line(p.dtype, lanes), team)
    early_blocks = max(PREFETCHED_VECTORS // (steps * threads), 1)

    @T.macro
    def each_vector(action: Expr, turn: Expr) -> None:
        """Calls `action(step, col)` for this thread's vectors in one pass."""
        for step in T.unroll(steps):
            vector = (turn * steps + step) * team + T.get_thread_binding() % team
            if vectors % (team * steps) == 0 or vector < vectors:
                action(step, vector * lanes)

    @T.macro
    def prefetch(tensor: Buffer, row: tuple[Expr, ...]) -> None:
        each_vector(lambda _, col: T.evaluate(T.prefetch_l2(tensor[(*row, col)])), 0)

    @T.macro
    def load_vector(cells: Buffer, tensor: Buffer, row: tuple[Expr, ...], step: Expr, col: Expr) -> None:
        for lane in T.vectorized(lanes):
            cells[step, lane] = tensor[(*row, col + lane)]

    @T.macro
    def load(cells: Buffer, tensor: Buffer, row: tuple[Expr, ...], turn: Expr) -> None:
        each_vector(lambda step, col: load_vector(cells, tensor, row, step, col), turn)

    @T.macro
    def sum_over_team(squares: Buffer) -> None:
        """Every thread adds in the same order, so all get the same bits."""
        for level in T.unroll(min(team, WARP).bit_length() - 1):
            squares[0] += T.shfl_xor(squares[0], 1 << level)
        if warps > 1:
            of_warps = T.alloc_shared((warps,), "float32")
            if T.get_thread_binding() % WARP == 0:
                of_warps[T.get_thread_binding() // WARP] = squares[0]
            T.sync_threads()
            squares[0] = _tree_sum([of_warps[warp] for warp in range(warps)])

    @T.macro
    def body(a: Arguments) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(T.ceildiv(p.outer * p.inner, rows_a_block), threads=threads) as block:
            # The previous kernel may still be writing any of them when this one starts.
            T.annotate_restrict_buffers(*a.tensors)
            assume_aligned(a.tensors, lanes)
            xs, residuals, weights = [T.alloc_local((steps, lanes), p.dtype) for _ in range(3)]
            rounded = T.alloc_local((lanes,), p.dtype)
            squares, scale = T.alloc_local((1,), "float32"), T.alloc_local((1,), "float32")

            def value(step: Expr, lane: Expr) -> Expr:
                return wide(xs[step, lane]) + wide(residuals[step, lane]) if p.is_fused else wide(xs[step, lane])

            @T.macro
            def load_row(turn: Expr) -> None:
                load(xs, a.x, (i, j), turn)
                if p.is_fused:
                    load(residuals, a.residual, (i, j), turn)

            @T.macro
            def add_squares(step: Expr, _: Expr) -> None:
                squares[0] += _tree_sum([value(step, lane) * value(step, lane) for lane in range(lanes)])

            @T.macro
            def store_residual(step: Expr, col: Expr) -> None:
                for lane in T.unroll(lanes):
                    rounded[lane] = T.cast(value(step, lane), p.dtype)
                for lane in T.vectorized(lanes):
                    a.residual[i, j, col + lane] = rounded[lane]

            @T.macro
            def store_result(step: Expr, col: Expr) -> None:
                for lane in T.unroll(lanes):
                    rounded[lane] = p.result(value(step, lane), scale[0], weights[step, lane], a.offset)
                for lane in T.vectorized(lanes):
                    a.y[i, j, col + lane] = rounded[lane]

            if pdl:
                # The next kernel can warm L2 with its own weights from now on.
                T.pdl_trigger()
            i = T.alloc_var("int64", 0)
            j = T.alloc_var("int64", T.cast(block, "int64") * rows_a_block + T.get_thread_binding() // team)
            if p.outer > 1:
                i = T.truncdiv(j, p.inner)
                j -= i * p.inner
            has_row = True if rows_a_block == 1 else T.And(i < p.outer, j < p.inner)
            if pdl:
                if block < early_blocks * a.processors and T.get_thread_binding() % per_line == 0:
                    if block == 0:
                        prefetch(a.weight, ())
                    if has_row:
                        prefetch(a.x, (i, j))
                        if p.is_fused:
                            prefetch(a.residual, (i, j))
                T.pdl_sync()

            squares[0] = 0
            if has_row:
                for turn in T.serial(passes):
                    load_row(turn)
                    if passes == 1:
                        load(weights, a.weight, (), turn)
                    each_vector(add_squares, turn)
                    if p.is_fused and passes == 1:
                        each_vector(store_residual, turn)
            sum_over_team(squares)
            scale[0] = T.rsqrt(squares[0] * T.float32(1 / p.cols) + a.eps)
            if has_row:
                for turn in T.serial(passes):
                    if passes > 1:
                        load_row(turn)
                        load(weights, a.weight, (), turn)
                        if p.is_fused:
                            each_vector(store_residual, turn)
                    each_vector(store_result, turn)

    return body


def _tree_sum(terms: list[Expr]) -> Expr:
    """Halves do not wait for each other, as the terms of a running sum do."""
    middle = len(terms) // 2
    return _tree_sum(terms[:middle]) + _tree_sum(terms[middle:]) if middle else terms[0]
