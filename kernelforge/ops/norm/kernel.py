"""The GPU kernel."""

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr, PrimFunc, assume_aligned, wide
from kernelforge.ops.hardware import WARP
from kernelforge.ops.norm import cpu
from kernelforge.ops.norm.problem import Arguments, Problem, as_function, gated, scaled
from kernelforge.ops.stores import store_vector
from kernelforge.ops.vectors import PREFETCHED_VECTORS, as_tree, vectors_a_line

if TYPE_CHECKING:
    from kernelforge.plugin import Kernel

Index = tuple[Expr, ...]


def build(kernel: "Kernel") -> PrimFunc:
    if not kernel.target.is_cuda:
        return cpu.build(kernel)
    p = _Tiling(kernel)
    return as_function(p, lambda arguments: _by_rows(p, arguments, kernel.target.has_pdl))


class _Tiling(Problem):
    """A team of threads takes a row, and each of them `steps` vectors. A team is a block, or a part of one warp.

    A row that is longer than that takes several passes, and is read again once its squares are summed.
    """

    def __init__(self, kernel: "Kernel") -> None:
        super().__init__(kernel.family, any_strides=kernel.config.strategy == "strided")
        knobs = dict(kernel.config.knobs)
        self.lanes, self.steps, self.team, self.threads = (
            knobs[name] for name in ("lanes", "steps", "team", "threads")
        )
        self.vectors = self.cols // self.lanes
        self.passes = -(-self.vectors // (self.team * self.steps))
        self.rows_a_block = self.threads // self.team


class _Registers:
    """What a thread holds of its row."""

    def __init__(self, p: _Tiling) -> None:
        self._is_fused, self._is_gated = p.is_fused, p.is_gated
        self.x, self.residual, self.weight, self.gate = (T.alloc_local((p.steps, p.lanes), p.dtype) for _ in range(4))
        self.squares, self.scale = (T.alloc_local((1,), "float32") for _ in range(2))

    def value(self, step: Expr, lane: Expr) -> Expr:
        """The number that is normalised."""
        x = wide(self.x[step, lane])
        return x + wide(self.residual[step, lane]) if self._is_fused else x

    def square(self, step: Expr, lane: Expr) -> Expr:
        return self.value(step, lane) * self.value(step, lane)

    def result(self, offset: Expr, step: Expr, lane: Expr) -> Expr:
        norm = scaled(self.value(step, lane), self.scale[0], self.weight[step, lane], offset)
        return gated(norm, self.gate[step, lane]) if self._is_gated else norm


def _vector(p: _Tiling, turn: Expr, step: Expr) -> Expr:
    """The number of one of this thread's vectors in its row. `turn` counts the passes."""
    return (turn * p.steps + step) * p.team + T.get_thread_binding() % p.team


def _is_in_row(p: _Tiling, turn: Expr, step: Expr) -> Expr:
    return True if p.vectors % (p.team * p.steps) == 0 else _vector(p, turn, step) < p.vectors


@T.macro
def _prefetch(p: _Tiling, tensor: Buffer, row: Index) -> None:
    for step in T.unroll(p.steps):
        if _is_in_row(p, 0, step):
            T.prefetch_l2(tensor[(*row, _vector(p, 0, step) * p.lanes)])


@T.macro
def _load(p: _Tiling, cells: Buffer, tensor: Buffer, row: Index, turn: Expr) -> None:
    for step in T.unroll(p.steps):
        if _is_in_row(p, turn, step):
            for lane in T.vectorized(p.lanes):
                cells[step, lane] = tensor[(*row, _vector(p, turn, step) * p.lanes + lane)]


@T.macro
def _store(p: _Tiling, value: Callable[[Expr, Expr], Expr], tensor: Buffer, row: Index, turn: Expr) -> None:
    """Round and store `value(step, lane)`."""
    rounded = T.alloc_local((p.lanes,), p.dtype)
    for step in T.unroll(p.steps):
        if _is_in_row(p, turn, step):
            for lane in T.unroll(p.lanes):
                rounded[lane] = T.cast(value(step, lane), p.dtype)
            store_vector(tensor, (*row, _vector(p, turn, step) * p.lanes), rounded, (0,), p.lanes)


@T.macro
def _load_row(p: _Tiling, held: _Registers, a: Arguments, row: Index, turn: Expr, *, with_factors: bool) -> None:
    """The factors are the weight and any gate, which the sum of squares does not need."""
    if with_factors:
        _load(p, held.weight, a.weight, (), turn)
        if p.is_gated:
            _load(p, held.gate, a.gate, row, turn)
    _load(p, held.x, a.x, row, turn)
    if p.is_fused:
        _load(p, held.residual, a.residual, row, turn)


@T.macro
def _sum_over_team(p: _Tiling, squares: Buffer) -> None:
    for level in T.unroll(min(p.team, WARP).bit_length() - 1):
        squares[0] += T.shfl_xor(squares[0], 1 << level)
    if p.team > WARP:
        of_warps = T.alloc_shared((p.team // WARP,), "float32")
        if T.get_thread_binding() % WARP == 0:
            of_warps[T.get_thread_binding() // WARP] = squares[0]
        T.sync_threads()
        # Every thread adds them all, which spares a second barrier.
        squares[0] = as_tree(operator.add, lambda warp: of_warps[warp], p.team // WARP)


@T.macro
def _by_rows(p: _Tiling, a: Arguments, pdl: bool) -> None:
    T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
    with T.Kernel(T.ceildiv(p.outer * p.inner, p.rows_a_block), threads=p.threads) as block:
        # The previous kernel may still be writing any of them when this one starts.
        T.annotate_restrict_buffers(*a.tensors)
        assume_aligned(a.tensors, p.lanes)
        held = _Registers(p)
        if pdl:
            # The next kernel can warm L2 with its own weights from now on.
            T.pdl_trigger()
        i = T.alloc_var("int64", 0)
        j = T.alloc_var("int64", T.cast(block, "int64") * p.rows_a_block + T.get_thread_binding() // p.team)
        if p.outer > 1:
            i = T.truncdiv(j, p.inner)
            j -= i * p.inner
        has_row = True if p.rows_a_block == 1 else T.And(i < p.outer, j < p.inner)
        if pdl:
            is_early = block < max(PREFETCHED_VECTORS // (p.steps * p.threads), 1) * a.processors
            if is_early and T.get_thread_binding() % min(vectors_a_line(p.dtype, p.lanes), p.team) == 0:
                if block == 0:
                    _prefetch(p, a.weight, ())
                if has_row:
                    _prefetch(p, a.x, (i, j))
                    if p.is_fused:
                        _prefetch(p, a.residual, (i, j))
                    if p.is_gated:
                        _prefetch(p, a.gate, (i, j))
            T.pdl_sync()

        held.squares[0] = 0
        if has_row:
            for turn in T.serial(p.passes):
                _load_row(p, held, a, (i, j), turn, with_factors=p.passes == 1)
                for step in T.unroll(p.steps):
                    if _is_in_row(p, turn, step):
                        held.squares[0] += as_tree(operator.add, functools.partial(held.square, step), p.lanes)
                if p.is_fused and p.passes == 1:
                    _store(p, held.value, a.residual, (i, j), turn)
        _sum_over_team(p, held.squares)
        held.scale[0] = T.rsqrt(held.squares[0] * T.float32(1 / p.cols) + a.eps)
        if has_row:
            for turn in T.serial(p.passes):
                if p.passes > 1:
                    _load_row(p, held, a, (i, j), turn, with_factors=True)
                    if p.is_fused:
                        _store(p, held.value, a.residual, (i, j), turn)
                _store(p, functools.partial(held.result, a.offset), a.y, (i, j), turn)
