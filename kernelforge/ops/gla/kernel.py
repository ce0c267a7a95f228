from typing import TYPE_CHECKING, Any, NamedTuple

import tilelang.language as T

from kernelforge.ops.dsl import Buffer, Expr, PrimFunc, assume_aligned, size, strided, wide
from kernelforge.ops.vectors import vectors_a_line

if TYPE_CHECKING:
    from kernelforge.frontend.declaration import Kernel
    from kernelforge.keys import Key

WARP = 32
ROWS_A_SECTOR = 8  # of q, k and gk in float32


class _Arguments(NamedTuple):
    """In place, both states are the pool. Otherwise there are no slots, and row b has state b."""

    q: Buffer
    k: Buffer
    v: Buffer
    gk: Buffer
    state: Buffer
    new_state: Buffer
    slots: Buffer
    o: Buffer
    scale: Expr
    processors: Expr


#: A macro that takes `_Arguments`.
Body = Any


class _Problem:
    """The sizes, dtypes and tensor parameters of a family. Batch and head strides are always run-time values."""

    def __init__(self, family: "Key", *, any_strides: bool) -> None:
        self.in_place = family.op == "gla_decode_inplace"
        self.batch = size("batch")
        self.states = size("pool_size") if self.in_place else self.batch
        self.heads, self.dim_k, self.dim_v = (family.size(name) for name in ("heads", "dim_k", "dim_v"))
        self.dtype = family.dtype
        self.state_dtype = dict(family.options).get("state_dtype", family.dtype)

        def given(name: str, dtype: str, rows: Expr, *dims: int) -> Buffer:
            return strided(name, (rows, self.heads, *dims), dtype, 2 + len(dims) * any_strides)

        self.q, self.k, self.gk = (given(name, self.dtype, self.batch, self.dim_k) for name in ("q", "k", "gk"))
        self.v = given("v", self.dtype, self.batch, self.dim_v)
        self.state = given("state", self.state_dtype, self.states, self.dim_k, self.dim_v)
        self.slots = strided("slots", (self.batch,), dict(family.options).get("slot_dtype", "int32"), 1)
        self.o = T.Tensor((self.batch, self.heads, self.dim_v), self.dtype)
        self.new_state = T.Tensor((self.batch, self.heads, self.dim_k, self.dim_v), self.state_dtype)

    def is_live(self, slot: Expr) -> Expr:
        return T.And(slot >= 0, slot < self.states) if self.in_place else True

    def output(self, total: Expr, scale: Expr, slot: Expr) -> Expr:
        # The scale comes as float64, since float32 would round a tiny one to the 0 that asks for the default.
        scaled = total * T.if_then_else(scale <= 0, T.float32(self.dim_k**-0.5), wide(scale))
        return T.cast(T.Select(self.is_live(slot), scaled, T.float32(0)) if self.in_place else scaled, self.dtype)


def build(kernel: "Kernel") -> PrimFunc:
    knobs, is_cuda = dict(kernel.config.knobs), kernel.target.is_cuda
    p = _Problem(kernel.family, any_strides=kernel.config.strategy != "streaming")
    body = _streaming(p, kernel.target.has_pdl, **knobs) if is_cuda else _portable(p, **knobs)

    def gla_decode(
        q: p.q,
        k: p.k,
        v: p.v,
        gk: p.gk,
        state: p.state,
        o: p.o,
        new_state: p.new_state,
        scale: T.float64,
        processors: T.int32,
    ) -> None:
        body(_Arguments(q, k, v, gk, state, new_state, None, o, scale, processors))

    def gla_decode_inplace(
        q: p.q, k: p.k, v: p.v, gk: p.gk, pool: p.state, slots: p.slots, o: p.o, scale: T.float64, processors: T.int32
    ) -> None:
        body(_Arguments(q, k, v, gk, pool, pool, slots, o, scale, processors))

    return T.prim_func(gla_decode_inplace if p.in_place else gla_decode)


