"""TileLang helpers for FP8 values. Each of them is exactly a float16 and a bfloat16, so widening one loses nothing.

A value has a sign, 4 bits of exponent with a bias of 7, and 3 of mantissa. With those 7 bits all set, it is NaN.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr, strided, wide
from kernelforge.ops.by_hand import Index, far
from kernelforge.ops.hardware import FP8, FP8_CAPABILITY, GROUP, WARP

if TYPE_CHECKING:
    from kernelforge.plugin import Target


def declared(target: "Target") -> str:
    """The dtype of an FP8 parameter. TileLang's C target has no FP8, and takes the bytes."""
    return FP8 if target.is_cuda else "uint8"


def scales_of(name: str, *shape: Expr) -> Buffer:
    """The parameter that holds the scales of a weight of this shape."""
    *leading, rows, depth = shape
    return strided(name, (*leading, -(-rows // GROUP), depth // GROUP), "float32", len(shape))


def block_of(*index: Expr) -> Index:
    """Where the scale of a weight's element is."""
    *leading, row, depth = index
    return far((*leading, T.truncdiv(row, GROUP), T.truncdiv(depth, GROUP)))


def wide_byte(byte: Expr) -> Expr:
    """As a float32, on `cpu`. No step has a subnormal number, which the processor may be set to take for 0."""
    bits = T.cast(byte, "uint32")
    unsigned = bits & 0x7F
    normal = T.reinterpret(T.Select(unsigned == 0x7F, T.uint32(0x7FC00000), (unsigned << 20) + (120 << 23)), "float32")
    magnitude = T.Select(unsigned < 8, T.cast(unsigned, "float32") * T.float32(2**-9), normal)
    return magnitude * (1 - T.cast(bits >> 7 << 1, "float32"))


def weight_at(weight: Buffer, scales: Buffer | None, *index: Expr) -> Expr:
    """A weight's element as a float32, on `cpu`. Without scales, the weight is not in FP8."""
    if scales is None:
        return wide(weight[far(index)])
    return wide_byte(weight[far(index)]) * scales[block_of(*index)]


class Widening(NamedTuple):
    """How a GPU turns FP8 values into the 16-bit operands of its tensor cores.

    Times a bfloat16, a bare FP8 value could leave float32's range where the scaled one does not. So it takes its
    scale's power of two as it is widened, which is exact, and the sums take the rest. A float16 has no such range.
    """

    dtype: str
    has_instruction: bool

    @staticmethod
    def on(target: "Target", dtype: str) -> "Widening":
        return Widening(dtype, target.capability >= FP8_CAPABILITY)

    def _exponent(self, scale: Expr) -> Expr:
        """A scale's bits of exponent, held to where every FP8 value times that power of two is a normal bfloat16."""
        bits = T.reinterpret(scale, "uint32") & T.uint32(0xFF << 23)
        return T.min(T.max(bits, T.uint32((127 - 117) << 23)), T.uint32((127 + 119) << 23))

    def power(self, scale: Expr) -> Expr:
        """The part of a scale that `pair` takes, as two bfloat16 in a word."""
        return T.call_pure_extern("uint32", "__byte_perm", self._exponent(scale), 0, 0x3232)

    def rest(self, scale: Expr) -> Expr:
        """The part of a scale that the sums must be multiplied by."""
        if self.dtype == "float16":
            return scale
        return scale * T.reinterpret(T.uint32((2 * 127) << 23) - self._exponent(scale), "float32")

    def _as_float16(self, word: Expr, half: Expr) -> Expr:
        two = word >> T.cast(16 * half, "uint32")
        if self.has_instruction:
            return T.cast(T.reinterpret(T.cast(two, "uint16"), f"{FP8}x2"), "float16x2")
        spread = (two & 0xFF) << 8 | (two & 0xFF00) << 16
        signs = T.uint32(0x80008000)
        unsigned = spread & ~signs
        # Only NaN carries into the top bit, which then completes float16's exponent. The bias differs by 8.
        bits = spread & signs | (unsigned | (unsigned + 0x01000100) & signs) >> 1
        return T.reinterpret(bits, "float16x2") * T.Broadcast(T.float16(2**8), 2)

    def pair(self, word: Expr, half: Expr, power: Expr) -> Expr:
        """The first or the second two of a word's four values, as a word."""
        halves = self._as_float16(word, half)
        if self.dtype == "float16":
            return T.reinterpret(halves, "uint32")
        # Hopper's conversion from float16 to bfloat16 is a slow one. A float32's upper half needs no rounding here.
        both = T.reinterpret(T.cast(halves, "float32x2"), "uint32x2")
        low, high = (T.Shuffle([both], [at]) for at in (0, 1))
        bare = T.call_pure_extern("uint32", "__byte_perm", low, high, 0x7632)
        return T.reinterpret(T.reinterpret(bare, "bfloat16x2") * T.reinterpret(power, "bfloat16x2"), "uint32")


@T.meta_class
class HeldScales:
    """A weight's scales for a warp's steps along k. Each lane holds those of one step, so one load serves 32."""

    def __init__(self, count: int, name: str) -> None:
        self.held = T.alloc_local((count,), "float32")

    @T.inline
    def fetch(self, step: Expr, scale: Callable[[Expr, Expr], Expr]) -> None:
        """Call this at every step. `scale` reads one of a step's scales, and is also asked for steps past the last."""
        if step % WARP == 0:
            for which in T.unroll(self.held.shape[0]):
                self.held[which] = scale(which, step + T.get_thread_binding() % WARP)

    def at(self, step: Expr, which: Expr) -> Expr:
        return T.shfl_sync(self.held[which], step % WARP)
