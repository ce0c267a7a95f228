"""Storing the fitted kernel's tiles. A warp holds 16 columns of every row, so a warpgroup transposes them together."""

import tilelang.language as T
from tvm.ir import Op

from kernelforge.frontend.dsl import Buffer, Expr
from kernelforge.ops.by_hand import far, quickly_gated
from kernelforge.ops.grouped_gemm.problem import Product, Tile
from kernelforge.ops.hardware import SLAB, VECTOR, WARP
from kernelforge.ops.stores import store_vector
from kernelforge.ops.wgmma import WARPGROUP

#: A thread's sums are of two rows of the weights that are this far apart.
GATE_ROWS = 8
_PIECE = 32  # rows


@T.meta_class
class TransposedEpilogue:
    """A finished tile, rounded and held in registers, which goes out through shared memory 32 rows at a time.

    Of each 8 rows, lane 4g + t has the sums (2t, g), (2t + 1, g), (2t, g + 8) and (2t + 1, g + 8).
    """

    def __init__(self, p: Product, c: Buffer, warp: Expr, block_m: int, block_n: int, name: str = "out") -> None:
        self.p, self.c, self.pieces = p, c, block_m // _PIECE
        self.warpgroup, self.warp = warp // 4, warp % 4
        #: The squares of 8 by 8 that lie side by side in a warp's part of the result, and a warpgroup's columns.
        self.across = 1 if p.is_gated else 2
        self.columns = SLAB // 2 * self.across
        self.is_staged = c.dtype == p.dtype
        if self.is_staged:
            self.pairs = T.alloc_local((block_m // 8 * self.across,), "int32")
            # The padding makes rows start in different banks.
            self.staging = T.alloc_shared((block_n // SLAB, 2, _PIECE, self.columns + VECTOR), p.dtype)
            self.turn, self.stored, self.rows, self.top, self.left = (T.alloc_var("int32", init=0) for _ in range(5))

    def _rounded_pair(self, sums: Buffer, square: Expr) -> Expr:
        if self.p.is_gated:
            pair = T.Shuffle([quickly_gated(sums[4 * square + at], sums[4 * square + 2 + at]) for at in (0, 1)], [0, 1])
        else:
            pair = sums[T.Ramp(2 * square, 1, 2)]
        return T.reinterpret(T.cast(pair, f"{self.p.dtype}x2"), "int32")

    @T.inline
    def take(self, sums: Buffer, tile: Tile) -> None:
        """Round a tile's sums, which frees their registers for the next tile."""
        if self.is_staged:
            self.stored[0] = 0
            self.rows[0] = tile.bottom - tile.top
            self.top[0] = tile.top
            self.left[0] = tile.left + self.warpgroup * self.columns
            for piece in T.unroll(self.pieces):
                if piece * _PIECE < self.rows[0]:
                    for at in T.unroll(4 * self.across):
                        self.pairs[piece * 4 * self.across + at] = self._rounded_pair(
                            sums, piece * 4 * self.across + at
                        )
        else:
            self._store_unrounded(sums, tile)

    @T.inline
    def _store_unrounded(self, sums: Buffer, tile: Tile) -> None:
        lane = T.get_thread_binding() % WARP
        top = T.alloc_var("int32", tile.top + lane % 4 * 2)
        left = T.alloc_var("int32", tile.left + self.warpgroup * SLAB + self.warp * 16 + lane // 4)
        for at in T.unroll(sums.shape[0]):
            row, column = top + at // 4 * 8 + at % 2, left + at % 4 // 2 * 8
            if row < tile.bottom and column < self.p.width:
                self.c[far((row, column))] = sums[at]

    @T.inline
    def store_some(self) -> None:
        if self.is_staged:
            if self.stored[0] * _PIECE < self.rows[0]:
                self._store_piece()

    @T.inline
    def store_rest(self) -> None:
        if self.is_staged:
            while self.stored[0] * _PIECE < self.rows[0]:
                self._store_piece()

    def _stage_four_squares(self, piece: Expr, four: Expr) -> Expr:
        lane = T.get_thread_binding() % WARP
        square = four * 4 + lane // 8
        row, column = square // self.across * 8 + lane % 8, (self.warp * self.across + square % self.across) * 8
        address = T.access_ptr(self.staging[self.warpgroup, self.turn[0], row, column], "w", VECTOR)
        values = (self.pairs[(piece * self.across + four) * 4 + at] for at in range(4))
        return T.call_intrin("handle", Op.get("tl.ptx_stmatrix"), 1, 4, address, *values, "m8n8")

    @T.inline
    def _store_piece(self) -> None:
        """Two buffers take turns. A warp that has passed the barrier knows that all have read the other one."""
        # Registers cannot be indexed at run time, so each piece has a branch.
        for piece in T.unroll(self.pieces):
            if self.stored[0] == piece:
                for four in T.unroll(self.across):
                    self._stage_four_squares(piece, four)
        if self.warpgroup == 0:
            T.sync_threads(1, WARPGROUP)
        else:
            T.sync_threads(2, WARPGROUP)
        held = T.alloc_local((VECTOR,), self.p.dtype)
        for part in T.unroll(self.across):
            place = (part * WARPGROUP + T.get_thread_binding() % WARPGROUP) * VECTOR
            row, column = self.stored[0] * _PIECE + place // self.columns, self.left[0] + place % self.columns
            for at in T.vectorized(VECTOR):
                held[at] = self.staging[self.warpgroup, self.turn[0], place // self.columns, place % self.columns + at]
            if row < self.rows[0] and column < self.p.width:
                store_vector(self.c, far((self.top[0] + row, column)), held, (0,), VECTOR)
        self.turn[0] ^= 1
        self.stored[0] += 1
