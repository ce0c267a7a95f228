"""The second launch, which joins the pieces of each sequence that several workers shared.

A piece is a head's weighted sum of values, with the peak that its weights are relative to, and their total.
"""

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr
from kernelforge.ops.attention.problem import LOWEST, Problem
from kernelforge.ops.by_hand import far
from kernelforge.ops.hardware import WARP

#: Few enough that a block finds registers beside one of the first launch.
_LEAST_WARPS = 4
_LANES = 4
#: The vectors that a thread has in flight.
_LOADS = 8


def slot_of(worker: Expr, is_first: Expr) -> Expr:
    """A worker has at most two pieces: one that goes on with a sequence, and one that starts another."""
    return 2 * worker + T.cast(is_first, "int32")


@T.macro
def merge(p: Problem, sums: Buffer, scales: Buffer, sharers: Buffer, o: Buffer, mergers: int, pdl: bool) -> None:
    """`mergers` warps take turns at the pieces of one head. `sharers` has each sequence's first and last worker."""
    size, warps = p.padded_size, max(mergers, _LEAST_WARPS)
    chunks = -(-size // (WARP * _LANES))
    in_flight = _LOADS // chunks
    with T.Kernel(p.batch, -(-p.q_heads * mergers // warps), threads=warps * WARP) as (sequence, group):
        T.annotate_restrict_buffers(sums, scales, sharers)
        warp, lane = T.get_thread_binding() // WARP, T.get_thread_binding() % WARP
        head = T.cast(group, "int32") * (warps // mergers) + warp // mergers
        pieces = T.alloc_local((in_flight, chunks, _LANES), "float32")
        piece_scales = T.alloc_local((in_flight, 2), "float32")
        joined = T.alloc_local((chunks, _LANES), "float32")
        others, other_scales = T.alloc_shared((warps, size), "float32"), T.alloc_shared((warps, 2), "float32")
        ends = T.alloc_local((2,), "int32")
        peak = T.alloc_var("float32", LOWEST)
        total = T.alloc_var("float32", 0)
        factor = T.alloc_var("float32")
        if pdl:
            T.pdl_trigger()
            T.pdl_sync()
        for at in T.vectorized(2):
            ends[at] = sharers[sequence, at]
        if ends[1] > ends[0]:
            for chunk in T.unroll(chunks):
                for at in T.unroll(_LANES):
                    joined[chunk, at] = 0
            for turn in T.serial((ends[1] - ends[0]) // (mergers * in_flight) + 1):
                for each in T.unroll(in_flight):
                    worker = ends[0] + (turn * in_flight + each) * mergers + warp % mergers
                    slot = slot_of(worker, worker == ends[0])
                    piece_scales[each, 0] = LOWEST
                    piece_scales[each, 1] = 0
                    if worker <= ends[1] and head < p.q_heads:
                        for at in T.vectorized(2):
                            piece_scales[each, at] = scales[slot, head, at]
                    for chunk in T.unroll(chunks):
                        for at in T.unroll(_LANES):
                            pieces[each, chunk, at] = 0
                        if worker <= ends[1] and head < p.q_heads and (chunk * WARP + lane) * _LANES < size:
                            for at in T.vectorized(_LANES):
                                pieces[each, chunk, at] = sums[slot, head, (chunk * WARP + lane) * _LANES + at]
                factor = peak
                for each in T.unroll(in_flight):
                    peak = T.max(peak, piece_scales[each, 0])
                factor = T.exp2(factor - peak)
                total *= factor
                for chunk in T.unroll(chunks):
                    for at in T.unroll(_LANES):
                        joined[chunk, at] *= factor
                for each in T.unroll(in_flight):
                    factor = T.exp2(piece_scales[each, 0] - peak)
                    total += factor * piece_scales[each, 1]
                    for chunk in T.unroll(chunks):
                        for at in T.unroll(_LANES):
                            joined[chunk, at] += factor * pieces[each, chunk, at]
            for chunk in T.unroll(chunks):
                if (chunk * WARP + lane) * _LANES < size:
                    for at in T.vectorized(_LANES):
                        others[warp, (chunk * WARP + lane) * _LANES + at] = joined[chunk, at]
            if lane == 0:
                other_scales[warp, 0] = peak
                other_scales[warp, 1] = total
            T.sync_threads()
            first = warp // mergers * mergers
            if warp % mergers * WARP < p.head_size and head < p.q_heads:
                for each in T.unroll(mergers):
                    peak = T.max(peak, other_scales[first + each, 0])
                for turn in T.unroll(-(-p.head_size // (mergers * WARP))):
                    column = (turn * mergers + warp % mergers) * WARP + lane
                    if column < p.head_size:
                        total = 0
                        joined[0, 0] = 0
                        for each in T.unroll(mergers):
                            factor = T.exp2(other_scales[first + each, 0] - peak)
                            total += factor * other_scales[first + each, 1]
                            joined[0, 0] += factor * others[first + each, column]
                        o[far((sequence, head, column))] = T.cast(
                            joined[0, 0] / T.Select(total == 0, 1.0, total), p.dtype
                        )
