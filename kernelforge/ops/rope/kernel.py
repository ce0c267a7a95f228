"""The GPU kernels."""

from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr, PrimFunc, assume_aligned, wide
from kernelforge.ops.rope import cpu
from kernelforge.ops.rope.problem import Index, InPlace, OutOfPlace, Problem
from kernelforge.ops.vectors import PREFETCHED_VECTORS, vectors_a_line

if TYPE_CHECKING:
    from kernelforge.plugin import Kernel


def build(kernel: "Kernel") -> PrimFunc:
    if not kernel.target.is_cuda:
        return cpu.build(kernel)
    rotation = _Rotation(kernel)
    knobs = {name: value for name, value in kernel.config.knobs if name != "lanes"}
    if kernel.family.op == "rope":
        return _rope(rotation, OutOfPlace(rotation), kernel.target.has_pdl, **knobs)
    return _rotary_embedding(rotation, InPlace(rotation), kernel.target.has_pdl, **knobs)


class _Rotation(Problem):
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
def _prefetch(r: _Rotation, tensor: Buffer, head: Index, part: Expr) -> None:
    if part % r.per_line == 0:
        for vector in T.unroll(2):
            T.prefetch_l2(tensor[(*head, r.start(part, vector))])


@T.macro
def _prefetch_angles(r: _Rotation, table: Buffer, position: Expr, part: Expr) -> None:
    if part % (r.per_line // 2) == 0:
        for kind in T.unroll(2):
            T.prefetch_l2(table[position, kind * r.half + part * r.lanes])


@T.macro
def _load_angles(r: _Rotation, angles: Buffer, table: Buffer, position: Expr, part: Expr) -> None:
    for kind in T.unroll(2):
        if r.is_neox or r.lanes == 1:
            for lane in T.vectorized(r.lanes):
                angles[kind, lane] = table[position, kind * r.half + part * r.lanes + lane]
        else:
            run = r.lanes // 2
            for vector in T.unroll(2):
                for lane in T.vectorized(run):
                    first = kind * r.half + vector * (r.half // 2) + part * run
                    angles[kind, vector * run + lane] = table[position, first + lane]


@T.macro
def _load(r: _Rotation, cells: Buffer, step: Expr, tensor: Buffer, head: Index, part: Expr) -> None:
    for vector in T.unroll(2):
        for lane in T.vectorized(r.lanes):
            cells[step, vector * r.lanes + lane] = tensor[(*head, r.start(part, vector) + lane)]


@T.macro
def _rotate(r: _Rotation, cells: Buffer, step: Expr, angles: Buffer) -> None:
    turned = T.alloc_local((2,), "float32")
    for number in T.unroll(r.lanes):
        u, v = r.pair(number)
        turned[0] = wide(cells[step, u]) * wide(angles[0, number]) - wide(cells[step, v]) * wide(angles[1, number])
        turned[1] = wide(cells[step, v]) * wide(angles[0, number]) + wide(cells[step, u]) * wide(angles[1, number])
        cells[step, u] = T.cast(turned[0], cells.dtype)
        cells[step, v] = T.cast(turned[1], cells.dtype)


@T.macro
def _store(r: _Rotation, cells: Buffer, step: Expr, tensor: Buffer, head: Index, part: Expr) -> None:
    for vector in T.unroll(2):
        for lane in T.vectorized(r.lanes):
            tensor[(*head, r.start(part, vector) + lane)] = cells[step, vector * r.lanes + lane]


def _rope(r: _Rotation, p: OutOfPlace, pdl: bool, *, steps: int, threads: int) -> PrimFunc:
    """A thread takes one part of `steps` heads of a token."""
    batch, seq_len, heads, _ = p.shape
    groups = -(-heads // steps)
    per_token = groups * r.parts

    @T.prim_func
    def rope(x: p.x, table: r.table, y: p.y, processors: T.int32) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(T.ceildiv(batch * seq_len * per_token, threads), threads=threads) as block:
            T.annotate_restrict_buffers(x, y)
            assume_aligned((x, table, y), r.lanes)
            cells, angles = r.registers(steps)
            thread = T.cast(block, "int64") * threads + T.get_thread_binding()
            # Held in registers, since TileLang would repeat the divisions in every index.
            b = T.alloc_var("int64", 0)
            position = T.alloc_var("int64", T.truncdiv(thread, per_token))
            place = T.alloc_var("int32", T.cast(thread - position * per_token, "int32"))
            group, part = T.truncdiv(place, r.parts), T.truncmod(place, r.parts)
            if position >= seq_len:
                b = T.truncdiv(position, seq_len)
                position -= b * seq_len
            if pdl:
                if block < PREFETCHED_VECTORS // (steps * threads) * processors and b < batch:
                    for step in T.unroll(steps):
                        if heads % steps == 0 or step * groups + group < heads:
                            _prefetch(r, x, (b, position, step * groups + group), part)
                    if group == 0:
                        _prefetch_angles(r, table, position, part)
                T.pdl_sync()
                T.pdl_trigger()
            if b < batch:
                for step in T.unroll(steps):
                    if heads % steps == 0 or step * groups + group < heads:
                        _load(r, cells, step, x, (b, position, step * groups + group), part)
                _load_angles(r, angles, table, position, part)
                for step in T.unroll(steps):
                    if heads % steps == 0 or step * groups + group < heads:
                        _rotate(r, cells, step, angles)
                        _store(r, cells, step, y, (b, position, step * groups + group), part)

    return rope


def _rotary_embedding(r: _Rotation, p: InPlace, pdl: bool, *, steps: int, threads: int) -> PrimFunc:
    """As `_rope`, with the key's heads numbered on from the query's."""
    groups = -(-p.heads // steps)
    per_token = groups * r.parts

    @T.macro
    def each_head(action: Expr, query: Buffer, key: Buffer, run: Expr, token: Expr, group: Expr) -> None:
        for step in T.unroll(steps):
            head = step * groups + group
            if head < p.q_heads:
                action(step, query, (run, token, head))
            elif head - p.q_heads < p.key_heads:
                action(step, key, (run, token, head - p.q_heads))

    @T.prim_func
    def rotary_embedding(
        positions: p.positions, query: p.query, key: p.key, table: r.table, processors: T.int32
    ) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(T.ceildiv(p.outer * p.inner * per_token, threads), threads=threads) as block:
            assume_aligned((query, key, table), r.lanes)
            cells, angles = r.registers(steps)
            thread = T.cast(block, "int64") * threads + T.get_thread_binding()
            token = T.alloc_var("int64", T.truncdiv(thread, per_token))
            place = T.alloc_var("int32", T.cast(thread - token * per_token, "int32"))
            group, part = T.truncdiv(place, r.parts), T.truncmod(place, r.parts)
            position = T.alloc_var("int64")
            run = T.alloc_var("int64", 0)
            if token >= p.inner:
                run = T.truncdiv(token, p.inner)
                token -= run * p.inner
            heads = query, key, run, token, group
            if pdl:
                if block < PREFETCHED_VECTORS // (steps * threads) * processors and run < p.outer:
                    each_head(lambda _, tensor, head: _prefetch(r, tensor, head, part), *heads)
                    if group == 0:
                        # The previous kernel may yet change this, which would only waste the prefetch.
                        position = T.cast(T.atomic_load(positions[run, token], "relaxed"), "int64")
                        if position >= 0 and position < r.table_rows:
                            _prefetch_angles(r, table, position, part)
                T.pdl_sync()
                T.pdl_trigger()
            if run < p.outer:
                position = T.cast(positions[run, token], "int64")
                # These loads are in flight while the position arrives.
                each_head(lambda step, tensor, head: _load(r, cells, step, tensor, head, part), *heads)
                if position >= 0 and position < r.table_rows:
                    _load_angles(r, angles, table, position, part)
                    for step in T.unroll(steps):
                        _rotate(r, cells, step, angles)
                    each_head(lambda step, tensor, head: _store(r, cells, step, tensor, head, part), *heads)

    return rotary_embedding
