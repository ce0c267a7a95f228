"""The kernel for the fewest rows, on every GPU. Weights go from memory straight into the registers of mma.sync.

A block takes `block_n` columns of the result, and its warps take turns along k. The order of a sum's terms is free, so
each lane loads whole vectors, and x and the weight only have to agree on where each term goes.

The instruction gives 4 lanes to a row, which would read only 64 bytes of it at a time. So a row of either tensor fills
several of the instruction's rows, each with another slice of k. Products of different slices are thrown away.
"""

from typing import NamedTuple

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr, PrimFunc, assume_aligned
from kernelforge.ops.by_hand import BY_HAND, VECTOR, far, span, warp_multiply_add
from kernelforge.ops.hardware import WARP
from kernelforge.ops.linear.problem import Problem
from kernelforge.ops.vectors import as_vectors, vector_offset

_WORDS = 4  # in a vector


class Knobs(NamedTuple):
    #: The elements of one load: a vector, or 1.
    lanes: int
    block_m: int
    block_n: int
    #: The slices of k in one load of a warp: 2 or 8.
    slices: int
    warps: int
    #: The vectors of each row that a lane has in flight.
    steps: int
    #: Blocks on each multiprocessor.
    resident: int
    #: How much of each row of the weight the first blocks prefetch, in elements.
    warm: int


@T.macro
def _load(lanes: int, words: Buffer, at: Expr, tensor: Buffer, start: Expr, ahead: Expr, count: Expr) -> None:
    """A vector that is `ahead` elements along its row from the offset `start`. All but the first `count` are 0."""
    elements = as_vectors(tensor, 1)
    if lanes == VECTOR:
        words[span(at, _WORDS)] = T.ldg128(elements[start + ahead, 0], pred=count > 0)
    else:
        for word in T.unroll(_WORDS):
            words[at + word] = 0
            for half in T.unroll(2):
                if 2 * word + half < count:
                    bits = T.reinterpret(elements[start + (ahead + 2 * word + half) * tensor.strides[-1], 0], "uint16")
                    words[at + word] |= T.cast(bits, "uint32") << T.cast(16 * half, "uint32")


def build(p: Problem, knobs: Knobs, pdl: bool) -> PrimFunc:
    lanes, block_m, block_n, slices, warps, steps, resident, warm = knobs
    threads, width = warps * WARP, p.parts * block_n
    # A warp's load is 8 rows of the instruction. One instruction takes a load of the weight, and two of x.
    rows_a_load, step_k = 8 // slices, slices * 4 * VECTOR
    across, down = width // rows_a_load, block_m // rows_a_load
    pairs = -(-down // 2)
    turn_k = warps * steps * step_k
    turns, last_turns = -(-p.k // turn_k), -(-warm // turn_k)

    @T.macro
    def body(x: Buffer, weight: Buffer, bias: Buffer | None, y: Buffer, processors: Expr) -> None:
        row_blocks = T.ceildiv(p.rows, block_m)
        with T.Kernel(row_blocks * -(-p.n // block_n), threads=threads) as block:
            T.annotate_restrict_buffers(*([x, weight] if bias is None else [x, weight, bias]))
            T.annotate_min_blocks_per_sm(resident)
            assume_aligned((x, weight), lanes)
            thread = T.get_thread_binding()
            warp, g, t = thread // WARP, thread % WARP // 4, thread % 4
            column_block = T.alloc_var("int32", T.truncdiv(T.cast(block, "int32"), T.cast(row_blocks, "int32")))
            top = T.alloc_var("int64", (block - column_block * row_blocks) * block_m)
            left = T.alloc_var("int64", T.cast(column_block, "int64") * block_n)
            live_rows = T.alloc_var("int32", T.cast(T.min(p.rows - top, block_m), "int32"))
            weights = T.alloc_local((steps * across * _WORDS,), "uint32")
            rows = T.alloc_local((steps * down * _WORDS,), "uint32")
            a, sums = T.alloc_local((4,), "uint32"), T.alloc_local((pairs * across * 4,), "float32")
            partial = T.alloc_shared((warps, block_m, width), "float32")

            own_k = warp * steps * step_k + thread % (4 * slices) * VECTOR
            weight_starts, x_starts = T.alloc_local((across,), "int64"), T.alloc_local((down,), "int64")
            for load in T.unroll(across):
                line = p.weight_row(left, block_n, load * rows_a_load + g // slices)
                weight_starts[load] = vector_offset(weight, far((line, own_k)), 1)
            for load in T.unroll(down):
                x_starts[load] = vector_offset(x, far((*p.row(top + load * rows_a_load + g // slices), own_k)), 1)
            for at in T.unroll(pairs * across * 4):
                sums[at] = 0
            if pdl:
                # Any sooner, what the next kernel prefetches would be pushed out of L2 again.
                if turns <= last_turns:
                    T.pdl_trigger()
                if block < resident * processors:
                    p.prefetch(weight, left, block_n, 0, warm, threads)
                T.pdl_sync()
            p.prefetch_bias(bias, left, block_n)

            for turn in T.serial(turns):
                if pdl and turns > last_turns:
                    if turn == turns - last_turns:
                        T.pdl_trigger()
                for step in T.unroll(steps):
                    ahead = turn * turn_k + step * step_k
                    count = VECTOR if p.k % turn_k == 0 else p.k - own_k - ahead
                    for load in T.unroll(across):
                        at = (step * across + load) * _WORDS
                        _load(lanes, weights, at, weight, weight_starts[load], ahead, count)
                    for load in T.unroll(down):
                        live_count = T.Select(load * rows_a_load + g // slices < live_rows, count, 0)
                        _load(lanes, rows, (step * down + load) * _WORDS, x, x_starts[load], ahead, live_count)
                for step in T.unroll(steps):
                    for pair in T.unroll(pairs):
                        for half in T.unroll(2):
                            for at in T.unroll(4):
                                load = step * down + T.min(2 * pair + at % 2, down - 1)
                                a[at] = rows[load * _WORDS + 2 * half + at // 2]
                            for load in T.unroll(across):
                                b_at = (step * across + load) * _WORDS + 2 * half
                                warp_multiply_add(p.dtype, a, 0, weights, b_at, sums, (pair * across + load) * 4)

            # A slice's own product is in one lane: that which has its row and its column.
            own = T.alloc_var("float32")
            for row_load in T.unroll(down):
                for load in T.unroll(across):
                    first = (row_load // 2 * across + load) * 4 + row_load % 2 * 2
                    own = T.Select(g % 2 == 0, sums[first], sums[first + 1])
                    own += T.shfl_xor(own, 4)
                    if slices > 2:
                        own += T.shfl_xor(own, 9)
                        own += T.shfl_xor(own, 18)
                    if g % slices == 0 and 2 * t % slices == 0:
                        partial[warp, row_load * rows_a_load + g // slices, load * rows_a_load + 2 * t // slices] = own
            T.sync_threads()
            for turn in T.unroll(-(-block_m * block_n // threads)):
                row, column = (turn * threads + thread) // block_n, (turn * threads + thread) % block_n
                if row < live_rows and left + column < p.n:
                    totals = [
                        sum(partial[each, row, part * block_n + column] for each in range(warps))
                        for part in range(p.parts)
                    ]
                    y[(*p.row(top + row), left + column)] = p.result(totals, bias, left + column)

    return p.function(body, BY_HAND)
