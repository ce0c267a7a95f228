"""The GPU kernel."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr, PrimFunc, assume_aligned, wide
from kernelforge.ops.hardware import WARP
from kernelforge.ops.norm.problem import scaled
from kernelforge.ops.rope.problem import Index
from kernelforge.ops.rope.rotation import Rotation, load_angles, prefetch_angles, rotate
from kernelforge.ops.rope_and_cache import cpu
from kernelforge.ops.rope_and_cache.problem import Arguments, Tokens, as_function, is_given
from kernelforge.ops.stores import store_vector
from kernelforge.ops.vectors import PREFETCHED_VECTORS

if TYPE_CHECKING:
    from kernelforge.plugin import Kernel

#: `_prefetch`, `_load` or `_store`.
Move = Callable[..., None]


def build(kernel: "Kernel") -> PrimFunc:
    if not kernel.target.is_cuda:
        return cpu.build(kernel)
    p = _Tiling(kernel)
    return as_function(p, lambda arguments: _by_heads(p, arguments, kernel.target.has_pdl))


class _Tiling(Tokens):
    """A team of threads within one warp takes `steps` heads of a token's query, key or value.

    A head is cut into parts of two vectors, of which the first are rotated. A thread takes `turns` of them.
    """

    def __init__(self, kernel: "Kernel") -> None:
        self.rotation = Rotation(kernel)
        super().__init__(self.rotation)
        self.lanes, self.steps, self.threads = (
            dict(kernel.config.knobs)[name] for name in ("lanes", "steps", "threads")
        )
        self.parts = -(-self.head_size // (2 * self.lanes))
        self.team = min(1 << (self.parts - 1).bit_length(), WARP)
        self.turns = -(-self.parts // self.team)
        self.q_teams, self.kv_teams = -(-self.q_heads // self.steps), -(-self.kv_heads // self.steps)
        self.teams_a_token, self.teams_a_block = self.q_teams + 2 * self.kv_teams, self.threads // self.team

    def part(self, turn: Expr) -> Expr:
        return turn * self.team + T.get_thread_binding() % self.team

    def is_rotated(self, turn: Expr) -> Expr:
        return True if self.rotation.parts == self.turns * self.team else self.part(turn) < self.rotation.parts

    def start(self, turn: Expr, vector: Expr) -> Expr:
        """Where a vector starts in its head."""
        part, in_rotation = self.part(turn), self.rotation.start(self.part(turn), vector)
        if self.rotation.parts == self.parts:
            return in_rotation
        # In this form TileLang can see that it is a multiple of the lanes.
        return T.Select(self.is_rotated(turn), in_rotation // self.lanes, 2 * part + vector) * self.lanes

    def is_in_head(self, turn: Expr, vector: Expr) -> Expr:
        vectors = self.head_size // self.lanes
        return True if vectors == 2 * self.turns * self.team else 2 * self.part(turn) + vector < vectors

    def is_moved(self, turn: Expr, vector: Expr, whole: Expr) -> Expr:
        """Whether a vector is loaded or stored. Unless the `whole` head is wanted, only the rotated ones are."""
        if whole is True or self.rotation.parts == self.parts:
            return self.is_in_head(turn, vector)
        return T.Or(self.is_rotated(turn), T.And(whole, self.is_in_head(turn, vector)))


@T.macro
def _prefetch(p: _Tiling, cells: Buffer, step: Expr, tensor: Buffer, head: Index, whole: Expr) -> None:
    if T.get_thread_binding() % min(p.rotation.per_line, p.team) == 0:
        for turn in T.unroll(p.turns):
            for vector in T.unroll(2):
                if p.is_moved(turn, vector, whole):
                    T.prefetch_l2(tensor[(*head, p.start(turn, vector))])


@T.macro
def _load(p: _Tiling, cells: Buffer, step: Expr, tensor: Buffer, head: Index, whole: Expr) -> None:
    for turn in T.unroll(p.turns):
        for vector in T.unroll(2):
            if p.is_moved(turn, vector, whole):
                for lane in T.vectorized(p.lanes):
                    cells[step, turn, vector * p.lanes + lane] = tensor[(*head, p.start(turn, vector) + lane)]


@T.macro
def _store(p: _Tiling, cells: Buffer, step: Expr, tensor: Buffer, head: Index, whole: Expr) -> None:
    for turn in T.unroll(p.turns):
        for vector in T.unroll(2):
            if p.is_moved(turn, vector, whole):
                store_vector(tensor, (*head, p.start(turn, vector)), cells, (step, turn, vector * p.lanes), p.lanes)


@T.macro
def _move_heads(
    p: _Tiling, move: Move, cells: Buffer, tensor: Buffer, token: Index, first: Expr, whole: Expr = True
) -> None:
    """For a team's heads, which start at `first`. In a cache, `token` is a page and an offset."""
    heads = int(tensor.shape[2])
    for step in T.unroll(p.steps):
        if heads % p.steps == 0 or first + step < heads:
            move(p, cells, step, tensor, (*token, first + step), whole)


