"""What the GPU's and the CPU's kernels share: the sizes, the tensors and the parameters."""

from typing import Any, NamedTuple

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr, PrimFunc, size, strided
from kernelforge.ops.rope.problem import Index, Problem


class Arguments(NamedTuple):
    positions: Buffer
    query: Buffer
    key: Buffer
    value: Buffer
    table: Buffer
    key_cache: Buffer
    value_cache: Buffer
    slots: Buffer
    q_norm: Buffer
    k_norm: Buffer
    eps: Expr
    offset: Expr
    processors: Expr

    @property
    def tensors(self) -> tuple[Buffer, ...]:
        return self[:-3]


#: A macro that takes `Arguments`.
Body = Any


class Tokens:
    """The sizes and tensor parameters of a family. Its tokens are `outer` runs of `inner`."""

    def __init__(self, r: Problem) -> None:
        self.outer, self.inner, self.pages, self._table_rows = size("outer"), size("inner"), size("pages"), r.table_rows
        self.q_heads, self.kv_heads = r.sizes["q_heads"], r.sizes["kv_heads"]
        self.head_size, self.page_size = r.sizes["head_size"], r.sizes["page_size"]
        tokens = self.outer, self.inner
        self.positions = strided("positions", tokens, r.options.get("position_dtype", "int64"), 2)
        self.slots = strided("slots", tokens, r.options.get("slot_dtype", "int64"), 2)
        self.query = r.tensor("query", (*tokens, self.q_heads, self.head_size))
        self.key, self.value = (r.tensor(name, (*tokens, self.kv_heads, self.head_size)) for name in ("key", "value"))
        cache = self.pages, self.page_size, self.kv_heads, self.head_size
        self.key_cache, self.value_cache = (r.tensor(name, cache) for name in ("key_cache", "value_cache"))
        self.table = r.table
        # The size of each is head_size, or 0 in a call without it.
        self.q_norm, self.k_norm = (r.tensor(name, (size(f"{name}_size"),)) for name in ("q_norm", "k_norm"))

    def is_in_table(self, position: Expr) -> Expr:
        return T.And(position >= 0, position < self._table_rows)

    def is_in_cache(self, slot: Expr) -> Expr:
        return T.And(slot >= 0, slot < self.pages * self.page_size)

    def place_of(self, slot: Expr) -> Index:
        """The page of a slot that is in the cache, and the offset in that page."""
        return T.truncdiv(slot, self.page_size), T.truncmod(slot, self.page_size)


def is_given(norm: Buffer) -> Expr:
    return norm.shape[0] > 0


def as_function(p: Tokens, body: Body) -> PrimFunc:
    """The body with the op's parameters."""

    @T.prim_func
    def rope_and_cache(
        positions: p.positions,
        query: p.query,
        key: p.key,
        value: p.value,
        table: p.table,
        key_cache: p.key_cache,
        value_cache: p.value_cache,
        slots: p.slots,
        q_norm: p.q_norm,
        k_norm: p.k_norm,
        eps: T.float32,
        offset: T.float32,
        processors: T.int32,
    ) -> None:
        tensors = positions, query, key, value, table, key_cache, value_cache, slots, q_norm, k_norm
        body(Arguments(*tensors, eps, offset, processors))

    return rope_and_cache
