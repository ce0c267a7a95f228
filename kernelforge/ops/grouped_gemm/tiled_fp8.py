"""The plain kernel for FP8 weights, in nt: for every GPU and any alignment. Each warp takes 16 rows of the weights."""

import functools
from typing import NamedTuple

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr, assume_aligned
from kernelforge.ops.by_hand import MOST_ROWS, far, gated
from kernelforge.ops.e4m3 import HeldScales, Widening
from kernelforge.ops.grouped_gemm.problem import Product, Tensors, Tile
from kernelforge.ops.grouped_gemm.schedule import Tiling, for_each_tile
from kernelforge.ops.grouped_gemm.stages import Stages, Window, rows_window, run_stages
from kernelforge.ops.hardware import FP8, GROUP, WARP
from kernelforge.ops.vectors import same_bytes
from kernelforge.ops.widened_sums import EIGHT, STRIP, Elements, Group, WarpSums


class Knobs(NamedTuple):
    block_m: int
    #: The rows of the weights in a tile, those of both gate and up where there is a gate. It divides 128.
    block_n: int
    stages: int
    resident: int
    #: The elements of a that one load moves: a vector, or 1.
    lanes: int

    @property
    def threads(self) -> int:
        return self.block_n // STRIP * WARP


@T.meta_class
class _Sums:
    def __init__(self, p: Product, knobs: Knobs, tensors: Tensors, widening: Widening, tile: Tile, name: str) -> None:
        self.p, self.tensors, self.tile = p, tensors, tile
        self.first_row = T.get_thread_binding() // WARP * STRIP
        self.a = Stages(p.dtype, knobs.stages, knobs.threads, (knobs.block_m, GROUP), knobs.lanes, name="a")
        b_lanes = same_bytes(knobs.lanes, tensors.b)
        self.b = Stages(FP8, knobs.stages, knobs.threads, (knobs.block_n, GROUP), b_lanes, name="b")
        self.product = WarpSums(widening, knobs.block_m, name="product")
        self.scales = HeldScales(p.parts, name="scales")

    def _interleaved(self, row: Expr) -> Expr:
        """8 rows of the gate and 8 of up take turns, so that one thread gets both sums of a column."""
        return row // STRIP * EIGHT + row % EIGHT + row // EIGHT % 2 * self.p.width

    def loads(self, step: Expr) -> list[tuple[Stages, Buffer, Window]]:
        p, tile, sources = self.p, self.tile, self.tensors.sources
        of_a = rows_window(tile.top, tile.bottom, step * GROUP, p.depth)
        of_b = rows_window(tile.left * p.parts, p.width * p.parts, step * GROUP, p.depth, tile.group)
        return [
            (self.a, self.tensors.a, of_a if sources is None else of_a._replace(source=lambda row: sources[row])),
            (self.b, self.tensors.b, of_b._replace(source=self._interleaved) if p.is_gated else of_b),
        ]

    def _operands(self, step: Expr, stage: Expr) -> tuple[Group, Elements]:
        group = Group(
            lambda row, depth: self.b.tiles[stage, self.first_row + row, depth],
            lambda eight: self.scales.at(step, eight % self.p.parts),
        )
        return group, lambda row, depth: self.a.tiles[stage, row, depth]

    @T.inline
    def multiply(self, step: Expr, stage: Expr) -> None:
        self.scales.fetch(step, self.p.scale_reader(self.tensors.b_scales, self.tile))
        self.product.add(*self._operands(step, stage), self.tile.bottom - self.tile.top)

    @T.inline
    def store(self) -> None:
        p, tile, c, sums = self.p, self.tile, self.tensors.c, self.product.sums
        for each in T.unroll(sums.shape[0] // p.parts):
            at = each // 2 * 2 * p.parts + each % 2
            row, column = self.product.place(at)
            if tile.top + row < tile.bottom:
                result = gated(sums[at], sums[at + 2]) if p.is_gated else sums[at]
                c[far((tile.top + row, tile.left + self.first_row // p.parts + column))] = T.cast(result, c.dtype)


@T.macro
def _compute(p: Product, knobs: Knobs, tensors: Tensors, widening: Widening, tile: Tile) -> None:
    sums = _Sums(p, knobs, tensors, widening, tile, name="tile")
    sums.product.clear()
    run_stages(p.depth // GROUP, knobs.stages, sums.loads, sums.multiply)
    sums.store()


@T.macro
def launch(p: Product, knobs: Knobs, tensors: Tensors, widening: Widening, pdl: bool) -> None:
    tiling = Tiling(p, knobs.block_m, knobs.block_n // p.parts, slab=STRIP)
    with T.Kernel(tiling.most_tiles(), threads=knobs.threads) as block:
        T.annotate_min_blocks_per_sm(knobs.resident)
        T.assume(p.rows <= MOST_ROWS)
        assume_aligned((tensors.a,), knobs.lanes)
        assume_aligned((tensors.b,), same_bytes(knobs.lanes, tensors.b))
        if pdl:
            T.pdl_sync()
            T.pdl_trigger()
        compute = functools.partial(_compute, p, knobs, tensors, widening)
        for_each_tile(tiling, tensors.ends, block, tiling.most_tiles(), compute)
