"""The kernel for the fewest rows, on every GPU. Weights go from memory straight into the registers of mma.sync.

A block takes `block_n` columns of the result, and its warps take turns along k. A sum does not depend on the order of its
terms, so each lane loads whole vectors, and x and the weight only have to agree on where each term goes.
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
    warps: int
    #: The vectors of each row that a lane has in flight.
    steps: int
    span: int
    warm: int
    early: int
    lead: int
    line: int = 64
    resident: int = 1
    ahead: int = 0


@T.macro
def _load(lanes: int, words: Buffer, at: Expr, tensor: Buffer, start: Expr, ahead: Expr, left: Expr) -> None:
    """Eight elements of a row, which are `ahead` of the offset `start`. Only the first `left` exist, and the rest are 0."""
    elements, step = as_vectors(tensor, 1), tensor.strides[-1]
    if lanes == VECTOR:
        words[span(at, _WORDS)] = T.ldg128(elements[start + ahead, 0], pred=left > 0)
    else:
        for word in T.unroll(_WORDS):
            words[at + word] = 0
            for half in T.unroll(2):
                if 2 * word + half < left:
                    bits = T.reinterpret(elements[start + (ahead + 2 * word + half) * step, 0], "uint16")
                    words[at + word] |= T.cast(bits, "uint32") << T.cast(16 * half, "uint32")


def build(p: Problem, knobs: Knobs, pdl: bool) -> PrimFunc:
    block_m, block_n, warps, steps, sp = knobs.block_m, knobs.block_n, knobs.warps, knobs.steps, knobs.span
    threads, width = warps * WARP, p.parts * block_n
    tile_n, tile_m, step_k = 8 // sp, 16 // sp, 32 * sp
    across, down = width // tile_n, -(-block_m // tile_m)
    round_k = warps * steps * step_k
    rounds = -(-p.k // round_k)
    lead = max(knobs.lead * 512 // (width * round_k), 1)

    @T.macro
    def body(x: Buffer, weight: Buffer, bias: Buffer | None, y: Buffer, processors: Expr) -> None:
        row_blocks = T.ceildiv(p.rows, block_m)
        with T.Kernel(row_blocks * -(-p.n // block_n), threads=threads) as block:
            T.annotate_restrict_buffers(*([x, weight] if bias is None else [x, weight, bias]))
            T.annotate_min_blocks_per_sm(knobs.resident)
            assume_aligned((x, weight), knobs.lanes)
            thread = T.get_thread_binding()
            warp, g, t = thread // WARP, thread % WARP // 4, thread % 4
            column_block = T.alloc_var("int32", T.truncdiv(T.cast(block, "int32"), T.cast(row_blocks, "int32")))
            top = T.alloc_var("int64", (block - column_block * row_blocks) * block_m)
            left = T.alloc_var("int64", T.cast(column_block, "int64") * block_n)
            weights = T.alloc_local((steps * across * _WORDS,), "uint32")
            rows = T.alloc_local((steps * down * 2 * _WORDS,), "uint32")
            a = T.alloc_local((4,), "uint32")
            sums = T.alloc_local((down * across * 4,), "float32")
            partial = T.alloc_shared((warps, block_m, width + 1), "float32")
            own = warp * steps * step_k + t * VECTOR
            live_rows = T.alloc_var("int32", T.cast(T.min(p.rows - top, block_m), "int32"))
            weight_starts, x_starts = T.alloc_local((across,), "int64"), T.alloc_local((2 * down,), "int64")
            for tile in T.unroll(across):
                line = p.weight_row(left, block_n, tile * tile_n + g // sp)
                weight_starts[tile] = vector_offset(weight, far((line, own + g % sp * 32)), 1)
            for group in T.unroll(block_m // 8):
                x_starts[group] = vector_offset(x, far((*p.row(top + group * 8 + g), own)), 1)
            if pdl:
                if rounds <= lead:
                    T.pdl_trigger()
                if block < knobs.early * processors:
                    p.prefetch(weight, left, block_n, 0, min(knobs.warm * 512 // width, p.k), threads, knobs.line)
                T.pdl_sync()
            p.prefetch_bias(bias, left, block_n)
            for at in T.unroll(down * across * 4):
                sums[at] = 0
            for turn in T.serial(rounds):
                for step in T.unroll(steps):
                    for tile in T.unroll(across):
                        ahead = turn * round_k + step * step_k
                        left_over = VECTOR if p.k % round_k == 0 else p.k - own - g % sp * 32 - ahead
                        _load(
                            knobs.lanes,
                            weights,
                            (step * across + tile) * _WORDS,
                            weight,
                            weight_starts[tile],
                            ahead,
                            left_over,
                        )
                for step in T.unroll(steps):
                    for part in T.unroll(2 * down):
                        group = part // sp
                        ahead = turn * round_k + step * step_k + part % sp * 32
                        left_over = T.Select(
                            group * 8 + g < live_rows, VECTOR if p.k % round_k == 0 else p.k - own - ahead, 0
                        )
                        if group * 8 < block_m:
                            _load(
                                knobs.lanes,
                                rows,
                                (step * down * 2 + part) * _WORDS,
                                x,
                                x_starts[group],
                                ahead,
                                left_over,
                            )
                        else:
                            for at in T.unroll(_WORDS):
                                rows[(step * down * 2 + part) * _WORDS + at] = 0
                if knobs.ahead:
                    p.prefetch(weight, left, block_n, (turn + knobs.ahead) * round_k, round_k, threads, knobs.line)
                if pdl and rounds > lead:
                    if turn == rounds - lead:
                        T.pdl_trigger()
                for step in T.unroll(steps):
                    for group in T.unroll(down):
                        for half in T.unroll(2):
                            for at in T.unroll(4):
                                a[at] = rows[((step * down + group) * 2 + at % 2) * _WORDS + 2 * half + at // 2]
                            for tile in T.unroll(across):
                                b_at = (step * across + tile) * _WORDS + 2 * half
                                warp_multiply_add(p.dtype, a, 0, weights, b_at, sums, (group * across + tile) * 4)
            for group in T.unroll(down):
                for tile in T.unroll(across):
                    first = (group * across + tile) * 4
                    if sp == 1:
                        for at in T.unroll(4 if block_m > 8 else 2):
                            partial[warp, group * 16 + at // 2 * 8 + g, tile * 8 + 2 * t + at % 2] = sums[first + at]
                    else:
                        partial[warp, group * 8 + g, tile * 4 + t] = sums[first] + sums[first + 3]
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
