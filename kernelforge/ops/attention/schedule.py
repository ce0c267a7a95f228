"""Sharing out the work by lengths that only the device knows.

A tile is 16 tokens of one page. The tiles of all sequences, one after the other, are cut into equal shares, one for
each worker. So a worker may have many short sequences, or a piece of a long one.
"""

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr
from kernelforge.ops.attention.op import TILE
from kernelforge.ops.attention.problem import Problem
from kernelforge.ops.by_hand import far
from kernelforge.ops.hardware import WARP

#: Tokens and tiles are counted in 32 bits.
MOST_TOKENS = 2**30


def tiles_a_page(p: Problem) -> int:
    return -(-p.page_size // TILE)


@T.meta_class
class Schedule:
    """One warp's place in the work. With `guessed`, it may be found before the previous kernel has finished."""

    def __init__(self, p: Problem, table: Buffer, lengths: Buffer, window: Expr, guessed: bool, name: str) -> None:
        self._p, self._table, self._lengths, self._window, self._guessed = p, table, lengths, window, guessed
        self._index = T.alloc_var("int64")
        #: Among all tiles: the size of a share, the next tile of this one, and where it ends.
        self.share, self.at, self.stop = (T.alloc_var("int32") for _ in range(3))
        #: The sequence that holds `at`, and where it starts among all tiles.
        self.sequence, self.start = (T.alloc_var("int32") for _ in range(2))
        #: Of the sequence that was last measured: its range of tokens, the tile of the first, and its count of tiles.
        self.begin, self.end, self.first, self.tiles = (T.alloc_var("int32") for _ in range(4))

    def _read(self, tensor: Buffer, *index: Expr) -> Expr:
        value = T.atomic_load(tensor[far(index)], "relaxed") if self._guessed else tensor[far(index)]
        return T.cast(value, "int64")

    def _tile_of(self, token: Expr) -> Expr:
        size = self._p.page_size
        return T.truncdiv(token, size) * tiles_a_page(self._p) + T.truncdiv(T.truncmod(token, size), TILE)

    def place_of(self, tile: Expr) -> tuple[Expr, Expr]:
        """A tile's column in the table, and its first token within that page."""
        return T.truncdiv(tile, tiles_a_page(self._p)), T.truncmod(tile, tiles_a_page(self._p)) * TILE

    @property
    def next_tile(self) -> Expr:
        """`at`, as a tile of its sequence."""
        return self.first[0] + self.at[0] - self.start[0]

    @property
    def run(self) -> Expr:
        """How many tiles of the sequence this share has."""
        return T.min(self.start[0] + self.tiles[0], self.stop[0]) - self.at[0]

    @T.inline
    def measure(self, sequence: Expr) -> None:
        """An empty sequence has one tile, so that some worker writes its zeros."""
        self._index[0] = self._read(self._lengths, sequence)
        self.end[0] = T.cast(self._p.end(self._index[0]), "int32")
        self.begin[0] = self._p.begin(self.end[0], self._window)
        self.first[0] = self._tile_of(self.begin[0])
        self.tiles[0] = self._tile_of(T.max(self.end[0] - 1, 0)) - self.first[0] + 1

    @T.inline
    def look_up(self, page: Buffer, rows: Buffer, step: Expr) -> None:
        """The page of the run's tile of that number, and a bit for each of its tokens that the sequence attends to."""
        column, offset = self.place_of(self.next_tile + step)
        page[0] = 0
        rows[0] = 0
        if step < self.run and self.end[0] > 0:
            self._index[0] = self._read(self._table, self.sequence[0], column)
            if self._p.has_page(self._index[0]):
                page[0] = T.cast(self._index[0], "int32")
                token = column * self._p.page_size + offset
                beyond = T.min(T.min(self.end[0] - token, self._p.page_size - offset), TILE)
                rows[0] = (1 << beyond) - (1 << T.max(self.begin[0] - token, 0))

    @T.inline
    def find_share(self, worker: Expr, workers: Expr) -> None:
        lane, batch = T.get_thread_binding() % WARP, T.cast(self._p.batch, "int32")
        each = T.alloc_var("int32", T.ceildiv(batch, WARP))
        own = T.alloc_var("int32", 0)
        for number in T.unroll(each, unroll_factor=1):
            self.sequence[0] = lane * each + number
            if self.sequence[0] < batch:
                self.measure(self.sequence[0])
                own += self.tiles[0]
        through = T.alloc_var("int32", own)
        shuffled = T.alloc_var("int32")
        for level in T.unroll(5):
            shuffled = T.shfl_up(through, 1 << level)
            if lane >= 1 << level:
                through += shuffled
        shuffled = T.shfl_sync(through, WARP - 1)
        self.share[0] = T.truncdiv(shuffled + workers - 1, workers)
        self.at[0] = worker * self.share[0]
        self.stop[0] = T.min(self.at[0] + self.share[0], shuffled)
        # The lanes whose sequences all come before this share.
        shuffled = T.cast(T.popcount(T.ballot(through <= self.at[0])), "int32")
        self.start[0] = T.shfl_sync(through - own, shuffled)
        self.sequence[0] = T.min(shuffled * each, batch - 1)
        self.measure(self.sequence[0])
        for _ in T.unroll(each - 1, unroll_factor=1):
            if self.start[0] + self.tiles[0] <= self.at[0] and self.sequence[0] + 1 < batch:
                self.start[0] += self.tiles[0]
                self.sequence[0] += 1
                self.measure(self.sequence[0])

    @T.inline
    def next_sequence(self) -> None:
        self.start[0] += self.tiles[0]
        self.at[0] = self.start[0]
        if self.at[0] < self.stop[0]:
            self.sequence[0] += 1
            self.measure(self.sequence[0])
