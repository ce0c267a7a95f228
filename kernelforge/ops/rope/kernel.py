"""The GPU kernels."""

from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr, PrimFunc, assume_aligned
from kernelforge.ops.rope import cpu
from kernelforge.ops.rope.problem import Index, InPlace, OutOfPlace
from kernelforge.ops.rope.rotation import Rotation, load_angles, prefetch_angles, rotate
from kernelforge.ops.vectors import PREFETCHED_VECTORS

if TYPE_CHECKING:
    from kernelforge.plugin import Kernel


def build(kernel: "Kernel") -> PrimFunc:
    if not kernel.target.is_cuda:
        return cpu.build(kernel)
    rotation = Rotation(kernel)
    knobs = {name: value for name, value in kernel.config.knobs if name != "lanes"}
    if kernel.family.op == "rope":
        return _rope(rotation, OutOfPlace(rotation), kernel.target.has_pdl, **knobs)
    return _rotary_embedding(rotation, InPlace(rotation), kernel.target.has_pdl, **knobs)


@T.macro
def _prefetch(r: Rotation, tensor: Buffer, head: Index, part: Expr) -> None:
    if part % r.per_line == 0:
        for vector in T.unroll(2):
            T.prefetch_l2(tensor[(*head, r.start(part, vector))])


@T.macro
def _load(r: Rotation, cells: Buffer, step: Expr, tensor: Buffer, head: Index, part: Expr) -> None:
    for vector in T.unroll(2):
        for lane in T.vectorized(r.lanes):
            cells[step, vector * r.lanes + lane] = tensor[(*head, r.start(part, vector) + lane)]


@T.macro
def _store(r: Rotation, cells: Buffer, step: Expr, tensor: Buffer, head: Index, part: Expr) -> None:
    for vector in T.unroll(2):
        for lane in T.vectorized(r.lanes):
            tensor[(*head, r.start(part, vector) + lane)] = cells[step, vector * r.lanes + lane]


def _rope(r: Rotation, p: OutOfPlace, pdl: bool, *, steps: int, threads: int) -> PrimFunc:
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
                        prefetch_angles(r, table, position, part)
                T.pdl_sync()
                T.pdl_trigger()
            if b < batch:
                for step in T.unroll(steps):
                    if heads % steps == 0 or step * groups + group < heads:
                        _load(r, cells, step, x, (b, position, step * groups + group), part)
                load_angles(r, angles, table, position, part)
                for step in T.unroll(steps):
                    if heads % steps == 0 or step * groups + group < heads:
                        rotate(r, cells, step, angles)
                        _store(r, cells, step, y, (b, position, step * groups + group), part)

    return rope


def _rotary_embedding(r: Rotation, p: InPlace, pdl: bool, *, steps: int, threads: int) -> PrimFunc:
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
                            prefetch_angles(r, table, position, part)
                T.pdl_sync()
                T.pdl_trigger()
            if run < p.outer:
                position = T.cast(positions[run, token], "int64")
                # These loads are in flight while the position arrives.
                each_head(lambda step, tensor, head: _load(r, cells, step, tensor, head, part), *heads)
                if position >= 0 and position < r.table_rows:
                    load_angles(r, angles, table, position, part)
                    for step in T.unroll(steps):
                        rotate(r, cells, step, angles)
                    each_head(lambda step, tensor, head: _store(r, cells, step, tensor, head, part), *heads)

    return rotary_embedding
