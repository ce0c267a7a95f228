"""The Hopper kernel. Its blocks stay resident: two warps load, and a warpgroup multiplies each 64 rows.

FP8 tensor cores keep about 14 bits of a sum. So they add up only the 128 terms that share a scale, and the threads
scale those sums and add them in float32. Meanwhile the other warpgroup has the tensor cores.

A block whose survey finds extreme scales works out its tiles `again`, and then applies two scales one after the other
where it must. Its partner in a cluster may have finished, so it does that alone.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr, PrimFunc, assume_aligned
from kernelforge.ops.by_hand import BY_HAND, MOST_ROWS, far, span
from kernelforge.ops.gemm_fp8.problem import Arguments, Problem
from kernelforge.ops.gemm_fp8.scales import factors
from kernelforge.ops.gemm_fp8.survey import Survey
from kernelforge.ops.grouped_gemm.epilogue import STRIP, Epilogue
from kernelforge.ops.grouped_gemm.problem import Tile
from kernelforge.ops.hardware import FP8, GROUP, LINE, SLAB, VECTOR, WARP
from kernelforge.ops.wgmma import WARPGROUP, Operand, Place, multiply_part

# Two multiplying warpgroups need more than an even share of the registers, and take it from the loaders'.
_LOADER_REGISTERS, _WORKER_REGISTERS = 40, 232
#: A loop's head holds up the tensor cores. Unrolled further, the widest tile's steps may not fit the registers.
_UNROLLED_STEPS = 4


class Knobs(NamedTuple):
    block_m: int
    block_n: int
    stages: int
    #: Blocks that take tiles one below the other, and load their common rows of b once.
    cluster: int
    #: The pieces of a tile's result, of 64 columns each, that can be on their way out at once.
    buffers: int

    @property
    def workers(self) -> int:
        return self.block_m // SLAB * WARPGROUP


def _has_aligned_pairs(scales: Buffer) -> Expr:
    starts_on_pair = T.reinterpret(T.address_of(scales[0, 0]), "uint64") & 7 == 0
    return T.And(T.And(scales.strides[1] == 1, scales.strides[0] % 2 == 0), starts_on_pair)


@T.meta_class
class _Ring:
    """The stages of shared memory between the loading warps and the multiplying ones, and a thread's place in them."""

    def __init__(self, p: Problem, knobs: Knobs, t: Arguments, name: str = "ring") -> None:
        self.p, self.knobs, self.t = p, knobs, t
        #: The columns that are multiplied at once, and those that are sure to lie within one block of b.
        self.part, self.run = (knobs.block_n, LINE) if knobs.block_n % GROUP else (GROUP, GROUP)
        self.a = Operand(FP8, knobs.stages, knobs.block_m, GROUP, True, name="a")
        self.b = Operand(FP8, knobs.stages, knobs.block_n, GROUP, True, name="b")
        #: The steps whose scales are loaded at once. Where a's lie by rows, two cost no more than one.
        self.together = math.gcd(2, knobs.stages, p.step_count)
        self.a_scales = T.alloc_shared((knobs.stages // self.together, knobs.block_m, self.together), "float32")
        # Static shared memory has room beside the barriers, where the rest may have none.
        self.b_scales = T.alloc_shared((knobs.stages, knobs.block_n // self.run), "float32", scope="shared")
        self.full = T.alloc_barrier([1 + WARP] * knobs.stages)
        # The workers' warps and the survey's read each stage. See `_release`.
        arrivals = (knobs.workers // WARP + 1) * (WARP + knobs.cluster - 1)
        self.empty = (T.alloc_cluster_barrier if knobs.cluster > 1 else T.alloc_barrier)([arrivals] * knobs.stages)
        self.place = Place(knobs.stages, name="place")

    @T.inline
    def for_each_tile(self, body: Callable[[Tile], None]) -> None:
        """A tile may lie wholly below the last row, where its block's partner has one that does not."""
        knobs, block = self.knobs, T.get_block_binding()
        height = knobs.block_m * knobs.cluster
        number = T.alloc_var("int32", block // knobs.cluster)
        while number < self.p.tile_count(height, knobs.block_n):
            shared = self.p.tile(number, height, knobs.block_n)
            body(shared._replace(top=shared.top + block % knobs.cluster * knobs.block_m))
            number += self.t.processors // knobs.cluster

    @T.inline
    def load(self, tile: Tile, again: bool = False) -> None:
        knobs = self.knobs
        for step in T.serial(self.p.step_count):
            stage, along = self.place.stage[0], span(step * GROUP, GROUP)
            T.mbarrier_wait_parity(self.empty[stage], self.place.phase[0] ^ 1)
            T.tma_copy(
                self.t.b[span(tile.left, knobs.block_n), along],
                self.b.box(stage, 0, 0, knobs.block_n * GROUP),
                barrier=self.full[stage],
                leader_scope_threads=WARP,
                cluster_mask=(1 << knobs.cluster) - 1 if knobs.cluster > 1 and not again else None,
            )
            T.tma_copy(
                self.t.a[span(tile.top, knobs.block_m), along],
                self.a.box(stage, 0, 0, knobs.block_m * GROUP),
                barrier=self.full[stage],
                leader_scope_threads=WARP,
            )
            T.sync_warp()
            if T.get_thread_binding() % WARP == 0:
                T.mbarrier_arrive(self.full[stage])
            self.place.advance()

    def _a_scale(self, stage: Expr, row: Expr) -> Expr:
        return self.a_scales[stage // self.together, row, stage % self.together]

    @T.inline
    def _load_scales_by(self, tile: Tile, width: int) -> None:
        """One copy takes `width` of a's scales. Stages are released in order, so it waits only for the last."""
        lane, together, place = T.get_thread_binding() % WARP, self.together, self.place
        # Unrolled, its addresses would not fit a loader's registers.
        for group in T.unroll(self.p.step_count // together, unroll_factor=1):
            stage, step = place.stage[0], group * together
            T.mbarrier_wait_parity(self.empty[stage + together - 1], place.phase[0] ^ 1)
            for turn in T.unroll(self.knobs.block_m // WARP):
                row = T.min(tile.top + turn * WARP + lane, self.p.rows - 1)
                for at in T.unroll(together // width):
                    T.ptx_cp_async(
                        T.access_ptr(self.a_scales[stage // together, turn * WARP + lane, at], "w", width),
                        T.access_ptr(self.t.a_scales[far((row, step + at))], "r", width),
                        width,
                    )
            if lane < self.b_scales.shape[1] * together:
                block = T.min(tile.left + lane // together * self.run, self.p.width - 1) // GROUP
                T.ptx_cp_async(
                    T.access_ptr(self.b_scales[stage + lane % together, lane // together], "w", 1),
                    T.access_ptr(self.t.b_scales[far((block, step + lane % together))], "r", 1),
                    1,
                )
            for _ in T.unroll(together):
                T.cp_async_barrier_noinc(self.full[place.stage[0]])
                place.advance()

    @T.inline
    def load_scales(self, tile: Tile) -> None:
        """Those of a and of b, by plain copies, since TMA could not take them in any strides."""
        if self.together > 1 and _has_aligned_pairs(self.t.a_scales):
            self._load_scales_by(tile, 2)
        else:
            self._load_scales_by(tile, 1)

    @T.inline
    def _release(self, stage: Expr, again: bool) -> None:
        """Say that this warp has read a stage: each lane to its own block, and one lane to each other of the cluster.

        One lane could speak for all here too, but compute-sanitizer would report a race. A block that is alone takes
        the other arrivals itself, in place of those that its partners would send.
        """
        lane, cluster = T.get_thread_binding() % WARP, self.knobs.cluster
        T.mbarrier_arrive(self.empty[stage])
        if cluster > 1:
            T.sync_warp()
            if lane < cluster - 1:
                T.mbarrier_arrive(self.empty[stage], None if again else (T.get_block_binding() + 1 + lane) % cluster)

    @T.inline
    def show_scales(self, survey: Survey, _tile: Tile, again: bool = False) -> None:
        lane, place = T.get_thread_binding() % WARP, self.place
        for _step in T.unroll(self.p.step_count, unroll_factor=1):
            T.mbarrier_wait_parity(self.full[place.stage[0]], place.phase[0])
            for turn in T.unroll(self.knobs.block_m // WARP):
                survey.note(self._a_scale(place.stage[0], turn * WARP + lane))
            survey.note(self.b_scales[place.stage[0], lane % self.b_scales.shape[1]])
            self._release(place.stage[0], again)
            place.advance()

    @T.inline
    def multiply(self, warp: Expr, out: Epilogue, tile: Tile, again: bool = False) -> None:
        """Between two products, the tensor cores wait for this warp. So all else that can be is done during one."""
        knobs, place, lane = self.knobs, self.place, T.get_thread_binding() % WARP
        parts, runs = knobs.block_n // self.part, self.part // self.run
        sums, part_sums = T.alloc_local((knobs.block_n // 2,), "float32"), T.alloc_local((self.part // 2,), "float32")
        row_scales = T.alloc_local((2,), "float32")
        first_scales, scales = T.alloc_local((runs, 2), "float32"), T.alloc_local((runs, 2), "float32")
        for at in T.unroll(sums.shape[0]):
            sums[at] = 0
        for _step in T.unroll(self.p.step_count, unroll_factor=1 if again else _UNROLLED_STEPS):
            T.mbarrier_wait_parity(self.full[place.stage[0]], place.phase[0])
            for part in T.unroll(parts):
                multiply_part(self.a, self.b, place.stage[0], warp // 4, part * self.part, part_sums)
                for half in T.unroll(2):
                    if part == 0:
                        row_scales[half] = self._a_scale(place.stage[0], warp * STRIP + half * 8 + lane // 4)
                    for run in T.unroll(runs):
                        block_scale = self.b_scales[place.stage[0], part * runs + run]
                        if again:
                            first, second = factors(row_scales[half], block_scale)
                            first_scales[run, half], scales[run, half] = first, second
                        else:
                            scales[run, half] = row_scales[half] * block_scale
                if part == parts - 1:
                    self.place.advance()
                T.wait_wgmma(0)
                T.warpgroup_fence_operand(part_sums)
                if part == parts - 1:
                    self._release(place.previous[0], again)
                for at in T.unroll(self.part // 2):
                    if again:
                        part_sums[at] *= first_scales[2 * at // self.run, at // 2 % 2]
                    sums[part * self.part // 2 + at] += scales[2 * at // self.run, at // 2 % 2] * part_sums[at]
        # There are no registers to hold this tile beside the next one's sums.
        out.take(sums, tile)
        out.store_rest(self.t.c)


def build(p: Problem, knobs: Knobs) -> PrimFunc:
    cluster, workers = knobs.cluster, knobs.workers
    moves_registers = workers > WARPGROUP
    threads = workers + (WARPGROUP if moves_registers else 3 * WARP)

    @T.macro
    def body(t: Arguments) -> None:
        with T.Kernel(
            t.processors // cluster * cluster, threads=threads, cluster_dims=cluster if cluster > 1 else None
        ):
            T.assume(p.rows <= MOST_ROWS)
            assume_aligned((t.c,), VECTOR)
            T.annotate_min_blocks_per_sm(1)
            # The shuffle shows the compiler that warps branch as one, so it keeps their state in uniform registers.
            warp = T.shfl_sync(T.get_thread_binding() // WARP, 0)
            ring = _Ring(p, knobs, t)
            out = Epilogue(p, warp, knobs.block_m, knobs.block_n, knobs.buffers)
            survey = Survey()
            if cluster > 1:
                T.cluster_sync()
            T.pdl_sync()
            T.pdl_trigger()
            if warp >= workers // WARP:
                if moves_registers:
                    T.dec_max_nreg(_LOADER_REGISTERS)
                if warp == workers // WARP:
                    ring.for_each_tile(ring.load)
                    if survey.finds_extremes():
                        ring.for_each_tile(functools.partial(ring.load, again=True))
                elif warp == workers // WARP + 1:
                    ring.for_each_tile(ring.load_scales)
                    if survey.finds_extremes():
                        ring.for_each_tile(ring.load_scales)
                    # A thread must outlast its copies.
                    T.ptx_commit_group()
                    T.ptx_wait_group(0)
                elif warp == workers // WARP + 2:
                    ring.for_each_tile(functools.partial(ring.show_scales, survey))
                    survey.report()
                    # The loaders count on every reader, so this warp goes round again too.
                    if survey.finds_extremes():
                        ring.for_each_tile(functools.partial(ring.show_scales, survey, again=True))
            else:
                if moves_registers:
                    T.inc_max_nreg(_WORKER_REGISTERS)
                ring.a.describe()
                ring.b.describe()
                ring.for_each_tile(functools.partial(ring.multiply, warp, out))
                if survey.finds_extremes():
                    # The first results must have landed before the second set out.
                    T.tma_store_wait(0, read=False)
                    ring.for_each_tile(functools.partial(ring.multiply, warp, out, again=True))
                T.tma_store_wait(0)
            # A block must outlast its partner's arrivals on its barriers.
            if cluster > 1:
                T.cluster_sync()

    return p.function(body, {**BY_HAND, "tl.disable_loop_unswitching": True})
