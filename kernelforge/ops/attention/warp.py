"""One warp's attention over a run of tiles, for up to 16 query heads of one key head. It waits for no other warp."""

import math
import operator

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr, wide
from kernelforge.ops.attention.op import TILE
from kernelforge.ops.attention.problem import LOWEST, Problem
from kernelforge.ops.attention.schedule import Schedule
from kernelforge.ops.by_hand import far, warp_multiply_add
from kernelforge.ops.hardware import VECTOR, WARP
from kernelforge.ops.vectors import as_tree, as_vectors, vector_offset

#: The rows of mma.sync.
HEADS_A_WARP = 16
#: Weights are this power of two too large, and so is their total. Otherwise small ones would vanish in float16.
_HEADROOM = {"float16": 14.0, "bfloat16": 0.0}


@T.meta_class
class Attention:
    """Lane 4g + t holds the query heads g and g + 8, and of every 8 tokens or elements those at 2t and 2t + 1.

    Tensor cores take the softmax's weights in 16 bits, which would lose most of a result's last place. So each weight
    goes in as two numbers: its rounding, and what that left out. With up to 8 heads, both fit in one instruction.
    """

    def __init__(self, p: Problem, unit: Expr, warps: int, stages: int, lanes: int, name: str) -> None:
        self._p, self._stages, self._lanes, self._size = p, stages, lanes, p.padded_size
        self._halves = 1 if p.ratio <= 8 else 2
        groups = -(-p.ratio // HEADS_A_WARP)
        self.kv_head, self._first_head = unit // groups, unit % groups * HEADS_A_WARP
        thread = T.get_thread_binding()
        self._warp, self._lane = thread // WARP, thread % WARP
        # Padding puts each of 8 rows in other banks.
        self._tiles = T.alloc_shared((warps, stages, 2, TILE, self._size + VECTOR), p.dtype)
        self._query = T.alloc_local((self._size // 2,), p.dtype)
        self._operand, self._weights = T.alloc_local((8,), p.dtype), T.alloc_local((8 * self._halves,), p.dtype)
        self._scores, self._products = (T.alloc_local((8,), "float32") for _ in range(2))
        self._sums = T.alloc_local((self._halves, self._size // 8, 2), "float32")
        self._peak, self._total, self._decay = (T.alloc_local((self._halves,), "float32") for _ in range(3))

    def _head(self, half: Expr) -> tuple[Expr, Expr]:
        """One of this lane's query heads, and whether there is such a one."""
        within = self._first_head + half * 8 + self._lane // 4
        return self.kv_head * self._p.ratio + within, within < self._p.ratio

    @T.inline
    def _begin(self, query: Buffer, sequence: Expr) -> None:
        for at in T.unroll(self._size // 2):
            self._query[at] = 0
        for half in T.unroll(self._halves):
            self._peak[half] = LOWEST
            self._total[half] = 0
            head, exists = self._head(half)
            for eight in T.unroll(self._size // 8):
                for at in T.unroll(2):
                    self._sums[half, eight, at] = 0
                column = eight * 8 + self._lane % 4 * 2
                if self._lanes > 1:
                    if exists and eight * 8 < self._p.head_size:
                        for at in T.vectorized(2):
                            self._query[eight * 4 + half * 2 + at] = query[(*far((sequence, head)), column + at)]
                else:
                    for at in T.unroll(2):
                        if exists and column + at < self._p.head_size:
                            self._query[eight * 4 + half * 2 + at] = query[far((sequence, head, column + at))]

    @T.inline
    def _request(self, cache: Buffer, kind: int, stage: Expr, page: Expr, offset: Expr, rows: Expr) -> None:
        """`rows` has a bit for each token. The others arrive as zeros, since a weight of 0 would not cancel a NaN."""
        # A row has this many lanes side by side, which divides both a warp and a row.
        together = math.gcd(self._size // self._lanes, WARP)
        at_once, width = WARP // together, together * self._lanes
        row, column = self._lane // together, self._lane % together * self._lanes
        elements = as_vectors(cache, 1)
        source = T.alloc_var("int64", vector_offset(cache, far((page, offset + row, self.kv_head, column)), 1))
        own_rows = T.alloc_var("int32", rows >> row)
        for down in (T.unroll if self._lanes > 1 else T.serial)(TILE // at_once):
            for across in T.unroll(self._size // width):
                is_wanted = (own_rows & (1 << down * at_once) != 0) & (across * width + column < self._p.head_size)
                place = self._warp, stage, kind, down * at_once + row, across * width + column
                if self._lanes > 1:
                    T.ptx_cp_async(
                        T.access_ptr(self._tiles[place], "w", self._lanes),
                        T.access_ptr(elements[source + across * width, 0], "r", self._lanes),
                        self._lanes,
                        is_wanted,
                    )
                else:
                    self._tiles[place] = 0
                    if is_wanted:
                        self._tiles[place] = elements[source + across * width * cache.strides[3], 0]
            source += at_once * cache.strides[1]

    @T.inline
    def _load_operand(self, stage: Expr, kind: int, row: Expr, column: Expr) -> None:
        T.ptx_ldmatrix(
            T.bool(kind == 1),
            4,
            T.access_ptr(self._tiles[self._warp, stage, kind, row, column], "r", extent=8),
            T.access_ptr(self._operand[0], "w", extent=8),
        )

    @T.inline
    def _weigh(self, half: Expr, rows: Expr, scale: Expr) -> None:
        """From a head's scores to its weights, and to the decay of its earlier sums. Powers are of two."""
        peak = T.alloc_var("float32", self._peak[half])
        for eight in T.unroll(2):
            for at in T.unroll(2):
                is_wanted = rows >> self._lane % 4 * 2 & (1 << eight * 8 + at) != 0
                place = eight * 4 + half * 2 + at
                self._scores[place] = T.Select(is_wanted, self._scores[place] * scale, -T.infinity("float32"))
                peak = T.max(peak, self._scores[place])
        peak = T.max(peak, T.shfl_xor(peak, 1))
        peak = T.max(peak, T.shfl_xor(peak, 2))
        self._decay[half] = T.exp2(self._peak[half] - peak)
        self._peak[half] = peak
        self._total[half] *= self._decay[half]
        for eight in T.unroll(2):
            for at in T.unroll(2):
                place = eight * 4 + half * 2 + at
                self._scores[place] = T.exp2(self._scores[place] - peak + _HEADROOM[self._p.dtype])
                self._total[half] += self._scores[place]
                self._weights[place] = T.cast(self._scores[place], self._p.dtype)
                left_out = T.cast(self._scores[place] - wide(self._weights[place]), self._p.dtype)
                self._weights[place + (2 if self._halves == 1 else 8)] = left_out

    @T.inline
    def _add_tile(self, stage: Expr, rows: Expr, scale: Expr) -> None:
        dtype, lane = self._p.dtype, self._lane
        for at in T.unroll(8):
            self._scores[at] = 0
        for step in T.unroll(self._size // TILE):
            self._load_operand(stage, 0, lane // 16 * 8 + lane % 8, step * TILE + lane // 8 % 2 * 8)
            for eight in T.unroll(2):
                warp_multiply_add(dtype, self._query, step * 8, self._operand, eight * 4, self._scores, eight * 4)
        for half in T.unroll(self._halves):
            self._weigh(half, rows, scale)
        for step in T.unroll(self._size // TILE):
            self._load_operand(stage, 1, lane % 16, step * TILE + lane // 16 * 8)
            # Tensor cores round toward zero, which over a long sequence would add up. So they start anew at each tile.
            for at in T.unroll(8):
                self._products[at] = 0
            for part in T.unroll(self._halves):
                for eight in T.unroll(2):
                    warp_multiply_add(
                        dtype, self._weights, part * 8, self._operand, eight * 4, self._products, eight * 4
                    )
            for half in T.unroll(self._halves):
                for eight in T.unroll(2):
                    for at in T.unroll(2):
                        place = half, 2 * step + eight, at
                        self._sums[place] = self._sums[place] * self._decay[half] + self._product(half, eight, at)

    def _product(self, half: Expr, eight: Expr, at: Expr) -> Expr:
        first = eight * 4 + half * 2 + at
        return self._products[first] + self._products[first + 2] if self._halves == 1 else self._products[first]

    def _has_spoilt_sum(self, half: int) -> Expr:
        """Whether a sum may be NaN though its weights are not."""
        sums = as_tree(operator.add, lambda own: self._sums[half, own // 2, own % 2], self._size // 4)
        return T.And(T.isnan(sums), T.Not(T.isnan(self._total[half])))

    @T.inline
    def _mend_infinities(self, values: Buffer, work: Schedule, run: Expr) -> None:
        """A part of a weight can be 0 or negative, which turns an infinite value into NaN. So find those values again.

        This is slow, but it runs only once a sum is NaN, and it spares the loop over tiles any test.
        """
        page, rows = T.alloc_local((1,), "int32"), T.alloc_local((1,), "int32")
        offset = T.alloc_var("int32")
        value = T.alloc_var("float32")
        # A bit for each of this lane's columns that has met infinity, or its negative. NaN counts as both.
        positive = T.alloc_var("uint64", 0)
        negative = T.alloc_var("uint64", 0)
        for step in T.unroll(run, unroll_factor=1):
            work.look_up(page, rows, step)
            offset = work.place_of(work.next_tile + step)[1]
            for row in T.unroll(TILE, unroll_factor=1):
                if rows[0] >> row & 1 != 0:
                    for own in T.unroll(self._size // 4, unroll_factor=1):
                        column = own // 2 * 8 + self._lane % 4 * 2 + own % 2
                        if column < self._p.head_size:
                            value = wide(values[far((page[0], offset + row, self.kv_head, column))])
                            positive |= T.cast(T.Or(T.isnan(value), value > -LOWEST), "uint64") << own
                            negative |= T.cast(T.Or(T.isnan(value), value < LOWEST), "uint64") << own
        for own in T.unroll(self._size // 4):
            if (positive ^ negative) >> own & 1 != 0:
                for half in T.unroll(self._halves):
                    infinity = T.infinity("float32")
                    self._sums[half, own // 2, own % 2] = T.Select(positive >> own & 1 != 0, infinity, -infinity)

    @T.inline
    def attend(self, query: Buffer, keys: Buffer, values: Buffer, work: Schedule, scale: Expr, lead: int) -> None:
        """Over the schedule's run. With a `lead`, the next kernel may start that many tiles before the share ends."""
        behind = self._stages - 1
        self._begin(query, work.sequence[0])
        # Each lane looks up one of 32 tiles.
        own_page, own_rows = T.alloc_local((1,), "int32"), T.alloc_local((1,), "int32")
        rows_in_flight = T.alloc_local((self._stages,), "int32")
        page = T.alloc_var("int32")
        stage = T.alloc_var("int32", 0)
        run = T.alloc_var("int32", work.run)
        for step in T.serial(run + behind):
            if step % WARP == 0:
                work.look_up(own_page, own_rows, step + self._lane)
            page = T.shfl_sync(own_page[0], step % WARP)
            for at in T.unroll(behind):
                rows_in_flight[at] = rows_in_flight[at + 1]
            rows_in_flight[behind] = T.shfl_sync(own_rows[0], step % WARP)
            if step < run:
                offset = work.place_of(work.next_tile + step)[1]
                self._request(keys, 0, stage, page, offset, rows_in_flight[behind])
                self._request(values, 1, stage, page, offset, rows_in_flight[behind])
                if lead:
                    if work.at[0] + step + lead == work.stop[0]:
                        T.pdl_trigger()
            T.ptx_commit_group()
            stage = T.Select(stage == behind, 0, stage + 1)
            if step >= behind:
                T.ptx_wait_group(behind)
                T.sync_warp()
                self._add_tile(stage, rows_in_flight[0], scale * math.log2(math.e))
                T.sync_warp()
        for half in T.unroll(self._halves):
            self._total[half] += T.shfl_xor(self._total[half], 1)
            self._total[half] += T.shfl_xor(self._total[half], 2)
        if as_tree(T.Or, self._has_spoilt_sum, self._halves):
            self._mend_infinities(values, work, run)
        T.sync_warp()

    @T.inline
    def store_result(self, o: Buffer, sequence: Expr) -> None:
        for half in T.unroll(self._halves):
            head, exists = self._head(half)
            factor = T.alloc_var("float32", 1 / T.Select(self._total[half] == 0, 1.0, self._total[half]))
            if exists:
                for eight in T.unroll(self._size // 8):
                    for at in T.unroll(2):
                        column = eight * 8 + self._lane % 4 * 2 + at
                        if column < self._p.head_size:
                            result = T.cast(self._sums[half, eight, at] * factor, self._p.dtype)
                            o[far((sequence, head, column))] = result

    @T.inline
    def store_piece(self, sums: Buffer, scales: Buffer, slot: Expr) -> None:
        for half in T.unroll(self._halves):
            head, exists = self._head(half)
            if exists:
                for eight in T.unroll(self._size // 8):
                    for at in T.vectorized(2):
                        sums[slot, head, eight * 8 + self._lane % 4 * 2 + at] = self._sums[half, eight, at]
                if self._lane % 4 == 0:
                    scales[slot, head, 0] = self._peak[half]
                    scales[slot, head, 1] = self._total[half]
