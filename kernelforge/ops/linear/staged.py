"""The Hopper kernel. One warp loads stages of x and of the weight by TMA, and a warpgroup multiplies them.

Every block reads all the rows of x over its share of k, so wide tiles save traffic. To have enough of them, the blocks
of a cluster split k, and then add up their sums through each other's shared memory.
"""

import math
from typing import NamedTuple

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr, PrimFunc, assume_aligned
from kernelforge.ops.by_hand import BY_HAND, MOST_ROWS, far, span
from kernelforge.ops.hardware import LINE, SLAB, WARP
from kernelforge.ops.linear.problem import Problem
from kernelforge.ops.vectors import as_vectors, vector_offset
from kernelforge.ops.wgmma import WARPGROUP, Operand, multiply_add

_THREADS = WARPGROUP + WARP
#: Between the rows of the sums, so that they start in different banks.
_PADDING = 8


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


@T.macro
def _store_row(rows: Buffer, row: Expr, sums: Buffer, half: Expr) -> None:
    """A thread holds pairs of sums in two rows."""
    for tile in T.unroll(sums.shape[0] // 4):
        for at in T.vectorized(2):
            rows[row, tile * 8 + T.get_thread_binding() % 4 * 2 + at] = sums[tile * 4 + half * 2 + at]


def build(p: Problem, knobs: Knobs) -> PrimFunc:
    block_m, block_n, block_k, stages, splits, resident, warm = knobs
    width = p.parts * block_n
    steps = -(-p.k // (splits * block_k))
    last_steps = -(-warm // block_k)
    lanes = math.gcd(p.n, 4)
    # The instruction reads 64 rows of x whatever block_m is. The others give sums that are never stored.
    spare_stages = -(-(SLAB - block_m) * LINE // (block_m * block_k))
    own_rows, across = block_m // splits, block_n // lanes

    @T.macro
    def body(x: Buffer, weight: Buffer, bias: Buffer | None, y: Buffer, processors: Expr) -> None:
        row_blocks = T.cast(T.ceildiv(p.rows, block_m), "int32")
        blocks = row_blocks * -(-p.n // block_n) * splits
        with T.Kernel(blocks, threads=_THREADS, cluster_dims=splits if splits > 1 else None) as block:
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
            weights = Operand(p.dtype, stages, width, block_k, True, name="weights")
            full, empty = T.alloc_barrier([1] * stages), T.alloc_barrier([WARPGROUP // WARP] * stages)
            sums = T.alloc_local((width // 2,), "float32")
            ours = T.alloc_shared((block_m, width + _PADDING), "float32")
            if splits > 1:
                received = T.alloc_shared((block_m, width + _PADDING), "float32")
                arrived = T.alloc_cluster_barrier([splits - 1])
            else:
                received = ours
            # Any sooner, what the next kernel prefetches would be pushed out of L2 again.
            if steps <= last_steps:
                T.pdl_trigger()
            if block < resident * processors:
                p.prefetch(weight, T.cast(left, "int64"), block_n, split * steps * block_k, warm, _THREADS)
            T.pdl_sync()
            p.prefetch_bias(bias, T.cast(left, "int64"), block_n)
            if warp == WARPGROUP // WARP:
                for step in T.serial(steps):
                    stage = step % stages
                    T.mbarrier_wait_parity(empty[stage], (step // stages + 1) % 2)
                    for panel in T.unroll(block_k // LINE):
                        along = span((split * steps + step) * block_k + panel * LINE, LINE)
                        for part in T.unroll(p.parts):
                            T.tma_copy(
                                weight[span(part * p.n + left, block_n), along],
                                weights.box(stage, part * block_n, panel * LINE, block_n * LINE),
                                barrier=full[stage],
                                leader_scope_threads=WARP,
                                eviction_policy="evict_first",
                            )
                        T.tma_copy(
                            x[0, span(top, block_m), along],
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
                rows.describe()
                weights.describe()
                for step in T.serial(steps):
                    T.mbarrier_wait_parity(full[step % stages], step // stages % 2)
                    multiply_add(rows, weights, step % stages, 0, sums, step > 0)
                    # Release the previous stage, not this one: its WGMMA is still in flight.
                    T.wait_wgmma(1)
                    if thread % WARP == 0 and step > 0:
                        T.mbarrier_arrive(empty[(step + stages - 1) % stages])
                T.wait_wgmma(0)
                T.warpgroup_fence_operand(sums)
            # The sums may take the memory of the stages.
            if splits > 1:
                T.cluster_sync()
            else:
                T.sync_threads()
            for half in T.unroll(2):
                row = warp * 16 + half * 8 + thread % WARP // 4
                # A copy within the cluster may not go to its own block.
                if splits > 1 and row // own_rows == split:
                    _store_row(received, row, sums, half)
                elif row < block_m:
                    _store_row(ours, row, sums, half)
            if splits > 1:
                T.fence_proxy_async()
            T.sync_threads()
            if splits > 1:
                for turn in T.unroll(splits - 1):
                    other = (split + 1 + turn) % splits
                    T.copy_cluster(
                        ours[span(other * own_rows, own_rows), :],
                        received[span(split * own_rows, own_rows), :],
                        dst_block=other,
                        remote_barrier=arrived[0],
                    )
                T.mbarrier_wait_parity(arrived[0], 0)
                T.cluster_arrive_relaxed()
            pieces, results = T.alloc_local((p.parts, splits, lanes), "float32"), T.alloc_local((lanes,), p.dtype)
            y_vectors = as_vectors(y, lanes)
            for turn in T.unroll(-(-own_rows * across // _THREADS)):
                row, column = (turn * _THREADS + thread) // across, (turn * _THREADS + thread) % across * lanes
                if row < own_rows and top + split * own_rows + row < p.rows and left + column < p.n:
                    for part in T.unroll(p.parts):
                        for other in T.unroll(splits):
                            for at in T.vectorized(lanes):
                                pieces[part, other, at] = received[other * own_rows + row, part * block_n + column + at]
                    for at in T.unroll(lanes):
                        totals = [sum(pieces[part, other, at] for other in range(splits)) for part in range(p.parts)]
                        results[at] = p.result(totals, bias, left + column + at)
                    place = vector_offset(y, far((0, top + split * own_rows + row, left + column)), lanes)
                    for at in T.vectorized(lanes):
                        y_vectors[place, at] = results[at]
            if splits > 1:
                # A block must outlast the copies from its memory.
                T.cluster_wait()

    return p.function(body, {**BY_HAND, "tl.disable_shared_memory_reuse": False, "tl.disable_loop_unswitching": True})
