"""A warp's product of a few rows with a few rows of a weight, which go from memory straight into mma.sync's registers.

The order of a sum's terms is free, so each lane loads whole vectors, and x and the weight only have to agree on where
each term goes.

The instruction gives 4 lanes to a row, which would read only 64 bytes of it at a time. So a row of either tensor fills
several of the instruction's rows, each with another slice of k. Products of different slices are thrown away.
"""

from typing import NamedTuple

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr
from kernelforge.ops.by_hand import Index, span, warp_multiply_add
from kernelforge.ops.e4m3 import Widening, block_of
from kernelforge.ops.hardware import GROUP, VECTOR, VECTOR_BYTES, WARP
from kernelforge.ops.vectors import as_vectors, vector_offset

_WORDS = 4  # in a vector


@T.macro
def _load(lanes: int, words: Buffer, at: Expr, tensor: Buffer, start: Expr, ahead: Expr, count: Expr) -> None:
    """A vector that is `ahead` elements along its row from the offset `start`. All but the first `count` are 0."""
    elements, size = as_vectors(tensor, 1), T.dtype(tensor.dtype).bits
    if lanes == VECTOR:
        words[span(at, _WORDS)] = T.ldg128(elements[start + ahead, 0], pred=count > 0)
    else:
        for word in T.unroll(_WORDS):
            words[at + word] = 0
            for part in T.unroll(32 // size):
                if 32 // size * word + part < count:
                    element = elements[start + (ahead + 32 // size * word + part) * tensor.strides[-1], 0]
                    bits = T.reinterpret(element, f"uint{size}")
                    words[at + word] |= T.cast(bits, "uint32") << T.cast(size * part, "uint32")


class Shape(NamedTuple):
    #: The 16-bit elements of one load: a vector, or 1.
    lanes: int
    #: The rows of x, and those of the weight.
    height: int
    width: int
    #: The slices of k in a warp's load: 2 or 8.
    slices: int
    #: Warps that share k take turns of this many loads along it.
    steps: int


@T.meta_class
class DirectSums:
    #: The terms in a vector of the weight.
    terms = VECTOR

    def __init__(self, dtype: str, shape: Shape, name: str) -> None:
        lanes, height, width, slices, steps = shape
        self.dtype, self.lanes, self.slices, self.steps = dtype, lanes, slices, steps
        # A warp's load is 8 rows of the instruction. One instruction takes a load of the weight, and two of x.
        self.rows_a_load, self.step_k = 8 // slices, slices * 4 * self.terms
        self.across, self.down = width // self.rows_a_load, height // self.rows_a_load
        self.pairs = -(-self.down // 2)
        self.weights = T.alloc_local((steps * self.across * _WORDS,), "uint32")
        self.rows = T.alloc_local((steps * self.down * self.terms // 2,), "uint32")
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
        return place * self.steps * self.step_k + T.get_thread_binding() % (4 * self.slices) * self.terms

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


@T.meta_class
class DirectFp8Sums(DirectSums):
    """For a weight in FP8, one vector of which goes with two of x. Its rows are in `parts`, each within one block.

    A slice of k lies within a group, so the sums that a lane keeps all take the scale at that lane's own depth.
    """

    terms = VECTOR_BYTES

    def __init__(self, widening: Widening, scales: Buffer, parts: int, shape: Shape, name: str) -> None:
        super().__init__(widening.dtype, shape, name=name)
        self.widening, self.scales, self.parts = widening, scales, parts
        self.scale_starts = T.alloc_local((parts,), "int64")
        self.factors = T.alloc_local((self.steps, parts), "float32")
        self.b = T.alloc_local((2,), "uint32")
        self.unscaled = T.alloc_local((self.pairs * 4,), "float32")

    @T.inline
    def start_scales(self, part: Expr, index: Index) -> None:
        """`index` is that of this lane's first element, in any row of the part."""
        self.scale_starts[part] = vector_offset(self.scales, block_of(*index), 1)

    @T.inline
    def _multiply(self, step: Expr, load: Expr) -> None:
        for at in T.unroll(self.pairs * 4):
            self.unscaled[at] = 0
        scale = self.factors[step, load * self.parts // self.across]
        for word in T.unroll(_WORDS):
            for half in T.unroll(2):
                values = self.weights[(step * self.across + load) * _WORDS + word]
                self.b[half] = self.widening.pair(values, half, self.widening.power(scale))
            for pair in T.unroll(self.pairs):
                for at in T.unroll(4):
                    row_load = step * self.down + T.min(2 * pair + at % 2, self.down - 1)
                    self.a[at] = self.rows[row_load * 2 * _WORDS + 2 * word + at // 2]
                warp_multiply_add(self.dtype, self.a, 0, self.b, 0, self.unscaled, pair * 4)
        for at in T.unroll(self.down * 2):
            self.sums[self.first_sum(at // 2, load) + at % 2] += self.widening.rest(scale) * self.unscaled[at]

    @T.inline
    def add_turn(self, x: Buffer, weight: Buffer, turn: Expr, k: int, warps: int, own_k: Expr, live_rows: Expr) -> None:
        steps, across, down, scales = self.steps, self.across, self.down, as_vectors(self.scales, 1)
        turn_k = warps * steps * self.step_k
        # There always are rows. But to save registers, ptxas puts loads off until others have arrived, unless they have
        # predicates and their uses are past a branch.
        end = T.alloc_var("int32", T.min(live_rows, 1) * k)
        for step in T.unroll(steps):
            ahead = turn * turn_k + step * self.step_k
            count = T.Select(own_k + ahead < end, self.terms, 0)
            for load in T.unroll(across):
                at = (step * across + load) * _WORDS
                _load(self.lanes, self.weights, at, weight, self.weight_starts[load], ahead, count)
            for part in T.unroll(self.parts):
                place = self.scale_starts[part] + ahead // GROUP * self.scales.strides[-1]
                self.factors[step, part] = T.if_then_else(count > 0, scales[place, 0], T.float32(0))
            for half in T.unroll(2 * down):
                live_count = T.Select(self.row(half // 2) < live_rows, count, 0)
                at, start = (step * 2 * down + half) * _WORDS, self.x_starts[half // 2]
                _load(self.lanes, self.rows, at, x, start, ahead + half % 2 * VECTOR, live_count)
        if live_rows > 0:
            for step in T.unroll(steps):
                for load in T.unroll(across):
                    self._multiply(step, load)


def direct_sums(widening: Widening, scales: Buffer | None, parts: int, shape: Shape) -> DirectSums:
    """Those for a weight in FP8, if it has scales."""
    if scales is None:
        return DirectSums(widening.dtype, shape, name="product")
    return DirectFp8Sums(widening, scales, parts, shape, name="product")