def _streaming(
    p: _Problem, pdl: bool, *, lanes: int, across: int, threads: int, steps: int, resident: int, early: int, ahead: int
) -> Body:
    """One pass over the state. A block owns `across` vectors of `lanes` columns, in every row of one head.

    The other knobs count blocks a multiprocessor. Registers are capped so that `resident` fit. The first `early`
    prefetch their own tiles, and every block prefetches the tile that comes `ahead` later, unless that is 0.
    """
    block_v = across * lanes
    tiles = -(-p.dim_v // block_v)
    down = threads // across
    passes = -(-p.dim_k // (down * steps))
    warps = threads // WARP
    shuffles = (WARP // across).bit_length() - 1
    per_line = min(vectors_a_line(p.state_dtype, lanes), across)
    lines_a_row = across // per_line
    prefetched_lines = min(down * steps, p.dim_k) * lines_a_row

    def place(block: Expr) -> tuple[Expr, Expr, Expr]:
        """A block's row of the batch, its head, and its first column."""
        b, h = block // (p.heads * tiles), block // tiles % p.heads
        return T.cast(b, "int64"), T.cast(h, "int64"), block % tiles * block_v

    @T.macro
    def prefetch_tile(a: _Arguments, block: Expr, worker: Expr, workers: int, has_waited: bool = False) -> None:
        b, h, first_col = place(block)
        slot = T.alloc_var("int64", b)
        if p.in_place:
            # Until the wait, the previous kernel may yet change the slot, which would only waste the prefetch.
            slot = T.cast(a.slots[b] if has_waited else T.atomic_load(a.slots[b], "relaxed"), "int64")
        if p.is_live(slot):
            for turn in T.unroll(-(-prefetched_lines // workers)):
                line = turn * workers + worker
                col = first_col + line % lines_a_row * per_line * lanes
                if line < prefetched_lines and col < p.dim_v:
                    T.prefetch_l2(a.state[slot, h, line // lines_a_row, col])

    @T.macro
    def body(a: _Arguments) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(p.batch * p.heads * tiles, threads=threads) as block:
            T.annotate_min_blocks_per_sm(resident)
            assume_aligned((a.v, a.state), lanes)
            cells = T.alloc_local((steps, lanes), p.state_dtype)
            values = T.alloc_local((lanes,), p.dtype)
            queries = T.alloc_local((steps,), p.dtype)
            keys = T.alloc_local((steps,), p.dtype)
            gates = T.alloc_local((steps,), p.dtype)
            sums = T.alloc_local((lanes,), "float32")
            warp_sums = T.alloc_shared((warps, block_v), "float32")

            thread = T.get_thread_binding()
            b, h, first_col = place(block)
            col = first_col + thread % across * lanes
            slot = T.alloc_var("int64", b)
            for lane in T.unroll(lanes):
                sums[lane] = 0
            if pdl:
                # The first blocks start while the previous kernel drains, and use that time to warm L2.
                if block < early * a.processors:
                    if not p.in_place:
                        prefetch_tile(a, block, thread, threads)
                    elif thread >= threads - WARP:
                        # One warp waits for the slot, so that the others are free to let the next kernel start.
                        prefetch_tile(a, block, thread % WARP, WARP)
                    if thread < WARP:
                        if thread * ROWS_A_SECTOR < p.dim_k:
                            T.prefetch_l2(a.gk[b, h, thread * ROWS_A_SECTOR])
                            T.prefetch_l2(a.k[b, h, thread * ROWS_A_SECTOR])
                            T.prefetch_l2(a.q[b, h, thread * ROWS_A_SECTOR])
                        if thread < across and thread % per_line == 0 and col < p.dim_v:
                            T.prefetch_l2(a.v[b, h, col])
                T.pdl_sync()
                T.pdl_trigger()
            if ahead:
                later = T.cast(block, "int64") + ahead * a.processors
                if thread >= threads - WARP and later < p.batch * p.heads * tiles:
                    prefetch_tile(a, T.cast(later, "int32"), thread % WARP, WARP, has_waited=True)
            if p.in_place:
                slot = T.cast(a.slots[b], "int64")

            if col < p.dim_v and p.is_live(slot):
                for part in T.serial(passes):
                    # Issue every load before the first use, so that they are all in flight together.
                    for step in T.unroll(steps):
                        row = (part * steps + step) * down + thread // across
                        if row < p.dim_k:
                            for lane in T.vectorized(lanes):
                                cells[step, lane] = a.state[slot, h, row, col + lane]
                    for lane in T.vectorized(lanes):
                        values[lane] = a.v[b, h, col + lane]
                    for step in T.unroll(steps):
                        row = (part * steps + step) * down + thread // across
                        if row < p.dim_k:
                            gates[step] = a.gk[b, h, row]
                            keys[step] = a.k[b, h, row]
                            queries[step] = a.q[b, h, row]
                    for step in T.unroll(steps):
                        row = (part * steps + step) * down + thread // across
                        if row < p.dim_k:
                            decay = T.exp(wide(gates[step]))
                            for lane in T.unroll(lanes):
                                cell = decay * wide(cells[step, lane]) + wide(keys[step]) * wide(values[lane])
                                sums[lane] += wide(queries[step]) * cell
                                cells[step, lane] = T.cast(cell, p.state_dtype)
                            for lane in T.vectorized(lanes):
                                a.new_state[slot, h, row, col + lane] = cells[step, lane]

            # Sum over rows: within each warp, then across warps.
            for level in T.unroll(shuffles):
                for lane in T.unroll(lanes):
                    sums[lane] += T.shfl_xor(sums[lane], across << level)
            if thread % WARP < across:
                for lane in T.vectorized(lanes):
                    warp_sums[thread // WARP, thread % WARP * lanes + lane] = sums[lane]
            T.sync_threads()
            for part in T.unroll(-(-block_v // threads)):
                mine = part * threads + thread
                if mine < block_v and first_col + mine < p.dim_v:
                    sums[0] = 0
                    for warp in T.unroll(warps):
                        sums[0] += warp_sums[warp, mine]
                    a.o[b, h, first_col + mine] = p.output(sums[0], a.scale, slot)

    return body


def _portable(p: _Problem, *, block_v: int) -> Body:
    @T.macro
    def body(a: _Arguments) -> None:
        with T.Kernel(1):
            sums = T.alloc_local((block_v,), "float32")
            cell = T.alloc_local((1,), "float32")
            for b, h, tile in T.grid(p.batch, p.heads, -(-p.dim_v // block_v)):
                slot = T.cast(a.slots[b], "int64") if p.in_place else b
                for j in T.serial(block_v):
                    sums[j] = 0
                if p.is_live(slot):
                    for row in T.serial(p.dim_k):
                        decay = T.exp(wide(a.gk[b, h, row]))
                        for j in T.serial(block_v):
                            col = tile * block_v + j
                            if col < p.dim_v:
                                update = wide(a.k[b, h, row]) * wide(a.v[b, h, col])
                                cell[0] = decay * wide(a.state[slot, h, row, col]) + update
                                sums[j] += wide(a.q[b, h, row]) * cell[0]
                                a.new_state[slot, h, row, col] = T.cast(cell[0], p.state_dtype)
                for j in T.serial(block_v):
                    col = tile * block_v + j
                    if col < p.dim_v:
                        a.o[b, h, col] = p.output(sums[j], a.scale, slot)

    return body
