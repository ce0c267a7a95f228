"""The fitted kernel for FP8 weights, in nt. It loads and stores as for 16-bit ones, but each warp multiplies alone."""

import functools

import tilelang.language as T

from kernelforge.frontend.dsl import Expr
from kernelforge.ops.e4m3 import HeldScales, Widening
from kernelforge.ops.grouped_gemm.fitted import Knobs, OverTiles, Pipeline
from kernelforge.ops.grouped_gemm.problem import Product, Tensors, Tile
from kernelforge.ops.grouped_gemm.transposed import TransposedEpilogue
from kernelforge.ops.hardware import GROUP, WARP
from kernelforge.ops.widened_sums import STRIP, Elements, Group, WarpSums


@T.meta_class
class WideningPipeline(Pipeline):
    def __init__(self, widening: Widening, p: Product, knobs: Knobs, tensors: Tensors) -> None:
        super().__init__(p, knobs, tensors)
        self.widening = widening

    def _operands(self, warp: Expr, first: Expr, scales: HeldScales, number: Expr) -> tuple[Group, Elements]:
        stage, first_row = self.place.stage[0] % self.knobs.stages, warp % (self.knobs.block_n // STRIP) * STRIP
        group = Group(
            lambda row, depth: self.weights.vector_at(stage, first_row + row, depth, first),
            lambda eight: scales.at(number, eight % self.p.parts),
        )
        return group, functools.partial(self.rows.vector_at, stage, first=first)

    @T.inline
    def work(self, warp: Expr, out: TransposedEpilogue, over_tiles: OverTiles) -> None:
        over_tiles(functools.partial(self._multiply, warp, out))

    @T.inline
    def _multiply(self, warp: Expr, out: TransposedEpilogue, tile: Tile) -> None:
        p, place, per_stage = self.p, self.place, self.knobs.block_k // GROUP
        product = WarpSums(self.widening, self.knobs.block_m, name="product")
        scales = HeldScales(p.parts, name="scales")
        height = T.alloc_var("int32", tile.bottom - tile.top)
        product.clear()
        for step in T.serial(p.steps(tile, self.knobs.block_k)):
            scales.fetch(step * per_stage, p.scale_reader(self.tensors.b_scales, tile))
            T.mbarrier_wait_parity(self.full[place.stage[0]], place.phase[0])
            for each in T.unroll(per_stage):
                if p.depth % self.knobs.block_k == 0 or (step * per_stage + each) * GROUP < p.depth:
                    product.add(*self._operands(warp, each * GROUP, scales, step * per_stage + each), height)
            T.sync_warp()
            if T.get_thread_binding() % WARP == 0:
                T.mbarrier_arrive(self.empty[place.stage[0]])
            self.place.advance()
        out.take(product.sums, tile)
        out.store_rest()
