"""The Hopper kernel. One warp loads stages of x and of the weight by TMA, and the others multiply them.

Every block reads all the rows of x over its share of k, so wide tiles save traffic. To have enough of them, the blocks
of a cluster split k, and then add up their sums through each other's shared memory.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr, PrimFunc, assume_aligned
from kernelforge.ops.by_hand import BY_HAND, MOST_ROWS, far, span
from kernelforge.ops.hardware import GROUP, LINE, SLAB, WARP
from kernelforge.ops.linear.problem import Arguments, Problem
from kernelforge.ops.linear.workers import Ring, Share, Warpgroup, WideningWarpgroups, WideningWarps, Workers
from kernelforge.ops.vectors import as_vectors, vector_offset
from kernelforge.ops.wgmma import WARPGROUP, Operand
from kernelforge.ops.widened_sums import STRIP


class Knobs(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    stages: int
    #: The blocks of a cluster.
    splits: int
    #: Blocks on each multiprocessor.
    resident: int
    #: How much of each row of the weight the first blocks prefetch, in elements.
    warm: int
    #: For a weight in FP8: as in WideningWarps, and whether those are WideningWarpgroups.
    ways: int = 1
    wgmma: int = 0


@T.macro
def _store_row(
    knobs: Knobs, ours: Buffer, received: Buffer, row: Expr, way: Expr, write: Callable[[Buffer, Expr], None]
) -> None:
    """Sums lie in the order of the block that adds them up, then of their way, then of their row."""
    own_rows = knobs.block_m // knobs.splits
    place = row if knobs.ways == 1 else (row // own_rows * knobs.ways + way) * own_rows + row % own_rows
    # A copy within the cluster may not go to its own block.
    if knobs.splits > 1 and row // own_rows == T.get_block_binding() % knobs.splits:
        write(received, place)
    elif row < knobs.block_m:
        write(ours, place)


def build(p: Problem, knobs: Knobs) -> PrimFunc:
    block_m, block_n, block_k, stages, splits, resident, warm, ways, wgmma = knobs
    width = p.parts * block_n
    steps = -(-p.k // (splits * block_k))
    last_steps = -(-warm // block_k)
    lanes = math.gcd(p.n, 4)
    own_rows, across = block_m // splits, block_n // lanes
    # The padding is between the rows of the sums, so that a warp's stores fall in different banks.
    if p.is_fp8:
        side_by_side = width // STRIP
        warps, readers, spare_stages, padding = side_by_side * ways, side_by_side * block_k // GROUP, 0, 4
    else:
        warps, readers, padding = WARPGROUP // WARP, WARPGROUP // WARP, 8
        # WGMMA reads 64 rows of x whatever block_m is. The others give sums that are never stored.
        spare_stages = -(-(SLAB - block_m) * LINE // (block_m * block_k))
    threads, sent_rows, shares = (warps + 1) * WARP, own_rows * ways, splits * ways

    @T.macro
    def body(a: Arguments) -> None:
        x, weight, bias, y = a.x, a.weight, a.bias, a.y
        row_blocks = T.cast(T.ceildiv(p.rows, block_m), "int32")
        blocks = row_blocks * -(-p.n // block_n) * splits
        with T.Kernel(blocks, threads=threads, cluster_dims=splits if splits > 1 else None) as block:
            if bias is not None:
                T.annotate_restrict_buffers(bias)
            assume_aligned((y,), lanes)
            T.assume(p.rows <= MOST_ROWS)
            thread = T.get_thread_binding()
            warp = T.shfl_sync(thread // WARP, 0)
            split = block % splits
            column_block = T.alloc_var("int32", T.truncdiv(block // splits, row_blocks))
            top = T.alloc_var("int32", (block // splits - column_block * row_blocks) * block_m)
            left = column_block * block_n
            rows = Operand(p.dtype, stages + spare_stages, block_m, block_k, True, name="rows")
            weights = Operand(p.weight_dtype, stages, width, block_k, True, name="weights")
            full, empty = T.alloc_barrier([1] * stages), T.alloc_barrier([readers] * stages)
            ring = Ring(rows, weights, full, empty, stages, steps)
            if p.is_fp8:
                T.annotate_min_blocks_per_sm(resident)
                share = Share(a.scales, T.cast(left, "int64"), block_n, split * steps * block_k)
                widening = WideningWarpgroups if wgmma else WideningWarps
                workers: Workers = widening(p, ring, share, warp, ways, name="workers")
            else:
                workers = Warpgroup(ring, warp, name="workers")
            ours = T.alloc_shared((block_m * ways, width + padding), "float32")
            if splits > 1:
                received = T.alloc_shared((block_m * ways, width + padding), "float32")
                arrived = T.alloc_cluster_barrier([splits - 1])
            else:
                received = ours
            # Any sooner, what the next kernel prefetches would be pushed out of L2 again.
            if steps <= last_steps:
                T.pdl_trigger()
            if block < resident * a.processors:
                p.prefetch(a, T.cast(left, "int64"), block_n, split * steps * block_k, warm, threads)
            T.pdl_sync()
            p.prefetch_bias(bias, T.cast(left, "int64"), block_n)
            if warp == warps:
                for step in T.serial(steps):
                    stage = step % stages
                    T.mbarrier_wait_parity(empty[stage], (step // stages + 1) % 2)
                    for panel in T.unroll(block_k // LINE):
                        depth = (split * steps + step) * block_k + panel * LINE
                        if panel * LINE % p.line == 0:
                            for part in T.unroll(p.parts):
                                T.tma_copy(
                                    weight[span(part * p.n + left, block_n), span(depth, p.line)],
                                    weights.box(stage, part * block_n, panel * LINE, block_n * p.line),
                                    barrier=full[stage],
                                    leader_scope_threads=WARP,
                                    eviction_policy="evict_first",
                                )
                        T.tma_copy(
                            x[0, span(top, block_m), span(depth, LINE)],
                            rows.box(stage, 0, panel * LINE, block_m * LINE),
                            barrier=full[stage],
                            leader_scope_threads=WARP,
                        )
                    T.sync_warp()
                    if thread % WARP == 0:
                        T.mbarrier_arrive(full[stage])
                    if steps > last_steps:
                        if step == steps - last_steps:
                            T.pdl_trigger()
            else:
                workers.multiply()
            # The sums may take the memory of the stages.
            if splits > 1:
                T.cluster_sync()
            else:
                T.sync_threads()
            workers.store(functools.partial(_store_row, knobs, ours, received))
            if splits > 1:
                T.fence_proxy_async()
            T.sync_threads()
            if splits > 1:
                for turn in T.unroll(splits - 1):
                    other = (split + 1 + turn) % splits
                    T.copy_cluster(
                        ours[span(other * sent_rows, sent_rows), :],
                        received[span(split * sent_rows, sent_rows), :],
                        dst_block=other,
                        remote_barrier=arrived[0],
                    )
                T.mbarrier_wait_parity(arrived[0], 0)
                T.cluster_arrive_relaxed()
            pieces, results = T.alloc_local((p.parts, shares, lanes), "float32"), T.alloc_local((lanes,), p.dtype)
            y_vectors = as_vectors(y, lanes)
            for turn in T.unroll(-(-own_rows * across // threads)):
                row, column = (turn * threads + thread) // across, (turn * threads + thread) % across * lanes
                if row < own_rows and top + split * own_rows + row < p.rows and left + column < p.n:
                    for part in T.unroll(p.parts):
                        for other in T.unroll(shares):
                            for at in T.vectorized(lanes):
                                pieces[part, other, at] = received[other * own_rows + row, part * block_n + column + at]
                    for at in T.unroll(lanes):
                        totals = [sum(pieces[part, other, at] for other in range(shares)) for part in range(p.parts)]
                        results[at] = p.result(totals, bias, left + column + at)
                    place = vector_offset(y, far((0, top + split * own_rows + row, left + column)), lanes)
                    for at in T.vectorized(lanes):
                        y_vectors[place, at] = results[at]
            if splits > 1:
                # A block must outlast the copies from its memory.
                T.cluster_wait()

    return p.function(body, {**BY_HAND, "tl.disable_shared_memory_reuse": False, "tl.disable_loop_unswitching": True})
