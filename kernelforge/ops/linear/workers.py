"""The warps that multiply the staged kernel's stages: a warpgroup for a 16-bit weight, or any number for one in FP8."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr
from kernelforge.ops.e4m3 import HeldScales, block_of
from kernelforge.ops.hardware import GROUP, WARP
from kernelforge.ops.linear.problem import Problem
from kernelforge.ops.wgmma import Operand, multiply_add
from kernelforge.ops.widened_sums import EIGHT, STRIP, Group, WarpgroupSums, WarpSums


class Ring(NamedTuple):
    """The stages, with the barriers that say when each is full and when empty, and the block's steps through them."""

    rows: Operand
    weights: Operand
    full: Buffer
    empty: Buffer
    stages: int
    steps: int


#: A macro that has a row's sums written. It takes the row, the warp's way, and a macro of a buffer and a row of that.
StoreRow = Callable[[Expr, Expr, Callable[[Buffer, Expr], None]], None]


@T.meta_class
class Warpgroup:
    """It gives x to WGMMA as the operand of 64 rows."""

    def __init__(self, ring: Ring, warp: Expr, name: str) -> None:
        self.ring, self.warp = ring, warp
        self.sums = T.alloc_local((ring.weights.size // 2,), "float32")

    @T.inline
    def multiply(self) -> None:
        rows, weights, full, empty, stages, steps = self.ring
        rows.describe()
        weights.describe()
        for step in T.serial(steps):
            T.mbarrier_wait_parity(full[step % stages], step // stages % 2)
            multiply_add(rows, weights, step % stages, 0, self.sums, step > 0)
            # Release the previous stage, not this one: its WGMMA is still in flight.
            T.wait_wgmma(1)
            if T.get_thread_binding() % WARP == 0 and step > 0:
                T.mbarrier_arrive(empty[(step + stages - 1) % stages])
        T.wait_wgmma(0)
        T.warpgroup_fence_operand(self.sums)

    @T.inline
    def _write(self, half: Expr, rows: Buffer, row: Expr) -> None:
        for tile in T.unroll(self.sums.shape[0] // 4):
            for at in T.vectorized(2):
                rows[row, tile * 8 + T.get_thread_binding() % 4 * 2 + at] = self.sums[tile * 4 + half * 2 + at]

    @T.inline
    def store(self, store_row: StoreRow) -> None:
        """A thread holds pairs of sums in two rows."""
        for half in T.unroll(2):
            row = self.warp * 16 + half * 8 + T.get_thread_binding() % WARP // 4
            store_row(row, 0, functools.partial(self._write, half))


class Share(NamedTuple):
    """A block's part of an FP8 weight: `block_n` rows of each part from `left` on, and the depths from `first_k` on."""

    scales: Buffer
    left: Expr
    block_n: int
    first_k: Expr


@T.meta_class
class WideningWarps:
    """Each takes 16 rows of the weight. `ways` such sets of warps take the groups along k in turns."""

    Sums: type[WarpSums | WarpgroupSums] = WarpSums

    def __init__(self, p: Problem, ring: Ring, share: Share, warp: Expr, ways: int, name: str) -> None:
        self.p, self.ring, self.share, self.ways = p, ring, share, ways
        self.per_stage, across = ring.weights.depth // GROUP, ring.weights.size // STRIP
        if ring.stages * self.per_stage % ways:
            raise ValueError("a warp must meet the same stages in every round, or it could take one round for another")
        self.way, self.first_row = warp // across, warp % across * STRIP
        self.product = self.Sums(p.widening, ring.rows.size, name="product")
        self.scales = HeldScales(2, name="scales")

    def _scale(self, eight: Expr, turn: Expr) -> Expr:
        """Past the end of k the stages hold zeros, which an infinite scale would turn into NaN."""
        scales, left, block_n, first_k = self.share
        row = self.p.weight_row(left, block_n, self.first_row + eight * EIGHT)
        depth = first_k + (turn * self.ways + self.way) * GROUP
        return T.if_then_else(depth < self.p.k, scales[block_of(row, depth)], T.float32(0))

    def _group(self, turn: Expr, stage: Expr, first: Expr) -> Group:
        return Group(
            lambda row, depth: self.ring.weights.vector_at(stage, self.first_row + row, depth, first),
            lambda eight: self.scales.at(turn, eight),
        )

    def _add(self, turn: Expr, stage: Expr, first: Expr) -> None:
        self.product.add(
            self._group(turn, stage, first), functools.partial(self.ring.rows.vector_at, stage, first=first)
        )

    @T.inline
    def multiply(self) -> None:
        ring, slots = self.ring, self.ring.stages * self.per_stage
        slot, phase = T.alloc_var("int32", self.way), T.alloc_var("int32", 0)
        self.product.clear()
        for turn in T.serial(T.ceildiv(ring.steps * self.per_stage - self.way, self.ways)):
            self.scales.fetch(turn, self._scale)
            # The bounds are for TileLang's swizzle, and cost less than a remainder.
            stage = T.max(T.min(slot // self.per_stage, ring.stages - 1), 0)
            T.mbarrier_wait_parity(ring.full[stage], phase)
            self._add(turn, stage, slot % self.per_stage * GROUP)
            T.sync_warp()
            if T.get_thread_binding() % WARP == 0:
                T.mbarrier_arrive(ring.empty[stage])
            slot += self.ways
            if slot >= slots:
                slot -= slots
                phase ^= 1

    @T.inline
    def _write(self, first: Expr, rows: Buffer, row: Expr) -> None:
        for eight in T.unroll(2):
            at = first + eight * 2
            rows[row, self.first_row + self.product.place(at)[1]] = self.product.sums[at]

    @T.inline
    def store(self, store_row: StoreRow) -> None:
        if self.way < self.ways:
            for each in T.unroll(2 * self.product.eights):
                first = each // 2 * 4 + each % 2
                store_row(self.product.place(first)[0], self.way, functools.partial(self._write, first))


@T.meta_class
class WideningWarpgroups(WideningWarps):
    """Each four warps multiply together. The tile's width is a multiple of 64, and a stage is one group."""

    Sums = WarpgroupSums

    def __init__(self, p: Problem, ring: Ring, share: Share, warp: Expr, ways: int, name: str) -> None:
        super().__init__(p, ring, share, warp, ways, name=name)
        ring.rows.describe()

    def _add(self, turn: Expr, stage: Expr, first: Expr) -> None:
        self.product.add(self._group(turn, stage, first), self.ring.rows, stage)


Workers = Warpgroup | WideningWarps
