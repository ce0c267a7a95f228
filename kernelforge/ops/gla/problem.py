"""What the GPU's and the CPU's kernels share: the tensors, and the parameters of both ops."""

from typing import TYPE_CHECKING, Any, NamedTuple

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr, PrimFunc, size, strided, wide
from kernelforge.ops.slots import is_in_pool

if TYPE_CHECKING:
    from kernelforge.plugin import Key


class Arguments(NamedTuple):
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


#: A macro that takes `Arguments`.
Body = Any


class Problem:
    """The sizes, dtypes and tensor parameters of a family. Batch and head strides are always run-time values."""

    def __init__(self, family: "Key", *, any_strides: bool) -> None:
        self.in_place = family.op == "gla_decode_inplace"
        self.batch = size("batch")
        self.states = size("pool_size") if self.in_place else self.batch
        self.heads, self.dim_k, self.dim_v = (family.size(name) for name in ("heads", "dim_k", "dim_v"))
        self.dtype = family.dtype
        self.state_dtype = dict(family.options).get("state_dtype", family.dtype)

        def given(name: str, dtype: str, rows: Expr, *dims: int) -> Buffer:
            return strided(name, (rows, self.heads, *dims), dtype, 2 + len(dims) if any_strides else 2)

        self.q, self.k, self.gk = (given(name, self.dtype, self.batch, self.dim_k) for name in ("q", "k", "gk"))
        self.v = given("v", self.dtype, self.batch, self.dim_v)
        self.state = given("state", self.state_dtype, self.states, self.dim_k, self.dim_v)
        self.slots = strided("slots", (self.batch,), dict(family.options).get("slot_dtype", "int32"), 1)
        self.o = T.Tensor((self.batch, self.heads, self.dim_v), self.dtype)
        self.new_state = T.Tensor((self.batch, self.heads, self.dim_k, self.dim_v), self.state_dtype)

    def is_live(self, slot: Expr) -> Expr:
        return is_in_pool(slot, self.states) if self.in_place else True

    def output(self, total: Expr, scale: Expr, slot: Expr) -> Expr:
        # The scale comes as float64, since float32 would round a tiny one to the 0 that asks for the default.
        scaled = total * T.if_then_else(scale <= 0, T.float32(self.dim_k**-0.5), wide(scale))
        return T.cast(T.Select(self.is_live(slot), scaled, T.float32(0)) if self.in_place else scaled, self.dtype)


def as_function(p: Problem, body: Body) -> PrimFunc:
    """The body with the parameters of the op that the problem is of."""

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
        body(Arguments(q, k, v, gk, state, new_state, None, o, scale, processors))

    def gla_decode_inplace(
        q: p.q, k: p.k, v: p.v, gk: p.gk, pool: p.state, slots: p.slots, o: p.o, scale: T.float64, processors: T.int32
    ) -> None:
        body(Arguments(q, k, v, gk, pool, pool, slots, o, scale, processors))

    return T.prim_func(gla_decode_inplace if p.in_place else gla_decode)
