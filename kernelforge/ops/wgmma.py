"""Hopper's matrix instruction, and the shared memory that it reads.

T.wgmma_gemm would hide the accumulator in a fragment, and TileLang infers wrong layouts for slices of one.
"""

import functools
import math
from collections.abc import Callable, Sequence

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from kernelforge.frontend.dsl import Buffer, Expr
from kernelforge.ops.by_hand import TYPE_NAMES, span
from kernelforge.ops.hardware import LINE, LINE_BYTES, SLAB, VECTOR, VECTOR_BYTES

WARPGROUP = 128
_LINE_VECTORS = LINE_BYTES // VECTOR_BYTES
_SWIZZLE_128 = 1


def _line_of(dtype: str) -> int:
    """The elements in a line."""
    return int(LINE_BYTES // T.dtype(dtype).bytes)


def alloc_lines(shape: tuple[int, ...], dtype: str) -> Buffer:
    lines = T.alloc_shared((*shape, _line_of(dtype)), dtype)
    T.annotate_layout({lines: make_swizzled_layout(lines)})
    return lines


@T.meta_class
class Operand:
    """Stages of a tile that is `size` by `depth`. A line runs along the axis that is contiguous in the tensor.

    A tile that is longer than a line on that axis is a row of panels, one after the other. TileLang swizzles every
    access, unless it is filled `by_hand`, through `swizzled`. With `panel`, a panel's lines have that shape.
    """

    def __init__(
        self,
        dtype: str,
        stages: int,
        size: int,
        depth: int,
        along_depth: bool,
        name: str,
        *,
        by_hand: bool = False,
        panel: tuple[int, ...] = (),
    ) -> None:
        self.dtype, self.size, self.depth, self.along_depth = dtype, size, depth, along_depth
        self.panel_lines = size if along_depth else depth
        self.by_hand, self.panel = by_hand, panel
        #: The elements in a line, and in a vector.
        self.line, self.vector = _line_of(dtype), _line_of(dtype) // _LINE_VECTORS
        self.stage_lines = size * depth // self.line
        self.vectors = stages * self.stage_lines * _LINE_VECTORS
        count = stages * self.stage_lines
        shape = (count // self.panel_lines, *panel) if panel else (count,)
        self.lines = T.alloc_shared((count, self.line), dtype) if by_hand else alloc_lines(shape, dtype)
        self.descriptor = T.alloc_wgmma_desc()

    def _line(self, stage: Expr, at: Expr, depth: Expr) -> Expr:
        along, across = (depth, at) if self.along_depth else (at, depth)
        return stage * self.stage_lines + along // self.line * self.panel_lines + across

    def box_shape(self, size: int) -> tuple[int, int]:
        """The size and depth of one TMA copy, which stays within a panel."""
        return (size, self.line) if self.along_depth else (self.line, self.depth)

    def box(self, stage: Expr, at: Expr, depth: Expr, elements: int) -> Buffer:
        return self.lines[span(self._line(stage, at, depth), elements // self.line), :]

    def swizzled(self, stage: Expr, at: Expr, vector: Expr) -> Expr:
        """Where a vector of a row's first line is, counted in vectors."""
        return (stage * self.stage_lines + at) * _LINE_VECTORS + (vector ^ at % 8)

    def vector_at(self, stage: Expr, at: Expr, depth: Expr, first: Expr) -> Expr:
        """A vector's first element, for threads that read the tile themselves. Its lines must run along the depth.

        `depth` is counted from `first`, where a panel starts. TileLang's swizzle takes a remainder of every line that
        it cannot bound, which costs a register for each address. So `stage` and `at` should be remainders themselves.
        """
        panel, column = first // self.line + depth // self.line, depth % self.line
        line = stage * self.stage_lines + panel * self.panel_lines + at
        if self.by_hand:
            return self.lines[line, (column // self.vector ^ at % 8) * self.vector]
        if self.panel:
            place = (at // math.prod(self.panel[axis + 1 :]) % size for axis, size in enumerate(self.panel))
            return self.lines[(stage * (self.depth // self.line) + panel, *place, column)]
        return self.lines[line, column]

    @T.inline
    def describe(self) -> None:
        """Set the descriptor, once. Set in a loop, each of its bit fields would take a register of its own."""
        # The strides count 16 bytes: from a panel to the next, and from eight lines to the next eight.
        panels = 1 if self.along_depth else self.panel_lines * _LINE_VECTORS
        eights = 8 * _LINE_VECTORS
        T.initialize_wgmma_descriptor(self.descriptor, self.lines.access_ptr("r"), _SWIZZLE_128, panels, eights)

    def offset(self, stage: Expr, at: Expr, depth: Expr) -> Expr:
        """How far a place is from the descriptor's, in units of 16 bytes."""
        within = depth % self.line // self.vector if self.along_depth else 0
        return self._line(stage, at, depth) * _LINE_VECTORS + within

    @T.inline
    def zero_outside(self, stage: Expr, begin: Expr, end: Expr, threads: int) -> None:
        """Zero the depths before `begin` and from `end` on, in a 16-bit tile."""
        thread = T.get_thread_binding()
        column = thread % (LINE // VECTOR) * VECTOR
        at_once = threads // (LINE // VECTOR)
        held = T.alloc_local((VECTOR,), self.dtype)
        for part in T.serial(-(-self.stage_lines // at_once)):
            line = part * at_once + thread // (LINE // VECTOR)
            depth = line // self.panel_lines * LINE + column if self.along_depth else line % self.panel_lines
            if line < self.stage_lines:
                if depth + (VECTOR if self.along_depth else 1) <= begin or depth >= end:
                    for lane in T.vectorized(VECTOR):
                        self.lines[stage * self.stage_lines + line, column + lane] = 0
                elif self.along_depth and (depth < begin or depth + VECTOR > end):
                    for lane in T.vectorized(VECTOR):
                        held[lane] = self.lines[stage * self.stage_lines + line, column + lane]
                    for lane in T.unroll(VECTOR):
                        if depth + lane < begin or depth + lane >= end:
                            held[lane] = 0
                    for lane in T.vectorized(VECTOR):
                        self.lines[stage * self.stage_lines + line, column + lane] = held[lane]


@T.meta_class
class Place:
    """Where a thread is in a ring of stages: the stage, the parity of its turn round the ring, and the stage before."""

    def __init__(self, stages: int, name: str) -> None:
        self.stages = stages
        self.stage, self.phase, self.previous = (T.alloc_var("int32", init=0) for _ in range(3))

    @T.inline
    def advance(self) -> None:
        self.previous[0] = self.stage[0]
        self.stage[0] += 1
        if self.stage[0] == self.stages:
            self.stage[0] = 0
            self.phase[0] ^= 1


@T.macro
def _issue(
    a: Operand, b: Operand, stage: Expr, slab: Expr, sums: Buffer, keep: Expr, size: int, first: Expr = 0
) -> None:
    """It takes `size` rows of b, from the row `first` on."""
    depth = 2 * a.vector  # of one instruction
    T.warpgroup_arrive()
    for part in T.unroll(a.depth // depth):
        T.ptx_wgmma_ss(
            "float32",
            f"m{SLAB}n{size}k{depth}",
            a.along_depth,
            b.along_depth,
            TYPE_NAMES[a.dtype],
            TYPE_NAMES[b.dtype],
            "fp32",
            a.descriptor.data,
            a.offset(stage, slab * SLAB, part * depth),
            b.descriptor.data,
            b.offset(stage, first, part * depth),
            sums.data,
            0,
            T.Select(part > 0 or keep, 1, 0),
            1,
            1,
        )
    T.warpgroup_commit_batch()


@T.macro
def multiply_add(a: Operand, b: Operand, stage: Expr, slab: Expr, sums: Buffer, keep: Expr) -> None:
    """Start adding a stage's product to a warpgroup's `sums`, or without `keep` replacing them."""
    T.warpgroup_fence_operand(sums)
    _issue(a, b, stage, slab, sums, keep, b.size)
    T.warpgroup_fence_operand(sums)


@T.macro
def multiply_part(a: Operand, b: Operand, stage: Expr, slab: Expr, first: Expr, sums: Buffer) -> None:
    """Start replacing `sums` by a stage's product with as many rows of b as they hold, from the row `first` on."""
    T.warpgroup_fence_operand(sums)
    _issue(a, b, stage, slab, sums, False, 2 * int(sums.shape[0]), first)
    T.warpgroup_fence_operand(sums)


@T.macro
def multiply_held(held: Buffer, b: Operand, stage: Expr, sums: Buffer) -> None:
    """Start replacing `sums` by a stage's product with an operand in registers, which lies there as for mma.sync."""
    depth = 2 * b.vector  # of one instruction
    T.warpgroup_fence_operand(held)
    T.warpgroup_fence_operand(sums)
    T.warpgroup_arrive()
    for part in T.unroll(b.depth // depth):
        T.ptx_wgmma_rs(
            "float32",
            f"m{SLAB}n{b.size}k{depth}",
            b.along_depth,
            TYPE_NAMES[b.dtype],
            TYPE_NAMES[b.dtype],
            "fp32",
            held.data,
            4 * part,
            b.descriptor.data,
            b.offset(stage, 0, part * depth),
            sums.data,
            0,
            T.Select(part > 0, 1, 0),
            1,
            1,
        )
    T.warpgroup_commit_batch()


def _with_least_size(issue: Callable[[int], None], needed: Expr, sizes: Sequence[int]) -> None:
    """Branches that bisect the sizes. This is no macro, since one that calls itself loses track of its names."""
    if len(sizes) == 1:
        issue(sizes[0])
        return
    half = len(sizes) // 2
    with T.If(needed <= sizes[half - 1]):
        with T.Then():
            _with_least_size(issue, needed, sizes[:half])
        with T.Else():
            _with_least_size(issue, needed, sizes[half:])


@T.macro
def multiply_add_some(
    a: Operand, b: Operand, stage: Expr, slab: Expr, sums: Buffer, keep: Expr, needed: Expr, multiple: int
) -> None:
    """As `multiply_add`, with only the `needed` first rows of b, rounded up to a multiple."""
    T.warpgroup_fence_operand(sums)
    sizes = [multiple * (1 + each) for each in range(b.size // multiple)]
    _with_least_size(functools.partial(_issue, a, b, stage, slab, sums, keep), needed, sizes)
    T.warpgroup_fence_operand(sums)
