"""The launches around the grouped products: sorting the pairs by expert, and adding up each token's."""

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr, assume_aligned, wide
from kernelforge.ops.by_hand import MOST_ROWS, far
from kernelforge.ops.hardware import WARP
from kernelforge.ops.moe.problem import Arguments, Problem
from kernelforge.ops.stores import store_vector

_SORTERS = 1024  # threads
#: Every block reads all the ids, so more blocks would only load L2.
_SORTING_BLOCKS = 32
#: The loads that a thread has in flight.
_AT_ONCE = 8
_ADDERS = 128  # threads


@T.macro
def _load_experts(p: Problem, ids: Buffer, turn: Expr, given: Buffer) -> None:
    for at in T.unroll(_AT_ONCE):
        pair = (turn * _AT_ONCE + at) * _SORTERS + T.get_thread_binding()
        given[at] = T.if_then_else(pair < T.cast(p.pairs, "int32"), p.of_pair(ids, pair), T.cast(-1, p.id_dtype))


@T.macro
def sort(p: Problem, ids: Buffer, ends: Buffer, sources: Buffer, places: Buffer, pdl: bool) -> None:
    """Give each pair a row, with each expert's rows together. An id that names no expert gets the row -1.

    `sources` has each row's token, and `places` each pair's row. The order of an expert's rows varies from call to call,
    but no result does, since a row's sums do not depend on where it is.
    """
    # A block has some experts to itself, and finds where they start by counting, so it waits for no other block.
    own = min(-(-p.experts // _SORTING_BLOCKS), _SORTERS)
    with T.Kernel(-(-p.experts // own), threads=_SORTERS) as block:
        T.annotate_restrict_buffers(ids)
        T.assume(p.pairs <= MOST_ROWS - _AT_ONCE * _SORTERS)
        thread, first = T.get_thread_binding(), block * own
        turns = T.alloc_var("int32", T.ceildiv(T.cast(p.pairs, "int32"), _AT_ONCE * _SORTERS))
        given = T.alloc_local((_AT_ONCE,), p.id_dtype)
        # The count of all earlier experts' pairs comes first.
        counts, next_rows = T.alloc_shared((1 + own,), "int32"), T.alloc_shared((own,), "int32")
        earlier = T.alloc_var("int32", 0)
        expert = T.alloc_var("int32")
        if thread < own:
            counts[1 + thread] = 0
        if thread == 0:
            counts[0] = 0
        T.sync_threads()
        if pdl:
            T.pdl_trigger()
            T.pdl_sync()
        for turn in T.serial(turns):
            _load_experts(p, ids, turn, given)
            for at in T.unroll(_AT_ONCE):
                expert = p.expert(given[at])
                earlier += T.Select(T.And(expert >= 0, expert < first), 1, 0)
                if expert >= first and expert < first + own:
                    T.atomic_add(counts[1 + expert - first], 1)
        earlier = T.warp_reduce_sum(earlier)
        if thread % WARP == 0 and earlier > 0:
            T.atomic_add(counts[0], earlier)
        T.sync_threads()
        if thread < own and first + thread < p.experts:
            earlier = 0
            for each in T.serial(own):
                earlier += T.Select(each <= thread, counts[each], 0)
            next_rows[thread] = earlier
            ends[first + thread] = earlier + counts[1 + thread]
        T.sync_threads()
        for turn in T.serial(turns):
            if turns > 1:
                _load_experts(p, ids, turn, given)
            for at in T.unroll(_AT_ONCE):
                pair = (turn * _AT_ONCE + at) * _SORTERS + thread
                expert = p.expert(given[at])
                if expert >= first and expert < first + own:
                    earlier = T.atomic_add(next_rows[expert - first], 1, return_prev=True)
                    sources[earlier] = T.truncdiv(pair, p.top_k)
                    places[pair] = earlier
                elif expert < 0 and block == 0 and pair < T.cast(p.pairs, "int32"):
                    places[pair] = -1


@T.macro
def add_up(p: Problem, a: Arguments, outputs: Buffer, places: Buffer, lanes: int, pdl: bool) -> None:
    """A thread adds up `lanes` columns of one token, in the order of its choices."""
    across, at_once = -(-p.hidden // (lanes * _ADDERS)), min(p.top_k, 2 * _AT_ONCE)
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