@T.macro
def _move_inputs(
    p: _Tiling, move: Move, cells: Buffer, weights: Buffer, a: Arguments, token: Index, place: Expr, first: Expr
) -> None:
    """For a team's heads, and for the weights of their norm. `place` is the team's among those of its token."""
    if place < p.q_teams:
        _move_heads(p, move, cells, a.query, token, first, is_given(a.q_norm))
        if is_given(a.q_norm):
            move(p, weights, 0, a.q_norm, (), True)
    elif place < p.q_teams + p.kv_teams:
        _move_heads(p, move, cells, a.key, token, first)
        if is_given(a.k_norm):
            move(p, weights, 0, a.k_norm, (), True)
    else:
        _move_heads(p, move, cells, a.value, token, first)


@T.macro
def _load_angles(p: _Tiling, angles: Buffer, table: Buffer, position: Expr) -> None:
    for turn in T.unroll(p.turns):
        if p.is_rotated(turn):
            load_angles(p.rotation, angles, table, position, p.part(turn), (turn,))


@T.macro
def _normalise(p: _Tiling, head: Buffer, weights: Buffer, has_norm: Expr, a: Arguments) -> None:
    """The whole warp must come here for the shuffles, also its teams that have no norm."""
    squares = T.alloc_local((2,), "float32")
    for vector in T.unroll(2):
        squares[vector] = 0
        for turn in T.unroll(p.turns):
            if p.is_in_head(turn, vector):
                for lane in T.unroll(p.lanes):
                    squares[vector] += head[turn, vector * p.lanes + lane] * head[turn, vector * p.lanes + lane]
    squares[0] += squares[1]
    for level in T.unroll(p.team.bit_length() - 1):
        squares[0] += T.shfl_xor(squares[0], 1 << level)
    if has_norm:
        scale = T.alloc_var("float32", T.rsqrt(squares[0] * T.float32(1 / p.head_size) + a.eps))
        for turn in T.unroll(p.turns):
            for lane in T.unroll(2 * p.lanes):
                head[turn, lane] = scaled(head[turn, lane], scale, weights[0, turn, lane], a.offset)


@T.macro
def _update_heads(
    p: _Tiling, cells: Buffer, weights: Buffer, angles: Buffer, a: Arguments, place: Expr, position: Expr
) -> None:
    """Normalise and rotate a team's heads in its registers, unless they are values. They are rounded once."""
    head = T.alloc_local((p.turns, 2 * p.lanes), "float32")
    is_value = place >= p.q_teams + p.kv_teams
    has_norm = T.And(T.Not(is_value), T.Select(place < p.q_teams, is_given(a.q_norm), is_given(a.k_norm)))
    for step in T.unroll(p.steps):
        for turn in T.unroll(p.turns):
            for lane in T.unroll(2 * p.lanes):
                head[turn, lane] = wide(cells[step, turn, lane])
        if is_given(a.q_norm) or is_given(a.k_norm):
            _normalise(p, head, weights, has_norm, a)
        if not is_value:
            for turn in T.unroll(p.turns):
                if p.is_rotated(turn) and p.is_in_table(position):
                    rotate(p.rotation, head, turn, angles, (turn,))
                for lane in T.unroll(2 * p.lanes):
                    cells[step, turn, lane] = T.cast(head[turn, lane], cells.dtype)


