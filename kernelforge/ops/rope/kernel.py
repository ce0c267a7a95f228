from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.ops.dsl import Buffer, Expr, PrimFunc, assume_aligned, size, strided, wide
from kernelforge.ops.vectors import PREFETCHED_VECTORS, vectors_a_line

if TYPE_CHECKING:
    from kernelforge.frontend.declaration import Kernel

Index = tuple[Expr, ...]


def build(kernel: "Kernel") -> PrimFunc:
    rotation, sizes = _Rotation(kernel), dict(kernel.family.dims)
    knobs = {name: value for name, value in kernel.config.knobs if name != "lanes"}
    if kernel.family.op == "rope":
        shape = size("batch"), size("seq_len"), sizes["heads"], sizes["head_dim"]
        x, y = (rotation.tensor(name, shape) for name in ("x", "y"))
        if not kernel.target.is_cuda:
            return _portable_rope(rotation, x, y, shape)
        return _rope(rotation, x, y, shape, kernel.target.has_pdl, **knobs)
    problem = _InPlace(rotation, sizes, dict(kernel.family.options).get("position_dtype", "int64"))
    if not kernel.target.is_cuda:
        return _portable_rotary_embedding(rotation, problem)
    return _rotary_embedding(rotation, problem, kernel.target.has_pdl, **knobs)


class _Rotation:
    """How a head is cut into parts. A part is two vectors of `lanes` elements, which hold `lanes` whole pairs."""

    def __init__(self, kernel: "Kernel") -> None:
        options, sizes = dict(kernel.family.options), dict(kernel.family.dims)
        self.dtype, self.is_neox = kernel.family.dtype, options.get("is_neox") != "false"
        self.table_dtype = options.get("table_dtype", self.dtype)
        # TileLang's C target has no local arrays of bfloat16.
        self._held_as = (self.dtype, self.table_dtype) if kernel.target.is_cuda else ("float32", "float32")
        self.any_strides = kernel.config.strategy != "vectors"
        self.lanes = dict(kernel.config.knobs).get("lanes", 1)
        self.half = (sizes.get("rotary_dim") or sizes["head_dim"]) // 2
        self.parts = self.half // self.lanes
        self.per_line = vectors_a_line(self.dtype, self.lanes)
        self.table_rows = size("table_rows")
        self.table = self.tensor("table", (self.table_rows, 2 * self.half), self.table_dtype)

    def tensor(self, name: str, shape: Index, dtype: str | None = None) -> Buffer:
        return strided(name, shape, dtype or self.dtype, len(shape) - (not self.any_strides))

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
        cells, angles = self._held_as
        return T.alloc_local((steps, 2 * self.lanes), cells), T.alloc_local((2, self.lanes), angles)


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
                angles[kind, lane] = T.cast(table[position, kind * r.half + part * r.lanes + lane], angles.dtype)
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
            cells[step, vector * r.lanes + lane] = T.cast(tensor[(*head, r.start(part, vector) + lane)], cells.dtype)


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
            tensor[(*head, r.start(part, vector) + lane)] = T.cast(cells[step, vector * r.lanes + lane], r.dtype)


def _rope(
    r: _Rotation, x_view: Buffer, y_view: Buffer, shape: Index, pdl: bool, *, steps: int, threads: int
) -> PrimFunc:
    """A thread takes one part of `steps` heads of a token."""
    batch, seq_len, heads, _ = shape
    groups = -(-heads // steps)
    per_token = groups * r.parts

    @T.prim_func
    def rope(x: x_view, table: r.table, y: y_view, processors: T.int32) -> None:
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


def _portable_rope(r: _Rotation, x_view: Buffer, y_view: Buffer, shape: Index) -> PrimFunc:
    @T.prim_func
    def rope(x: x_view, table: r.table, y: y_view) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(1):
            T.annotate_restrict_buffers(x, y)
            cells, angles = r.registers(1)
            for b, position, head, part in T.grid(*shape[:3], r.parts):
                _load(r, cells, 0, x, (b, position, head), part)
                _load_angles(r, angles, table, position, part)
                _rotate(r, cells, 0, angles)
                _store(r, cells, 0, y, (b, position, head), part)

    return rope


class _InPlace:
    """The sizes and tensor parameters of rotary_embedding. Its tokens are `outer` runs of `inner`."""

    def __init__(self, r: _Rotation, sizes: dict[str, int], position_dtype: str) -> None:
        self.outer, self.inner = size("outer"), size("inner")
        self.q_heads, self.heads = sizes["q_heads"], sizes["q_heads"] + sizes["kv_heads"]
        #: Either kv_heads, or 0 in a call without a key.
        self.key_heads = size("key_heads")
        self.positions = strided("positions", (self.outer, self.inner), position_dtype, 2)
        self.query = r.tensor("query", (self.outer, self.inner, self.q_heads, sizes["head_size"]))
        # An absent key is not cut into the same runs.
        self.key = r.tensor("key", (size("key_outer"), size("key_inner"), self.key_heads, sizes["head_size"]))


def _rotary_embedding(r: _Rotation, p: _InPlace, pdl: bool, *, steps: int, threads: int) -> PrimFunc:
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


def _portable_rotary_embedding(r: _Rotation, p: _InPlace) -> PrimFunc:
    @T.macro
    def rotate_heads(tensor: Buffer, table: Buffer, run: Expr, token: Expr, position: Expr) -> None:
        cells, angles = r.registers(1)
        for head, part in T.grid(tensor.shape[2], r.parts):
            _load(r, cells, 0, tensor, (run, token, head), part)
            _load_angles(r, angles, table, position, part)
            _rotate(r, cells, 0, angles)
            _store(r, cells, 0, tensor, (run, token, head), part)

    @T.prim_func
    def rotary_embedding(positions: p.positions, query: p.query, key: p.key, table: r.table) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(1):
            for run, token in T.grid(p.outer, p.inner):
                position = T.cast(positions[run, token], "int64")
                if position >= 0 and position < r.table_rows:
                    rotate_heads(query, table, run, token, position)
                    rotate_heads(key, table, run, token, position)

    return rotary_embedding
