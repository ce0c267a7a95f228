"""How a GPU's threads share the rotation of a head, for every op that rotates."""

from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr, wide
from kernelforge.ops.rope.problem import Index, Problem
from kernelforge.ops.vectors import vectors_a_line

if TYPE_CHECKING:
    from kernelforge.plugin import Kernel


class Rotation(Problem):
    """How a head is cut into parts. A part is two vectors of `lanes` elements, which hold `lanes` whole pairs."""

    def __init__(self, kernel: "Kernel") -> None:
        super().__init__(kernel)
        self.lanes = dict(kernel.config.knobs)["lanes"]
        self.parts = self.half // self.lanes
        self.per_line = vectors_a_line(self.dtype, self.lanes)

    def start(self, part: Expr, vector: Expr) -> Expr:
        """Where a vector starts in its head. Both pairings take one from each half, so that a warp's loads coalesce."""
        if self.lanes == 1 and not self.is_neox:
            return 2 * part + vector
        return vector * self.half + part * self.lanes

    def pair(self, number: Expr) -> Index:
        """Where the two elements of a pair are among the 2 * lanes of a part."""
        return (number, self.lanes + number) if self.is_neox else (2 * number, 2 * number + 1)

    def registers(self, steps: int) -> tuple[Buffer, Buffer]:
        """For a part of `steps` heads, and for the cosines and sines of its pairs."""
        return T.alloc_local((steps, 2 * self.lanes), self.dtype), T.alloc_local((2, self.lanes), self.table_dtype)


@T.macro
def prefetch_angles(r: Rotation, table: Buffer, position: Expr, part: Expr) -> None:
    if part % (r.per_line // 2) == 0:
        for kind in T.unroll(2):
            T.prefetch_l2(table[position, kind * r.half + part * r.lanes])


@T.macro
def load_angles(r: Rotation, angles: Buffer, table: Buffer, position: Expr, part: Expr, at: Index = ()) -> None:
    """Into `angles[at]`, which is [2, lanes]: the cosines and the sines of a part's pairs."""
    for kind in T.unroll(2):
        if r.is_neox or r.lanes == 1:
            for lane in T.vectorized(r.lanes):
                angles[(*at, kind, lane)] = table[position, kind * r.half + part * r.lanes + lane]
        else:
            run = r.lanes // 2
            for vector in T.unroll(2):
                for lane in T.vectorized(run):
                    first = kind * r.half + vector * (r.half // 2) + part * run
                    angles[(*at, kind, vector * run + lane)] = table[position, first + lane]


@T.macro
def rotate(r: Rotation, cells: Buffer, step: Expr, angles: Buffer, at: Index = ()) -> None:
    """Rotate the part in `cells[step]` by `angles[at]`."""
    turned = T.alloc_local((2,), "float32")
    for number in T.unroll(r.lanes):
        u, v = r.pair(number)
        cos, sin = (*at, 0, number), (*at, 1, number)
        turned[0] = wide(cells[step, u]) * wide(angles[cos]) - wide(cells[step, v]) * wide(angles[sin])
        turned[1] = wide(cells[step, v]) * wide(angles[cos]) + wide(cells[step, u]) * wide(angles[sin])
        cells[step, u] = T.cast(turned[0], cells.dtype)
        cells[step, v] = T.cast(turned[1], cells.dtype)
