"""A warp's product of a few rows with a few rows of a weight, which go from memory straight into mma.sync's registers.

The order of a sum's terms is free, so each lane loads whole vectors, and x and the weight only have to agree on where
each term goes.

The instruction gives 4 lanes to a row, which would read only 64 bytes of it at a time. So a row of either tensor fills
several of the instruction's rows, each with another slice of k. Products of different slices are thrown away.
"""

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr
from kernelforge.ops.by_hand import span, warp_multiply_add
from kernelforge.ops.hardware import VECTOR, WARP
from kernelforge.ops.vectors import as_vectors

_WORDS = 4  # in a vector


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


@T.meta_class
class DirectSums:
    """`height` rows of x by `width` rows of the weight. Warps that share k take turns of `steps` loads along it.

    `lanes` is the elements of one load: a vector, or 1. `slices` is the slices of k in a warp's load: 2 or 8.
    """

    def __init__(self, dtype: str, lanes: int, height: int, width: int, slices: int, steps: int, name: str) -> None:
        self.dtype, self.lanes, self.slices, self.steps = dtype, lanes, slices, steps
        # A warp's load is 8 rows of the instruction. One instruction takes a load of the weight, and two of x.
        self.rows_a_load, self.step_k = 8 // slices, slices * 4 * VECTOR
        self.across, self.down = width // self.rows_a_load, height // self.rows_a_load
        self.pairs = -(-self.down // 2)
        self.weights = T.alloc_local((steps * self.across * _WORDS,), "uint32")
        self.rows = T.alloc_local((steps * self.down * _WORDS,), "uint32")
        self.a = T.alloc_local((4,), "uint32")
        self.sums = T.alloc_local((self.pairs * self.across * 4,), "float32")
        #: For each load, the offset of this lane's first vector. The caller sets them.
        self.weight_starts = T.alloc_local((self.across,), "int64")
        self.x_starts = T.alloc_local((self.down,), "int64")

    def row(self, load: Expr) -> Expr:
        """The row of either tensor that this lane has in a load."""
        return load * self.rows_a_load + T.get_thread_binding() % WARP // 4 // self.slices

    def first_k(self, place: Expr) -> Expr:
        """Where this lane starts, in the warp that has this place among those that share k."""
        return place * self.steps * self.step_k + T.get_thread_binding() % (4 * self.slices) * VECTOR

    def turns(self, k: int, warps: int) -> int:
        return -(-k // (warps * self.steps * self.step_k))

    def first_sum(self, row_load: Expr, load: Expr) -> Expr:
        """The first of this lane's two sums for a load of x and one of the weight."""
        return (row_load // 2 * self.across + load) * 4 + row_load % 2 * 2

    @T.inline
    def clear(self) -> None:
        for at in T.unroll(self.sums.shape[0]):
            self.sums[at] = 0

    @T.inline
    def add_turn(self, x: Buffer, weight: Buffer, turn: Expr, k: int, warps: int, own_k: Expr, live_rows: Expr) -> None:
        steps, across, down = self.steps, self.across, self.down
        turn_k = warps * steps * self.step_k
        for step in T.unroll(steps):
            ahead = turn * turn_k + step * self.step_k
            count = VECTOR if k % turn_k == 0 else k - own_k - ahead
            for load in T.unroll(across):
                at = (step * across + load) * _WORDS
                _load(self.lanes, self.weights, at, weight, self.weight_starts[load], ahead, count)
            for load in T.unroll(down):
                live_count = T.Select(self.row(load) < live_rows, count, 0)
                _load(self.lanes, self.rows, (step * down + load) * _WORDS, x, self.x_starts[load], ahead, live_count)
        for step in T.unroll(steps):
            for pair in T.unroll(self.pairs):
                for half in T.unroll(2):
                    for at in T.unroll(4):
                        load = step * down + T.min(2 * pair + at % 2, down - 1)
                        self.a[at] = self.rows[load * _WORDS + 2 * half + at // 2]
                    for load in T.unroll(across):
                        b_at = (step * across + load) * _WORDS + 2 * half
                        sums_at = (pair * across + load) * 4
                        warp_multiply_add(self.dtype, self.a, 0, self.weights, b_at, self.sums, sums_at)

    @T.inline
    def store(self, sums: Buffer, partial: Buffer) -> None:
        """Write the warp's product to partial[warp], from `sums` that are laid out as this object's own."""
        thread, slices = T.get_thread_binding(), self.slices
        warp, g, t = thread // WARP, thread % WARP // 4, thread % 4
        # A slice's own product is in one lane: that which has its row and its column.
        own = T.alloc_var("float32")
        for row_load in T.unroll(self.down):
            for load in T.unroll(self.across):
                first = self.first_sum(row_load, load)
                own = T.Select(g % 2 == 0, sums[first], sums[first + 1])
                own += T.shfl_xor(own, 4)
                if slices > 2:
                    own += T.shfl_xor(own, 9)
                    own += T.shfl_xor(own, 18)
                if g % slices == 0 and 2 * t % slices == 0:
                    partial[warp, self.row(row_load), load * self.rows_a_load + 2 * t // slices] = own
