"""What the GPU's and the CPU's kernels of the delta rule share: the tensors, the parameters and the arithmetic."""

from typing import TYPE_CHECKING, Any, NamedTuple

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr, PrimFunc, size, strided, wide
from kernelforge.ops.delta.op import L2NORM_EPS

if TYPE_CHECKING:
    from kernelforge.plugin import Key

#: A macro that takes an op's arguments as one tuple.
Body = Any


class Arguments(NamedTuple):
    q: Buffer
    k: Buffer
    v: Buffer
    g: Buffer
    beta: Buffer
    pool: Buffer
    slots: Buffer
    o: Buffer
    scale: Expr
    l2norm: Expr
    processors: Expr

    @property
    def tensors(self) -> tuple[Buffer, ...]:
        return self[:-3]


class Batch:
    """The run-time sizes, the dtype and the slots of a family of any of the three ops."""

    def __init__(self, family: "Key") -> None:
        self.batch, self.pool_size, self.dtype = size("batch"), size("pool_size"), family.dtype
        self.slots = strided("slots", (self.batch,), dict(family.options).get("slot_dtype", "int32"), 1)


class Rule(Batch):
    """The sizes and tensor parameters of a family. A slot, a row of the batch and its heads may have any stride."""

    def __init__(self, family: "Key", *, any_strides: bool) -> None:
        super().__init__(family)
        k_heads, self.v_heads, self.dim_k, self.dim_v = map(family.size, ("k_heads", "v_heads", "dim_k", "dim_v"))
        self.group = self.v_heads // k_heads
        self.state_dtype = dict(family.options).get("state_dtype", family.dtype)

        def given(name: str, dtype: str, *shape: Expr) -> Buffer:
            return strided(name, shape, dtype, len(shape) if any_strides else 2)

        self.q, self.k = (given(name, self.dtype, self.batch, k_heads, self.dim_k) for name in "qk")
        self.v = given("v", self.dtype, self.batch, self.v_heads, self.dim_v)
        self.g, self.beta = (given(name, "float32", self.batch, self.v_heads) for name in ("g", "beta"))
        pool = self.pool_size, self.v_heads, self.dim_v, self.dim_k
        self.pool = strided("pool", pool, self.state_dtype, 4 if any_strides else 1)
        self.o = T.Tensor((self.batch, self.v_heads, self.dim_v), self.dtype)

    def scale(self, given: Expr, is_none: Expr) -> Expr:
        return T.Select(is_none, T.float32(self.dim_k**-0.5), given)


def inverse_norm(squares: Expr, l2norm: Expr) -> Expr:
    """The factor of q or of k, from its sum of squares."""
    return T.Select(l2norm, T.rsqrt(squares + T.float32(L2NORM_EPS)), T.float32(1))


def update_of(row_by_k: Expr, value: Expr, decay: Expr, beta: Expr, k_factor: Expr) -> Expr:
    """The multiple of k that a row of the state gains. `row_by_k` is their product, before the decay and the norm."""
    return beta * k_factor * (wide(value) - decay * k_factor * row_by_k)


def as_function(p: Rule, body: Body) -> PrimFunc:
    """The body with the op's parameters."""

    @T.prim_func
    def gated_delta_decode(
        q: p.q,
        k: p.k,
        v: p.v,
        g: p.g,
        beta: p.beta,
        pool: p.pool,
        slots: p.slots,
        o: p.o,
        scale: T.float32,
        l2norm: T.bool,
        scale_is_none: T.bool,
        processors: T.int32,
    ) -> None:
        body(Arguments(q, k, v, g, beta, pool, slots, o, p.scale(scale, scale_is_none), l2norm, processors))

    return gated_delta_decode
