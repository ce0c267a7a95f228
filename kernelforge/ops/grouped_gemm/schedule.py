"""Finding a block's tiles from `ends`, on the device, with no memory but a warp's registers."""

from collections.abc import Callable
from typing import NamedTuple

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr
from kernelforge.ops.grouped_gemm.problem import Product, Tile
from kernelforge.ops.hardware import SLAB, WARP


class Tiling(NamedTuple):
    """Tiles are numbered by group, then by band of rows, then by column, then by row.

    So the tiles in flight at one time cover a near square, and share their operands through L2.
    """

    problem: Product
    height: Expr  # in whole slabs
    width: int
    #: The rows that are multiplied together or not at all.
    slab: int = SLAB
    #: How many tiles high a band is.
    band: int = 16

    @property
    def columns(self) -> int:
        return -(-self.problem.width // self.width)

    def most_tiles(self) -> Expr:
        p = self.problem
        if p.sums_rows:
            return p.groups * -(-p.height // self.height) * self.columns
        return (p.rows // self.height + T.min(p.rows, p.groups)) * self.columns

    def down(self, rows: Expr) -> Expr:
        """How many tiles high a group is."""
        return T.ceildiv(self.problem.height if self.problem.sums_rows else rows, self.height)


@T.macro
def add_lower_lanes(total: T.Ref) -> None:
    """Turn each lane's number into the sum of its own and those of the lanes below."""
    for level in T.unroll(5):
        lower = T.shfl_up(total, 1 << level)
        total += T.Select(T.get_thread_binding() % WARP >= 1 << level, lower, 0)


@T.macro
def least_height(tiling: Tiling, ends: Buffer, blocks: Expr) -> Expr:
    """The height at which the tiles are lowest, and still take no more turns of the blocks than at `tiling`'s.

    A last turn that would leave blocks idle so gives them a share. It matters only for few turns, and so few groups.
    """
    p = tiling.problem
    if p.groups > WARP:
        return tiling.height
    lane = T.get_thread_binding() % WARP
    end = T.alloc_var("int32", T.min(T.max(ends[T.cast(T.min(lane, p.groups - 1), "int64")], 0), p.rows))
    before = T.shfl_up(end, 1)
    rows = T.alloc_var("int32", T.max(end - T.Select(lane == 0, 0, before), 0))
    tiles = T.alloc_var("int32", T.warp_reduce_sum(tiling.down(rows)) * tiling.columns)
    room = T.alloc_var("int32", T.ceildiv(tiles, blocks) * blocks)
    height = T.alloc_var("int32", tiling.height)
    for less in T.unroll(1, tiling.height // tiling.slab // 4 + 1):
        lower = tiling._replace(height=tiling.height - less * tiling.slab)
        tiles = T.warp_reduce_sum(lower.down(rows)) * tiling.columns
        if tiles <= room:
            height = lower.height
    return height


@T.macro
def for_each_tile(tiling: Tiling, ends: Buffer, first: Expr, stride: Expr, body: Callable[[Tile], None]) -> None:
    """Run `body` on the tiles numbered `first`, `first + stride` and so on. Whole warps must call this.

    Each lane holds one group, 32 groups at a time. An end counts as at least the one before it and at most the number
    of rows, so groups never overlap or leave the tensors.
    """
    p = tiling.problem
    lane = T.get_thread_binding() % WARP
    # TileLang pastes a plain name's expression into each use of it, which compounds. A variable stops that.
    index = T.alloc_var("int32")
    reached = T.alloc_var("int32")
    end = T.alloc_var("int32")
    tiles_upto = T.alloc_var("int32")
    place = T.alloc_var("int32")
    down = T.alloc_var("int32")
    row = T.alloc_var("int32")
    column = T.alloc_var("int32")
    each = T.alloc_var("int32")
    top = T.alloc_var("int32")
    bottom = T.alloc_var("int32")
    index = first
    reached = 0
    for chunk in T.serial(-(-p.groups // WARP)):
        mine = chunk * WARP + lane
        end = T.min(T.max(ends[T.cast(T.min(mine, p.groups - 1), "int64")], reached), p.rows)
        for level in T.unroll(5):
            end = T.max(end, T.shfl_up(end, 1 << level))
        before = T.shfl_up(end, 1)
        start = T.Select(lane == 0, reached, before)
        reached = T.shfl_sync(end, WARP - 1)

        tiles = T.Select(mine < p.groups, tiling.down(end - start) * tiling.columns, 0)
        tiles_upto = tiles
        add_lower_lanes(tiles_upto)
        total = T.shfl_sync(tiles_upto, WARP - 1)

        while index < total:
            owner = T.cast(T.popcount(T.cast(T.ballot(tiles_upto <= index), "uint32")), "int32")
            its_start = T.shfl_sync(start, owner)
            its_end = T.shfl_sync(end, owner)
            place = index - T.shfl_sync(tiles_upto - tiles, owner)
            down = tiling.down(its_end - its_start)
            row = T.truncdiv(place, tiling.band * tiling.columns) * tiling.band
            place -= row * tiling.columns
            column = T.truncdiv(place, T.min(tiling.band, down - row))
            row += place - column * T.min(tiling.band, down - row)
            if p.sums_rows:
                top = row * tiling.height
                bottom = T.min(top + tiling.height, p.height)
                body(Tile(chunk * WARP + owner, top, bottom, column * tiling.width, its_start, its_end))
            else:
                # Tiles share the group's slabs out evenly, so that blocks have like amounts of work.
                slabs = T.ceildiv(its_end - its_start, tiling.slab)
                each = T.truncdiv(slabs, down)
                top = its_start + (row * each + T.min(row, slabs - each * down)) * tiling.slab
                bottom = T.min(top + (each + T.Select(row < slabs - each * down, 1, 0)) * tiling.slab, its_end)
                body(Tile(chunk * WARP + owner, top, bottom, column * tiling.width, 0, p.depth))
            index += stride
        index -= total