@T.macro
def _by_heads(p: _Tiling, a: Arguments, pdl: bool) -> None:
    T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
    # A call with no tokens is still launched, since its caches are not empty, and the driver wants a block.
    blocks = T.max(T.ceildiv(p.outer * p.inner * p.teams_a_token, p.teams_a_block), 1)
    with T.Kernel(blocks, threads=p.threads) as block:
        # The previous kernel may still be writing any of them when this one starts.
        T.annotate_restrict_buffers(*a.tensors)
        assume_aligned((a.query, a.key, a.value, a.table, a.key_cache, a.value_cache), p.lanes)
        cells = T.alloc_local((p.steps, p.turns, 2 * p.lanes), p.rotation.dtype)
        weights = T.alloc_local((1, p.turns, 2 * p.lanes), p.rotation.dtype)
        angles = T.alloc_local((p.turns, 2, p.lanes), p.rotation.table_dtype)
        if pdl:
            # The next kernel can start its own prefetches from now on.
            T.pdl_trigger()

        # Held in registers, since TileLang would repeat the divisions in every index.
        team = T.alloc_var("int64", T.cast(block, "int64") * p.teams_a_block + T.get_thread_binding() // p.team)
        token = T.alloc_var("int64", T.truncdiv(team, p.teams_a_token))
        place = T.alloc_var("int32", T.cast(team - token * p.teams_a_token, "int32"))
        is_query, is_value = place < p.q_teams, place >= p.q_teams + p.kv_teams
        first = T.alloc_var("int32", T.Select(is_query, place, T.truncmod(place - p.q_teams, p.kv_teams)) * p.steps)
        run = T.alloc_var("int64", 0)
        if p.outer > 1:
            run = T.truncdiv(token, p.inner)
            token -= run * p.inner
        has_token = T.And(run < p.outer, token < p.inner)
        guess = T.alloc_var("int64", -1)
        position = T.alloc_var("int64", -1)
        slot = T.alloc_var("int64", -1)

        if pdl:
            if block < PREFETCHED_VECTORS // (p.steps * p.threads) * a.processors and has_token:
                _move_inputs(p, _prefetch, cells, weights, a, (run, token), place, first)
                if is_value:
                    T.prefetch_l2(a.slots[run, token])
                else:
                    # The previous kernel may yet change this.
                    guess = T.cast(T.atomic_load(a.positions[run, token], "relaxed"), "int64")
                    if place == 0 and p.is_in_table(guess):
                        for turn in T.unroll(p.turns):
                            if p.is_rotated(turn):
                                prefetch_angles(p.rotation, a.table, guess, p.part(turn))
            T.pdl_sync()

        if has_token:
            position = T.cast(a.positions[run, token], "int64")
            slot = T.cast(a.slots[run, token], "int64")
            _move_inputs(p, _load, cells, weights, a, (run, token), place, first)
            # Where the guess was right, no load waits for another.
            if p.is_in_table(guess):
                _load_angles(p, angles, a.table, guess)
            if not is_value and position != guess and p.is_in_table(position):
                _load_angles(p, angles, a.table, position)

        _update_heads(p, cells, weights, angles, a, place, position)

        if has_token:
            if is_query:
                _move_heads(p, _store, cells, a.query, (run, token), first, is_given(a.q_norm))
            elif not is_value:
                _move_heads(p, _store, cells, a.key, (run, token), first, is_given(a.k_norm))
                if p.is_in_cache(slot):
                    _move_heads(p, _store, cells, a.key_cache, p.place_of(slot), first)
            elif p.is_in_cache(slot):
                _move_heads(p, _store, cells, a.value_cache, p.place_of(slot), first)
