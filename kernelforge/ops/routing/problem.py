"""What the GPU's and the CPU's kernels share: the tensors, and the integers by which experts are ranked."""

from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.frontend.dsl import Expr, size, strided

if TYPE_CHECKING:
    from kernelforge.plugin import Key

#: The low bits of a float32 that are 0 if it came from either 16-bit dtype.
_SPARE_BITS = 13
_SIGN = 1 << 31


class Problem:
    """The sizes and tensor parameters of a family.

    An expert's rank is an unsigned integer: its logit in the high bits, and its id, inverted, in the low ones. So the
    ranks of a row all differ, the largest is the first choice, and 0 is below them all.
    """

    def __init__(self, family: "Key", *, any_strides: bool) -> None:
        self.dtype, self.tokens = family.dtype, size("tokens")
        self.experts, self.top_k = family.size("experts"), family.size("top_k")
        self.logits = strided("logits", (self.tokens, self.experts), self.dtype, 2 if any_strides else 1)
        self.weights, self.ids = (T.Tensor((self.tokens, self.top_k), dtype) for dtype in ("float32", "int32"))
        self.is_narrow = self.dtype != "float32" and self.experts <= 1 << _SPARE_BITS
        self.rank_dtype = "uint32" if self.is_narrow else "uint64"
        self._id_mask = T.uint32((1 << (_SPARE_BITS if self.is_narrow else 32)) - 1)

    def rank(self, logit: Expr, expert: Expr) -> Expr:
        """`logit` is a float32 that is not -0.0, and if it is NaN, always the same positive one."""
        bits = T.reinterpret(logit, "uint32")
        # The bits of a negative number grow as it falls, so they are inverted.
        ordered = bits ^ (T.cast(T.reinterpret(logit, "int32") >> 31, "uint32") | T.uint32(_SIGN))
        if self.is_narrow:
            return (ordered | self._id_mask) ^ T.cast(expert, "uint32")
        return joined(ordered, ~T.cast(expert, "uint32"))

    def logit_of(self, rank: Expr) -> Expr:
        ordered = rank if self.is_narrow else high_half(rank)
        bits = T.Select(ordered >= T.uint32(_SIGN), ordered ^ T.uint32(_SIGN), ~ordered)
        return T.reinterpret(bits & ~self._id_mask if self.is_narrow else bits, "float32")

    def id_of(self, rank: Expr) -> Expr:
        return T.cast(~T.cast(rank, "uint32") & self._id_mask, "int32")


def high_half(value: Expr) -> Expr:
    return T.cast(value >> 32, "uint32")


def joined(high: Expr, low: Expr) -> Expr:
    return (T.cast(high, "uint64") << 32) | T.cast(low, "uint64")


def step_to(rank: Expr, last: Expr) -> Expr:
    """What to add to the last choice to reach a rank. The largest step leads to the next choice.

    The difference wraps around, so each rank below `last` has a larger step than any that is already chosen. Before the
    first choice, `last` is 0.
    """
    return rank - last
