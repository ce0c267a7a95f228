"""A warp's product of 16-bit rows with 16 rows of an FP8 weight, both in shared memory.

No instruction reads operands of different widths, so the weight passes through registers, where it is widened.
"""

from collections.abc import Callable
from typing import NamedTuple

import tilelang.language as T

from kernelforge.frontend.dsl import Expr
from kernelforge.ops.by_hand import span, warp_multiply_add
from kernelforge.ops.e4m3 import Widening
from kernelforge.ops.hardware import FP8, GROUP, VECTOR, VECTOR_BYTES, WARP
from kernelforge.ops.wgmma import Operand, multiply_held

#: The rows of the weight, and those of x, that one mma.sync takes.
STRIP, EIGHT = 16, 8
_WORDS = 4  # in a vector
#: The terms of one instruction.
_DEPTH = 16
#: Gives the element at a row and a depth. Rows are counted from the warp's first, and depths from the group's.
Elements = Callable[[Expr, Expr], Expr]


class Group(NamedTuple):
    """The strip's 128 terms that share their scales."""

    weight: Elements
    #: Gives the scale of each 8 rows.
    scale: Callable[[Expr], Expr]


@T.meta_class
class _Sums:
    """Those of a strip by `height` rows of x."""

    def __init__(self, widening: Widening, height: int, name: str) -> None:
        self.widening, self.eights = widening, height // EIGHT
        #: For each eight, lane 4g + t has these (row of x, row of the weight):
        #: (2t, g), (2t + 1, g), (2t, g + 8) and (2t + 1, g + 8).
        self.sums = T.alloc_local((self.eights * 4,), "float32")
        #: Four words for each instruction.
        self.weights = T.alloc_local((GROUP // _DEPTH * 4,), "uint32")
        self.powers, self.rests = T.alloc_local((2,), "uint32"), T.alloc_local((2,), "float32")

    def place(self, at: Expr) -> tuple[Expr, Expr]:
        """The row of x and the row of the weight that one of this lane's sums is of."""
        lane = T.get_thread_binding() % WARP
        return at // 4 * EIGHT + lane % 4 * 2 + at % 2, at // 2 % 2 * EIGHT + lane // 4

    @T.inline
    def clear(self) -> None:
        for at in T.unroll(self.sums.shape[0]):
            self.sums[at] = 0

    @T.inline
    def _split_scales(self, group: Group) -> None:
        for eight in T.unroll(2):
            scale = group.scale(eight)
            self.powers[eight] = self.widening.power(scale)
            self.rests[eight] = self.widening.rest(scale)


@T.meta_class
class WarpSums(_Sums):
    """By mma.sync, so x passes through registers too. The terms may come in any order, and lanes load whole vectors."""

    def __init__(self, widening: Widening, height: int, name: str) -> None:
        super().__init__(widening, height, name=name)
        #: The eights of x that are multiplied together or not at all. A lone sum would wait for itself.
        self.together = min(self.eights, 2)
        self.loaded = T.alloc_local((_WORDS,), "uint32")
        self.rows = T.alloc_local((2 * _WORDS,), "uint32")
        self.unscaled = T.alloc_local((self.together * 4,), "float32")

    def _own_depth(self, half: Expr) -> Expr:
        """Where a lane's 16 terms of half a group start. In this order, no two lanes of a load meet in a bank."""
        t = T.get_thread_binding() % 4
        return (2 * t + (half ^ t // 2)) * VECTOR_BYTES

    @T.inline
    def _widen(self, group: Group) -> None:
        """Each word of FP8 values is one instruction's share."""
        g = T.get_thread_binding() % WARP // 4
        for half in T.unroll(2):
            for eight in T.unroll(2):
                self.loaded[span(0, _WORDS)] = T.lds128(group.weight(eight * EIGHT + g, self._own_depth(half)))
                for word in T.unroll(_WORDS):
                    for pair in T.unroll(2):
                        at = (half * _WORDS + word) * 4 + 2 * pair + eight
                        self.weights[at] = self.widening.pair(self.loaded[word], pair, self.powers[eight])

    @T.inline
    def _add_eights(self, x: Elements, first: Expr) -> None:
        g, dtype = T.get_thread_binding() % WARP // 4, self.widening.dtype
        for at in T.unroll(self.unscaled.shape[0]):
            self.unscaled[at] = 0
        for half in T.unroll(2):
            for each in T.unroll(self.together):
                for vector in T.unroll(2):
                    row, depth = (first + each) * EIGHT + g, self._own_depth(half) + vector * VECTOR
                    self.rows[span(vector * _WORDS, _WORDS)] = T.lds128(x(row, depth))
                for word in T.unroll(_WORDS):
                    at = (half * _WORDS + word) * 4
                    warp_multiply_add(dtype, self.weights, at, self.rows, 2 * word, self.unscaled, each * 4)
        for at in T.unroll(self.unscaled.shape[0]):
            self.sums[first * 4 + at] += self.rests[at // 2 % 2] * self.unscaled[at]

    @T.inline
    def add(self, group: Group, x: Elements, live_rows: Expr | None = None) -> None:
        """With `live_rows`, which is at least 1, it may leave out the rows of x from there on."""
        self._split_scales(group)
        self._widen(group)
        for piece in T.unroll(self.eights // self.together):
            if live_rows is None or piece == 0 or piece * self.together * EIGHT < live_rows:
                self._add_eights(x, piece * self.together)


@T.meta_class
class WarpgroupSums(_Sums):
    """By WGMMA, which reads x once for four warps. It keeps the terms in order, so lanes load only two at a time."""

    def __init__(self, widening: Widening, height: int, name: str) -> None:
        super().__init__(widening, height, name=name)
        self.loaded = T.alloc_local((2,), FP8)
        self.unscaled = T.alloc_local(self.sums.shape, "float32")

    @T.inline
    def _widen(self, group: Group) -> None:
        g, t = T.get_thread_binding() % WARP // 4, T.get_thread_binding() % 4
        for at in T.unroll(self.weights.shape[0]):
            for each in T.vectorized(2):
                self.loaded[each] = group.weight(at % 2 * EIGHT + g, at // 2 * EIGHT + 2 * t + each)
            word = T.cast(T.reinterpret(self.loaded[T.Ramp(0, 1, 2)], "uint16"), "uint32")
            self.weights[at] = self.widening.pair(word, 0, self.powers[at % 2])

    @T.inline
    def add(self, group: Group, x: Operand, stage: Expr) -> None:
        """A stage of x is one group deep."""
        self._split_scales(group)
        self._widen(group)
        multiply_held(self.weights, x, stage, self.unscaled)
        T.wait_wgmma(0)
        T.warpgroup_fence_operand(self.unscaled)
        for at in T.unroll(self.sums.shape[0]):
            self.sums[at] += self.rests[at // 2 % 2] * self.unscaled[at]
