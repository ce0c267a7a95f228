"""The GPU kernel."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr, PrimFunc, assume_aligned, wide
from kernelforge.ops.hardware import WARP
from kernelforge.ops.rope.problem import Index
from kernelforge.ops.rope.rotation import Rotation, load_angles, prefetch_angles, rotate
from kernelforge.ops.rope_and_cache import cpu
from kernelforge.ops.rope_and_cache.problem import Arguments, Body, Tokens, as_function, is_given
from kernelforge.ops.vectors import PREFETCHED_VECTORS

if TYPE_CHECKING:
    from kernelforge.plugin import Kernel


def build(kernel: "Kernel") -> PrimFunc:
    if not kernel.target.is_cuda:
        return cpu.build(kernel)
    r, knobs = Rotation(kernel), dict(kernel.config.knobs)
    p = Tokens(r)
    return as_function(p, _by_heads(r, p, kernel.target.has_pdl, steps=knobs["steps"], threads=knobs["threads"]))


def _by_heads(r: Rotation, p: Tokens, pdl: bool, *, steps: int, threads: int) -> Body:
    """A team of threads within one warp takes `steps` heads of a token's query, key or value.

    A head is cut into parts of two vectors, of which the first `r.parts` are rotated. A thread takes `turns` of them.
    """
    lanes, parts = r.lanes, -(-p.head_size // (2 * r.lanes))
    team = min(1 << (parts - 1).bit_length(), WARP)
    turns = -(-parts // team)
    q_teams, kv_teams = -(-p.q_heads // steps), -(-p.kv_heads // steps)
    teams_a_token, teams_a_block = q_teams + 2 * kv_teams, threads // team
    early_blocks = PREFETCHED_VECTORS // (steps * threads)

    def part_of(turn: Expr) -> Expr:
        return turn * team + T.get_thread_binding() % team

    def is_rotated(turn: Expr) -> Expr:
        return True if r.parts == turns * team else part_of(turn) < r.parts

    def start(turn: Expr, vector: Expr) -> Expr:
        """Where a vector starts in its head."""
        part = part_of(turn)
        if r.parts == parts:
            return r.start(part, vector)
        return T.Select(part < r.parts, r.start(part, vector) // lanes, 2 * part + vector) * lanes

    def is_in_head(turn: Expr, vector: Expr) -> Expr:
        return True if 2 * lanes * turns * team == p.head_size else (2 * part_of(turn) + vector) * lanes < p.head_size

    @T.macro
    def load(cells: Buffer, step: Expr, tensor: Buffer, head: Index) -> None:
        for turn in T.unroll(turns):
            for vector in T.unroll(2):
                if is_in_head(turn, vector):
                    for lane in T.vectorized(lanes):
                        cells[step * turns + turn, vector * lanes + lane] = tensor[(*head, start(turn, vector) + lane)]

    @T.macro
    def store(cells: Buffer, step: Expr, tensor: Buffer, head: Index) -> None:
        for turn in T.unroll(turns):
            for vector in T.unroll(2):
                if is_in_head(turn, vector):
                    for lane in T.vectorized(lanes):
                        tensor[(*head, start(turn, vector) + lane)] = cells[step * turns + turn, vector * lanes + lane]

    @T.macro
    def prefetch(tensor: Buffer, head: Index) -> None:
        if T.get_thread_binding() % min(r.per_line, team) == 0:
            for turn in T.unroll(turns):
                for vector in T.unroll(2):
                    if is_in_head(turn, vector):
                        T.prefetch_l2(tensor[(*head, start(turn, vector))])

    @T.macro
    def load_row(angles: Buffer, table: Buffer, position: Expr) -> None:
        for turn in T.unroll(turns):
            if is_rotated(turn):
                load_angles(r, angles, table, position, part_of(turn), (turn,))

    @T.macro
    def each_head(action: Callable[[Expr, Expr], None], first: Expr, heads: int) -> None:
        """Calls `action(step, head)` for this team's heads in a tensor that has that many."""
        for step in T.unroll(steps):
            if heads % steps == 0 or first + step < heads:
                action(step, first + step)

    @T.macro
    def normalise(head: Buffer, weights: Buffer, has_norm: Expr, eps: Expr) -> None:
        """The whole warp must come here, also the teams that have no norm."""
        squares = T.alloc_local((2,), "float32")
        for vector in T.unroll(2):
            squares[vector] = 0
            for turn in T.unroll(turns):
                if is_in_head(turn, vector):
                    for lane in T.unroll(lanes):
                        squares[vector] += head[turn, vector * lanes + lane] * head[turn, vector * lanes + lane]
        squares[0] += squares[1]
        for level in T.unroll(team.bit_length() - 1):
            squares[0] += T.shfl_xor(squares[0], 1 << level)
        if has_norm:
            scale = T.alloc_var("float32", T.rsqrt(squares[0] * T.float32(1 / p.head_size) + eps))
            for turn in T.unroll(turns):
                for lane in T.unroll(2 * lanes):
                    head[turn, lane] = head[turn, lane] * scale * wide(weights[turn, lane])

    @T.macro
    def body(a: Arguments) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(T.ceildiv(p.outer * p.inner * teams_a_token, teams_a_block), threads=threads) as block:
            # The previous kernel may still be writing any of them when this one starts.
            T.annotate_restrict_buffers(*a.tensors)
            assume_aligned((a.query, a.key, a.value, a.table, a.key_cache, a.value_cache), lanes)
            cells = T.alloc_local((steps * turns, 2 * lanes), r.dtype)
            weights = T.alloc_local((turns, 2 * lanes), r.dtype)
            angles = T.alloc_local((turns, 2, lanes), r.table_dtype)
            unrounded = T.alloc_local((turns, 2 * lanes), "float32")
            if pdl:
                # The next kernel can start its own prefetches from now on.
                T.pdl_trigger()

            # Held in registers, since TileLang would repeat the divisions in every index.
            team_number = T.cast(block, "int64") * teams_a_block + T.get_thread_binding() // team
            token = T.alloc_var("int64", T.truncdiv(team_number, teams_a_token))
            place = T.alloc_var("int32", T.cast(team_number - token * teams_a_token, "int32"))
            run = T.alloc_var("int64", 0)
            if p.outer > 1:
                run = T.truncdiv(token, p.inner)
                token -= run * p.inner
            has_token = T.alloc_var("bool", T.And(run < p.outer, token < p.inner))
            is_query, is_value = place < q_teams, place >= q_teams + kv_teams
            first = T.alloc_var("int32", T.Select(is_query, place, T.truncmod(place - q_teams, kv_teams)) * steps)
            has_norm = T.And(T.Not(is_value), T.Select(is_query, is_given(a.q_norm), is_given(a.k_norm)))
            position, guess, slot = T.alloc_var("int64", -1), T.alloc_var("int64", -1), T.alloc_var("int64", -1)

            @T.macro
            def each_input(action: Callable[[Expr, Buffer, Index], None]) -> None:
                """Calls `action(step, tensor, head)` for this team's heads, and then for its norm with a step of None."""
                if is_query:
                    each_head(lambda step, head: action(step, a.query, (run, token, head)), first, p.q_heads)
                elif is_value:
                    each_head(lambda step, head: action(step, a.value, (run, token, head)), first, p.kv_heads)
                else:
                    each_head(lambda step, head: action(step, a.key, (run, token, head)), first, p.kv_heads)

            @T.macro
            def with_norm(action: Callable[[Buffer], None]) -> None:
                if has_norm:
                    if is_query:
                        action(a.q_norm)
                    else:
                        action(a.k_norm)

            if pdl:
                if block < early_blocks * a.processors and has_token:
                    each_input(lambda _, tensor, head: prefetch(tensor, head))
                    if first == 0:
                        with_norm(lambda norm: prefetch(norm, ()))
                    if is_value:
                        T.prefetch_l2(a.slots[run, token])
                    else:
                        # The previous kernel may yet change this.
                        guess = T.cast(T.atomic_load(a.positions[run, token], "relaxed"), "int64")
                        if place == 0 and p.is_in_table(guess):
                            for turn in T.unroll(turns):
                                if is_rotated(turn):
                                    prefetch_angles(r, a.table, guess, part_of(turn))
                T.pdl_sync()

            if has_token:
                position = T.cast(a.positions[run, token], "int64")
                slot = T.cast(a.slots[run, token], "int64")
                each_input(lambda step, tensor, head: load(cells, step, tensor, head))
                with_norm(lambda norm: load(weights, 0, norm, ()))
                # Where the guess was right, no load waits for another.
                if p.is_in_table(guess):
                    load_row(angles, a.table, guess)
                if not is_value and position != guess and p.is_in_table(position):
                    load_row(angles, a.table, position)

            for step in T.unroll(steps):
                for turn in T.unroll(turns):
                    for lane in T.unroll(2 * lanes):
                        unrounded[turn, lane] = wide(cells[step * turns + turn, lane])
                if is_given(a.q_norm) or is_given(a.k_norm):
                    normalise(unrounded, weights, has_norm, a.eps)
                if not is_value:
                    for turn in T.unroll(turns):
                        if is_rotated(turn) and p.is_in_table(position):
                            rotate(r, unrounded, turn, angles, (turn,))
                        for lane in T.unroll(2 * lanes):
                            cells[step * turns + turn, lane] = T.cast(unrounded[turn, lane], r.dtype)

            if has_token:
                if is_query:
                    each_head(lambda step, head: store(cells, step, a.query, (run, token, head)), first, p.q_heads)
                else:
                    page, offset = p.place_of(slot)
                    if not is_value:
                        each_head(lambda step, head: store(cells, step, a.key, (run, token, head)), first, p.kv_heads)
                    if p.is_in_cache(slot):
                        if is_value:
                            each_head(
                                lambda step, head: store(cells, step, a.value_cache, (page, offset, head)),
                                first,
                                p.kv_heads,
                            )
                        else:
                            each_head(
                                lambda step, head: store(cells, step, a.key_cache, (page, offset, head)),
                                first,
                                p.kv_heads,
                            )

    return body
