"""The Hopper kernel. Its blocks stay resident: one warp loads tiles by TMA, and a warpgroup multiplies each 64 rows."""

import functools
from typing import NamedTuple

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr, PrimFunc, assume_aligned
from kernelforge.ops.by_hand import BY_HAND, MOST_ROWS, span
from kernelforge.ops.grouped_gemm.epilogue import Epilogue
from kernelforge.ops.grouped_gemm.problem import Problem, Tile
from kernelforge.ops.grouped_gemm.schedule import Tiling, for_each_tile
from kernelforge.ops.hardware import SLAB, VECTOR, WARP
from kernelforge.ops.wgmma import WARPGROUP, Operand, Place, multiply_add

# Two multiplying warpgroups need more than an even share of the registers, and take it from the loader's.
_LOADER_REGISTERS, _WORKER_REGISTERS = 24, 240


class Knobs(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    stages: int
    #: The pieces of output that can be on their way out at once.
    buffers: int
    #: Blocks that take tiles side by side, and load their common rows of a once.
    cluster: int = 1
    #: Blocks on each multiprocessor.
    resident: int = 1
    #: The rows of a in one copy. A short tile takes fewer copies.
    box_m: int = SLAB
    #: Whether b leaves L2 first, which suits weights that only one tile reads.
    evict_b: int = 0

    @property
    def workers(self) -> int:
        return self.block_m // SLAB * WARPGROUP


@T.meta_class
class _Ring:
    """The stages of shared memory between the loading warp and the multiplying ones, and a thread's place in them."""

    def __init__(self, p: Problem, knobs: Knobs, name: str = "ring") -> None:
        self.p, self.knobs = p, knobs
        self.a = Operand(p.dtype, knobs.stages, knobs.block_m, knobs.block_k, not p.sums_rows, name="a")
        self.b = Operand(p.dtype, knobs.stages, knobs.block_n, knobs.block_k, p.transpose_b, name="b")
        self.full = T.alloc_barrier([1] * knobs.stages)
        readers = knobs.workers // WARP * knobs.cluster
        self.empty = (T.alloc_cluster_barrier if knobs.cluster > 1 else T.alloc_barrier)([readers] * knobs.stages)
        self.place = Place(knobs.stages, name="place")

    def _own(self, tile: Tile) -> Tile:
        """This block's part of its cluster's tile."""
        return tile._replace(left=tile.left + T.get_block_binding() % self.knobs.cluster * self.knobs.block_n)

    @T.inline
    def _release_previous(self) -> None:
        lane = T.get_thread_binding() % WARP
        if lane < self.knobs.cluster:
            T.mbarrier_arrive(self.empty[self.place.previous[0]], lane if self.knobs.cluster > 1 else None)

    @T.inline
    def load(self, a: Buffer, b: Buffer, shared_tile: Tile) -> None:
        p, knobs, tile = self.p, self.knobs, self._own(shared_tile)
        a_high, a_deep = self.a.box_shape(knobs.box_m)
        b_wide, b_deep = self.b.box_shape(knobs.block_n)
        for step in T.serial(p.steps(tile, knobs.block_k)):
            stage = self.place.stage[0]
            depth = p.first_depth(tile) + step * knobs.block_k
            T.mbarrier_wait_parity(self.empty[stage], self.place.phase[0] ^ 1)
            for j, k in T.grid(knobs.block_n // b_wide, knobs.block_k // b_deep):
                T.tma_copy(
                    b[p.in_b(tile.group, span(depth + k * b_deep, b_deep), span(tile.left + j * b_wide, b_wide))],
                    self.b.box(stage, j * b_wide, k * b_deep, b_wide * b_deep),
                    barrier=self.full[stage],
                    leader_scope_threads=WARP,
                    eviction_policy="evict_first" if knobs.evict_b else None,
                )
            for i, k in T.grid(knobs.block_m // a_high, knobs.block_k // a_deep):
                # Rows that are not loaded keep stale values, which reach only rows of the result that are not stored.
                if p.sums_rows or tile.top + i * a_high < tile.bottom:
                    T.tma_copy(
                        a[p.in_a(span(tile.top + i * a_high, a_high), span(depth + k * a_deep, a_deep))],
                        self.a.box(stage, i * a_high, k * a_deep, a_high * a_deep),
                        barrier=self.full[stage],
                        leader_scope_threads=WARP,
                        cluster_mask=(1 << knobs.cluster) - 1 if knobs.cluster > 1 else None,
                    )
            T.sync_warp()
            if T.get_thread_binding() % WARP == 0:
                T.mbarrier_arrive(self.full[stage])
            self.place.advance()

    @T.inline
    def _drop_neighbours(self, tile: Tile, step: Expr) -> None:
        """Zero other groups' rows in both operands: a NaN times zero would still be NaN."""
        depth = self.p.first_depth(tile) + step * self.knobs.block_k
        begin = tile.begin - depth
        end = tile.end - depth
        if begin > 0 or end < self.knobs.block_k:
            self.a.zero_outside(self.place.stage[0], begin, end, self.knobs.workers)
            self.b.zero_outside(self.place.stage[0], begin, end, self.knobs.workers)
            T.fence_proxy_async()
            T.sync_threads(1, self.knobs.workers)

    @T.inline
    def multiply(self, warp: Expr, sums: Buffer, out: Epilogue, c: Buffer, tile: Tile) -> None:
        p, knobs = self.p, self.knobs
        steps = p.steps(tile, knobs.block_k)
        slab = warp // (WARPGROUP // WARP)
        if p.sums_rows or tile.top + slab * SLAB < tile.bottom:
            if steps == 0:
                for at in T.unroll(sums.shape[0]):
                    sums[at] = 0
            for step in T.serial(steps):
                T.mbarrier_wait_parity(self.full[self.place.stage[0]], self.place.phase[0])
                if p.sums_rows:
                    self._drop_neighbours(tile, step)
                multiply_add(self.a, self.b, self.place.stage[0], slab, sums, step > 0)
                # Release the previous stage, not this one: its WGMMA is still in flight.
                T.wait_wgmma(1)
                if step > 0:
                    self._release_previous()
                self.place.advance()
                # The previous tile goes out while the tensor cores work on this one.
                out.store_some(c)
            T.wait_wgmma(0)
            T.warpgroup_fence_operand(sums)
            if steps > 0:
                self._release_previous()
            out.store_rest(c)
            out.take(sums, self._own(tile))
        else:
            # The tile is too short to reach this warpgroup, which only passes the stages on.
            for _ in T.serial(steps):
                T.mbarrier_wait_parity(self.full[self.place.stage[0]], self.place.phase[0])
                T.sync_warp()
                self.place.advance()
                self._release_previous()


def build(p: Problem, knobs: Knobs) -> PrimFunc:
    cluster, workers = knobs.cluster, knobs.workers
    tiling = Tiling(p, knobs.block_m, knobs.block_n * cluster)
    moves_registers = workers > WARPGROUP
    threads = workers + (WARPGROUP if moves_registers else WARP)

    @T.prim_func
    def grouped_gemm(a: p.a, b: p.b, ends: p.ends, c: p.c, processors: T.int32) -> None:
        T.annotate_pass_configs({**BY_HAND, "tl.disable_loop_unswitching": True})
        clusters = processors * knobs.resident // cluster
        with T.Kernel(clusters * cluster, threads=threads, cluster_dims=cluster if cluster > 1 else None) as block:
            T.assume(p.rows <= MOST_ROWS)
            assume_aligned((c,), VECTOR)
            T.annotate_min_blocks_per_sm(knobs.resident)
            thread = T.get_thread_binding()
            # The shuffle shows the compiler that warps branch as one, so it keeps their state in uniform registers.
            warp = T.shfl_sync(thread // WARP, 0)
            ring = _Ring(p, knobs)
            out = Epilogue(p, warp, knobs.block_m, knobs.block_n, knobs.buffers)
            sums = T.alloc_local((knobs.block_n // 2,), "float32")
            if cluster > 1:
                T.cluster_sync()
            if thread * WARP < p.groups:
                T.prefetch_l2(ends[thread * WARP])
            T.pdl_sync()
            T.pdl_trigger()
            if warp >= workers // WARP:
                if moves_registers:
                    T.dec_max_nreg(_LOADER_REGISTERS)
                if warp == workers // WARP:
                    for_each_tile(tiling, ends, block // cluster, clusters, functools.partial(ring.load, a, b))
            else:
                if moves_registers:
                    T.inc_max_nreg(_WORKER_REGISTERS)
                ring.a.describe()
                ring.b.describe()
                multiply = functools.partial(ring.multiply, warp, sums, out, c)
                for_each_tile(tiling, ends, block // cluster, clusters, multiply)
                out.store_rest(c)
                T.tma_store_wait(0)
            # A block must outlast its partner's arrivals on its barriers.
            if cluster > 1:
                T.cluster_sync()

    return grouped_gemm
