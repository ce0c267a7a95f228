"""The launches around the grouped products: sorting the pairs by expert, and adding up each token's."""

import functools
from collections.abc import Callable

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr, assume_aligned, wide
from kernelforge.ops.by_hand import MOST_ROWS, far
from kernelforge.ops.grouped_gemm.schedule import add_lower_lanes
from kernelforge.ops.hardware import WARP
from kernelforge.ops.moe.problem import Arguments, Problem
from kernelforge.ops.stores import store_vector

_SORTERS = 1024  # threads
#: The loads that a thread has in flight.
_AT_ONCE = 4
#: Each block of the sort reads the counts of all the others.
_MOST_SORTING_BLOCKS = 64
_ADDERS = 128  # threads
_ADDED_AT_ONCE = 16


def _blocks(p: Problem) -> Expr:
    return T.min(T.ceildiv(p.pairs, _AT_ONCE * _SORTERS), _MOST_SORTING_BLOCKS)


@T.macro
def _for_each_pair(p: Problem, ids: Buffer, body: Callable[[Expr, Expr], None]) -> None:
    """Run `body` on each of a block's pairs and its expert."""
    given = T.alloc_local((_AT_ONCE,), p.id_dtype)
    pairs = T.alloc_var("int32", T.cast(p.pairs, "int32"))
    first = T.alloc_var("int32", T.cast(T.get_block_binding(), "int32") * _AT_ONCE * _SORTERS + T.get_thread_binding())
    expert = T.alloc_var("int32")
    while first < pairs:
        for at in T.unroll(_AT_ONCE):
            given[at] = p.of_pair(ids, T.min(first + at * _SORTERS, pairs - 1))
        for at in T.unroll(_AT_ONCE):
            expert = p.expert(given[at])
            if first + at * _SORTERS < pairs:
                body(first + at * _SORTERS, expert)
        first += T.cast(_blocks(p), "int32") * _AT_ONCE * _SORTERS


@T.macro
def _tally(counts: Buffer, pair: Expr, expert: Expr) -> None:
    if expert >= 0:
        T.atomic_add(counts[expert], 1)


@T.macro
def _place(p: Problem, next_rows: Buffer, sources: Buffer, places: Buffer, pair: Expr, expert: Expr) -> None:
    row = T.alloc_var("int32", -1)
    if expert >= 0:
        row = T.atomic_add(next_rows[expert], 1, return_prev=True)
        sources[row] = T.truncdiv(pair, p.top_k)
    places[pair] = row


