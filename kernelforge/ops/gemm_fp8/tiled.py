"""The plain kernel, for every GPU with FP8 and any alignment: a block for each tile, with cp.async and mma.sync."""

from typing import NamedTuple

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr, PrimFunc, assume_aligned
from kernelforge.ops.by_hand import MOST_ROWS, far
from kernelforge.ops.gemm_fp8.problem import Arguments, Problem
from kernelforge.ops.gemm_fp8.scales import factors
from kernelforge.ops.grouped_gemm.problem import Tile
from kernelforge.ops.grouped_gemm.stages import Stages, Window, rows_window, run_stages
from kernelforge.ops.grouped_gemm.tiled import PASS_CONFIGS
from kernelforge.ops.hardware import FP8, GROUP


class Knobs(NamedTuple):
    block_m: int
    #: A divisor of 128, so that a tile has one scale of b at each step.
    block_n: int
    stages: int
    threads: int
    resident: int
    #: The values that one load moves: a vector, or 1.
    lanes: int


@T.meta_class
class _Sums:
    def __init__(self, p: Problem, knobs: Knobs, t: Arguments, tile: Tile, name: str) -> None:
        self.p, self.t, self.tile = p, t, tile
        self.a = Stages(FP8, knobs.stages, knobs.threads, (knobs.block_m, GROUP), knobs.lanes, name="a")
        self.b = Stages(FP8, knobs.stages, knobs.threads, (knobs.block_n, GROUP), knobs.lanes, name="b")
        self.sums = T.alloc_fragment((knobs.block_m, knobs.block_n), "float32")
        self.step_sums = T.alloc_fragment((knobs.block_m, knobs.block_n), "float32")
        self.first, self.second = (T.alloc_fragment((knobs.block_m,), "float32") for _ in range(2))

    def loads(self, step: Expr) -> list[tuple[Stages, Buffer, Window]]:
        p, tile = self.p, self.tile
        return [
            (self.a, self.t.a, rows_window(tile.top, p.rows, step * GROUP, p.depth)),
            (self.b, self.t.b, rows_window(tile.left, p.width, step * GROUP, p.depth)),
        ]

    @T.inline
    def multiply(self, step: Expr, stage: Expr) -> None:
        t, tile = self.t, self.tile
        for row in T.Parallel(self.first.shape[0]):
            row_scale = t.a_scales[far((T.min(tile.top + row, self.p.rows - 1), step))]
            first, second = factors(row_scale, t.b_scales[far((tile.left // GROUP, step))])
            self.first[row], self.second[row] = first, second
        T.gemm(self.a.tiles[stage, :, :], self.b.tiles[stage, :, :], self.step_sums, transpose_B=True, clear_accum=True)
        for row, column in T.Parallel(*self.sums.shape):
            self.sums[row, column] += self.second[row] * (self.first[row] * self.step_sums[row, column])


def build(p: Problem, knobs: Knobs, pdl: bool) -> PrimFunc:
    block_m, block_n = knobs.block_m, knobs.block_n

    @T.macro
    def body(t: Arguments) -> None:
        with T.Kernel(p.tile_count(block_m, block_n), threads=knobs.threads) as block:
            T.annotate_min_blocks_per_sm(knobs.resident)
            T.assume(p.rows <= MOST_ROWS)
            assume_aligned((t.a, t.b), knobs.lanes)
            tile = p.tile(block, block_m, block_n)
            product = _Sums(p, knobs, t, tile, name="product")
            T.clear(product.sums)
            if pdl:
                T.pdl_sync()
                T.pdl_trigger()
            run_stages(p.step_count, knobs.stages, product.loads, product.multiply)
            for row, column in T.Parallel(block_m, block_n):
                if tile.top + row < p.rows and tile.left + column < p.width:
                    t.c[far((tile.top + row, tile.left + column))] = T.cast(product.sums[row, column], p.dtype)

    return p.function(body, PASS_CONFIGS)
