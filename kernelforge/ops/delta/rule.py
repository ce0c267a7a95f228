"""The GPU kernel of the delta rule."""

from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr, PrimFunc, assume_aligned, wide
from kernelforge.ops.delta.problem import Arguments, Rule, as_function, inverse_norm, update_of
from kernelforge.ops.hardware import WARP
from kernelforge.ops.slots import guess_slot, is_in_pool, slot_after_loads, slot_of
from kernelforge.ops.stores import store_vector
from kernelforge.ops.vectors import PREFETCHED_VECTORS, vectors_a_line

if TYPE_CHECKING:
    from kernelforge.plugin import Kernel


def build(kernel: "Kernel") -> PrimFunc:
    p = _Tiling(kernel)
    return as_function(p, lambda arguments: _by_rows(p, arguments, kernel.target.has_pdl))


class _Tiling(Rule):
    """The rows of a state are independent. A team of threads within one warp takes `steps` neighbouring ones.

    A thread holds `turns` vectors of each, and a block's rows are a tile of one head. Registers are capped so that
    `resident` blocks fit a multiprocessor.

    A wave is the blocks that hold PREFETCHED_VECTORS on each multiprocessor. The first `early` waves prefetch their own
    tiles, and every block prefetches the tile that comes `ahead` waves later, unless that is 0. An `eager` block lets
    the next kernel start before it waits itself.
    """

    def __init__(self, kernel: "Kernel") -> None:
        super().__init__(kernel.family, any_strides=kernel.config.strategy != "streaming")
        knobs = dict(kernel.config.knobs)
        self.lanes, self.team, self.steps, self.threads = (knobs[n] for n in ("lanes", "team", "steps", "threads"))
        self.resident, self.early, self.eager, self.ahead = (knobs[n] for n in ("resident", "early", "eager", "ahead"))
        self.turns = -(-self.dim_k // (self.team * self.lanes))
        self.tile_rows = self.threads // self.team * self.steps
        self.tiles = -(-self.dim_v // self.tile_rows)
        self.blocks = self.batch * self.v_heads * self.tiles
        self.wave = max(PREFETCHED_VECTORS // (self.threads * self.steps * self.turns), 1)

    def place(self, block: Expr) -> tuple[Expr, Expr, Expr]:
        """A block's row of the batch, its head, and the first row of its tile."""
        b, h = block // (self.v_heads * self.tiles), block // self.tiles % self.v_heads
        return T.cast(b, "int64"), T.cast(h, "int64"), block % self.tiles * self.tile_rows

    def member(self) -> Expr:
        return T.get_thread_binding() % self.team

    def col(self, turn: Expr) -> Expr:
        return (turn * self.team + self.member()) * self.lanes

    def has_col(self, turn: Expr) -> Expr:
        return True if self.dim_k == self.turns * self.team * self.lanes else self.col(turn) < self.dim_k

    def has_row(self, row: Expr) -> Expr:
        return True if self.dim_v % self.tile_rows == 0 else row < self.dim_v


@T.macro
def _prefetch_tile(p: _Tiling, pool: Buffer, slot: Expr, block: Expr, worker: Expr, workers: int) -> None:
    _, h, first_row = p.place(block)
    line_cols = vectors_a_line(p.state_dtype, 1)
    lines_a_row = -(-p.dim_k // line_cols)
    if is_in_pool(slot, p.pool_size):
        for turn in T.unroll(-(-p.tile_rows * lines_a_row // workers)):
            line = turn * workers + worker
            if line < p.tile_rows * lines_a_row and p.has_row(first_row + line // lines_a_row):
                T.prefetch_l2(pool[slot, h, first_row + line // lines_a_row, line % lines_a_row * line_cols])


@T.macro
def _prefetch_token(p: _Tiling, a: Arguments, block: Expr) -> None:
    b, h, first_row = p.place(block)
    first = T.get_thread_binding() * vectors_a_line(p.dtype, 1)
    if first < p.dim_k:
        T.prefetch_l2(a.q[b, h // p.group, first])
        T.prefetch_l2(a.k[b, h // p.group, first])
    if first < p.tile_rows and p.has_row(first_row + first):
        T.prefetch_l2(a.v[b, h, first_row + first])
    if first == 0:
        T.prefetch_l2(a.g[b, h])
        T.prefetch_l2(a.beta[b, h])


@T.macro
def _load_row(p: _Tiling, cells: Buffer, step: Expr, tensor: Buffer, row: tuple[Expr, ...], exists: Expr) -> None:
    """A thread's vectors of a row of dim_k. Those that do not exist are zeros, which add nothing to a sum."""
    for turn in T.unroll(p.turns):
        if exists and p.has_col(turn):
            for lane in T.vectorized(p.lanes):
                cells[step, turn * p.lanes + lane] = tensor[(*row, p.col(turn) + lane)]
        else:
            for lane in T.vectorized(p.lanes):
                cells[step, turn * p.lanes + lane] = T.cast(0, cells.dtype)


@T.macro
def _load_state(p: _Tiling, cells: Buffer, pool: Buffer, slot: Expr, h: Expr, row: Expr) -> None:
    for step in T.unroll(p.steps):
        _load_row(p, cells, step, pool, (slot, h, row + step), p.has_row(row + step))


@T.macro
def _widen(p: _Tiling, floats: Buffer, cells: Buffer, step: Expr) -> None:
    if cells.dtype == "bfloat16" and p.lanes > 1:
        # A cast takes two instructions for the upper half of a register.
        for pair in T.unroll(p.turns * p.lanes // 2):
            both = T.reinterpret(cells[step, T.Ramp(2 * pair, 1, 2)], "uint32")
            floats[2 * pair] = T.reinterpret(both << 16, "float32")
            floats[2 * pair + 1] = T.reinterpret(both & T.uint32(0xFFFF0000), "float32")
    else:
        for lane in T.unroll(p.turns * p.lanes):
            floats[lane] = wide(cells[step, lane])


@T.macro
def _multiply(sums: Buffer, at: Expr, left: Buffer, right: Buffer) -> None:
    """A thread's part of the product of two rows."""
    sums[at] = 0
    for lane in T.unroll(left.shape[0]):
        sums[at] += left[lane] * right[lane]


@T.macro
def _sum_over_team(p: _Tiling, sums: Buffer, count: int, first_level: int = 0) -> None:
    for level in T.unroll(first_level, p.team.bit_length() - 1):
        for at in T.unroll(count):
            sums[at] += T.shfl_xor(sums[at], 1 << level)


@T.macro
def _deal_sums(p: _Tiling, sums: Buffer, level: int = 0) -> None:
    """Sum one value for each step over the team, and leave that of step `member % steps` in sums[0].

    At each level two threads swap half of their values, which takes far fewer shuffles than if all got every sum.
    """
    if p.steps >> level == 1:
        _sum_over_team(p, sums, 1, level)
    else:
        keeps_odd = p.member() >> level & 1 == 1
        for at in T.unroll(p.steps >> (level + 1)):
            even, odd = sums[2 * at], sums[2 * at + 1]
            sums[at] = T.Select(keeps_odd, odd, even) + T.shfl_xor(T.Select(keeps_odd, even, odd), 1 << level)
        _deal_sums(p, sums, level + 1)


@T.macro
def _by_rows(p: _Tiling, a: Arguments, pdl: bool) -> None:
    T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
    # A call with no rows is still launched, since its pool is not empty, and the driver wants a block.
    with T.Kernel(T.max(p.blocks, 1), threads=p.threads) as block:
        T.annotate_min_blocks_per_sm(p.resident)
        # The previous kernel may still be writing any of them when this one starts.
        T.annotate_restrict_buffers(*a.tensors)
        assume_aligned((a.q, a.k, a.pool), p.lanes)
        cells = T.alloc_local((p.steps, p.turns * p.lanes), p.state_dtype)
        # q, and then k.
        token = T.alloc_local((2, p.turns * p.lanes), p.dtype)
        values = T.alloc_local((p.steps,), p.dtype)
        query = T.alloc_local((p.turns * p.lanes,), "float32")
        key = T.alloc_local((p.turns * p.lanes,), "float32")
        floats = T.alloc_local((p.turns * p.lanes,), "float32")
        sums = T.alloc_local((2,), "float32")
        outputs = T.alloc_local((p.steps,), "float32")

        thread = T.get_thread_binding()
        b, h, first_row = p.place(block)
        row = first_row + thread // p.team * p.steps
        guess = T.alloc_var("int64", -1)
        if pdl:
            if p.eager:
                T.pdl_trigger()
            if block < p.early * p.wave * a.processors and b < p.batch:
                _prefetch_token(p, a, block)
                guess = guess_slot(a.slots, b)
                _prefetch_tile(p, a.pool, guess, block, thread, p.threads)
            T.pdl_sync()
            if not p.eager:
                T.pdl_trigger()

        if b < p.batch:
            _load_row(p, token, 0, a.q, (b, h // p.group), True)
            _load_row(p, token, 1, a.k, (b, h // p.group), True)
            gate = T.alloc_var("float32", a.g[b, h])
            beta = T.alloc_var("float32", a.beta[b, h])
            for step in T.unroll(p.steps):
                values[step] = a.v[b, h, T.min(row + step, p.dim_v - 1)]
            # Where the guess was right, no load waits for another.
            if is_in_pool(guess, p.pool_size):
                _load_state(p, cells, a.pool, guess, h, row)
            slot = slot_after_loads(a.slots, b)
            if slot != guess and is_in_pool(slot, p.pool_size):
                _load_state(p, cells, a.pool, slot, h, row)
            if p.ahead:
                later = T.alloc_var("int64", T.cast(block, "int64") + p.ahead * p.wave * a.processors)
                if thread < WARP and later < p.blocks:
                    later_slot = T.alloc_var("int64", slot_of(a.slots, p.place(T.cast(later, "int32"))[0]))
                    _prefetch_tile(p, a.pool, later_slot, T.cast(later, "int32"), thread, WARP)

            outputs[0] = 0
            if is_in_pool(slot, p.pool_size):
                _widen(p, query, token, 0)
                _widen(p, key, token, 1)
                _multiply(sums, 0, query, query)
                _multiply(sums, 1, key, key)
                _sum_over_team(p, sums, 2)
                scale = T.alloc_var("float32", a.scale * inverse_norm(sums[0], a.l2norm))
                k_factor = T.alloc_var("float32", inverse_norm(sums[1], a.l2norm))
                decay = T.alloc_var("float32", T.exp(gate))
                for step in T.unroll(p.steps):
                    _widen(p, floats, cells, step)
                    _multiply(sums, 0, floats, key)
                    _sum_over_team(p, sums, 1)
                    sums[0] = update_of(sums[0], values[step], decay, beta, k_factor)
                    for lane in T.unroll(p.turns * p.lanes):
                        floats[lane] = decay * floats[lane] + sums[0] * key[lane]
                        cells[step, lane] = T.cast(floats[lane], p.state_dtype)
                    for turn in T.unroll(p.turns):
                        if p.has_row(row + step) and p.has_col(turn):
                            at = slot, h, row + step, p.col(turn)
                            store_vector(a.pool, at, cells, (step, turn * p.lanes), p.lanes)
                    _multiply(outputs, step, floats, query)
                _deal_sums(p, outputs)
                outputs[0] *= scale
            if p.member() < p.steps and p.has_row(row + p.member()):
                a.o[b, h, row + p.member()] = T.cast(outputs[0], p.dtype)