@T.macro
def _count(p: Problem, ids: Buffer, counts: Buffer) -> None:
    """How many of a block's pairs each expert has. `counts` is in shared memory, in whole turns of the threads."""
    for turn in T.serial(counts.shape[0] // _SORTERS):
        counts[turn * _SORTERS + T.get_thread_binding()] = 0
    T.sync_threads()
    _for_each_pair(p, ids, functools.partial(_tally, counts))
    T.sync_threads()


@T.macro
def _find_rows(p: Problem, all_counts: Buffer, counts: Buffer, ends: Buffer) -> None:
    """Turn `counts` into the row of this block's first pair of each expert."""
    thread, block = T.get_thread_binding(), T.get_block_binding()
    warp_sums = T.alloc_shared((WARP,), "int32")
    reached = T.alloc_var("int32", 0)
    total = T.alloc_var("int32")
    earlier = T.alloc_var("int32")
    end = T.alloc_var("int32")
    up_to_warp = T.alloc_var("int32")
    for turn in T.serial(counts.shape[0] // _SORTERS):
        expert = turn * _SORTERS + thread
        total = T.if_then_else(_blocks(p) == 1, counts[expert], 0)
        earlier = 0
        if _blocks(p) > 1 and expert < p.experts:
            for other in T.unroll(T.cast(_blocks(p), "int32"), unroll_factor=8):
                its = all_counts[other, expert]
                total += its
                earlier += T.Select(other < block, its, 0)
        end = total
        add_lower_lanes(end)
        if thread % WARP == WARP - 1:
            warp_sums[thread // WARP] = end
        T.sync_threads()
        of_warp = warp_sums[thread % WARP]
        up_to_warp = of_warp
        add_lower_lanes(up_to_warp)
        end += reached + T.shfl_sync(up_to_warp - of_warp, thread // WARP)
        reached += T.shfl_sync(up_to_warp, WARP - 1)
        counts[expert] = end - total + earlier
        if block == 0 and expert < p.experts:
            ends[expert] = end
        T.sync_threads()


@T.macro
def sort(p: Problem, ids: Buffer, ends: Buffer, sources: Buffer, places: Buffer, pdl: bool) -> None:
    """Give each pair a row, with each expert's rows together. An id that names no expert gets the row -1.

    `sources` has each row's token, and `places` each pair's row. The order of an expert's rows varies from call to
    call, but no result does, since a row's sums do not depend on where it is.
    """
    padded = -(-p.experts // _SORTERS) * _SORTERS
    all_counts = T.alloc_global((_MOST_SORTING_BLOCKS, p.experts), "int32")
    # A single block counts for itself.
    if _blocks(p) > 1:
        with T.Kernel(_blocks(p), threads=_SORTERS) as block:
            counts = T.alloc_shared((padded,), "int32")
            if pdl:
                T.pdl_sync()
                T.pdl_trigger()
            _count(p, ids, counts)
            for turn in T.serial(padded // _SORTERS):
                expert = turn * _SORTERS + T.get_thread_binding()
                if expert < p.experts:
                    all_counts[block, expert] = counts[expert]
    with T.Kernel(_blocks(p), threads=_SORTERS):
        T.assume(p.pairs <= MOST_ROWS - _MOST_SORTING_BLOCKS * _AT_ONCE * _SORTERS)
        next_rows = T.alloc_shared((padded,), "int32")
        if pdl:
            T.pdl_trigger()
            T.pdl_sync()
        if _blocks(p) == 1:
            _count(p, ids, next_rows)
        _find_rows(p, all_counts, next_rows, ends)
        _for_each_pair(p, ids, functools.partial(_place, p, next_rows, sources, places))


@T.macro
def add_up(p: Problem, a: Arguments, outputs: Buffer, places: Buffer, lanes: int, pdl: bool) -> None:
    """A thread adds up `lanes` columns of one token, in the order of its choices."""
    across, at_once = -(-p.hidden // (lanes * _ADDERS)), min(p.top_k, _ADDED_AT_ONCE)
    with T.Kernel(p.tokens * across, threads=_ADDERS) as block:
        T.annotate_restrict_buffers(outputs, places, a.weights)
        assume_aligned((a.y,), lanes)
        token = T.alloc_var("int32", T.truncdiv(T.cast(block, "int32"), across))
        left = T.alloc_var("int32", (T.cast(block, "int32") - token * across) * _ADDERS + T.get_thread_binding())
        rows, weights = T.alloc_local((at_once,), "int32"), T.alloc_local((at_once,), "float32")
        held = T.alloc_local((at_once, lanes), outputs.dtype)
        totals, results = T.alloc_local((lanes,), "float32"), T.alloc_local((lanes,), p.dtype)
        for lane in T.unroll(lanes):
            totals[lane] = 0
        if pdl:
            T.pdl_sync()
            T.pdl_trigger()
        if left < p.hidden // lanes:
            for turn in T.serial(-(-p.top_k // at_once)):
                for at in T.unroll(at_once):
                    rows[at] = -1
                    if turn * at_once + at < p.top_k:
                        rows[at] = places[token * p.top_k + turn * at_once + at]
                        weights[at] = a.weights[far((token, turn * at_once + at))]
                for at in T.unroll(at_once):
                    # Any row will do for a choice that is left out, and without a branch all loads start together.
                    row = T.cast(T.max(rows[at], 0), "int64")
                    for lane in T.vectorized(lanes):
                        held[at, lane] = outputs[row, T.cast(left, "int64") * lanes + lane]
                for at in T.unroll(at_once):
                    for lane in T.unroll(lanes):
                        totals[lane] += T.Select(rows[at] >= 0, weights[at] * wide(held[at, lane]), T.float32(0))
            for lane in T.unroll(lanes):
                results[lane] = T.cast(totals[lane], p.dtype)
            store_vector(a.y, far((token, left * lanes)), results, (0,), lanes)
