"""What all kernels of the two convolution ops share: the tensors, the parameters and the arithmetic."""

import math
from typing import TYPE_CHECKING, NamedTuple

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr, PrimFunc, size, strided, wide
from kernelforge.ops.delta.configs import channels_of
from kernelforge.ops.delta.problem import Batch, Body
from kernelforge.ops.gated.problem import times_sigmoid

if TYPE_CHECKING:
    from kernelforge.plugin import Key

#: Past this, float32 cannot tell softplus(x) from x.
_SOFTPLUS_LIMIT = 20


def flat_size(tensor: Buffer) -> int:
    """The elements of one row of the batch."""
    return math.prod(int(extent) for extent in tensor.shape[1:])


def flat_index(tensor: Buffer, b: Expr, element: Expr) -> tuple[Expr, ...]:
    """The index of an element of row b, which is counted as if the row were flat."""
    index: list[Expr] = []
    for extent in reversed(tensor.shape[2:]):
        index.insert(0, element % int(extent))
        element = element // int(extent)
    return b, element, *index


class Part(NamedTuple):
    """An input that gives neighbouring channels from `first` on, and their output."""

    x: Buffer
    y: Buffer
    first: int


class Gates(NamedTuple):
    a: Buffer
    b: Buffer
    a_log: Buffer
    dt_bias: Buffer
    g: Buffer
    beta: Buffer


class Arguments(NamedTuple):
    parts: tuple[Part, ...]
    gates: Gates | None
    pool: Buffer
    weight: Buffer
    slots: Buffer
    bias: Buffer
    silu: Expr
    processors: Expr

    @property
    def tensors(self) -> tuple[Buffer, ...]:
        of_parts = (tensor for part in self.parts for tensor in (part.x, part.y))
        return *of_parts, *(self.gates or ()), self.pool, self.weight, self.slots, self.bias

    @property
    def has_bias(self) -> Expr:
        return self.bias.shape[0] > 0


class Convolution(Batch):
    """The sizes and the filter's parameters of a family. Without `any_strides`, a pool's channels are contiguous."""

    def __init__(self, family: "Key", *, any_strides: bool) -> None:
        super().__init__(family)
        self.family, self._any_strides = family, any_strides
        self.channels, self.width = channels_of(family), family.size("width")
        # At a width of 1 the pool is empty, and its strides mean nothing.
        of_channel = size("pool_stride1") if any_strides or self.width == 1 else 1
        strides = size("pool_stride0"), of_channel, size("pool_stride2")
        self.pool = T.StridedTensor((self.pool_size, self.channels, self.width - 1), strides, self.dtype)
        self.weight = strided("weight", (self.channels, self.width), self.dtype, 2 if any_strides else 0)
        # Its size is channels, or 0 in a call without it.
        self.bias = strided("bias", (size("bias_size"),), self.dtype, 1 if any_strides else 0)

    def input(self, name: str, *dims: int) -> Buffer:
        return strided(name, (self.batch, *dims), self.dtype, len(dims) + 1 if self._any_strides else len(dims))


@T.macro
def activate(sums: Buffer, silu: Expr) -> None:
    if silu:
        for lane in T.unroll(sums.shape[0]):
            sums[lane] = times_sigmoid(sums[lane], sums[lane])


@T.macro
def load_gates(given: Buffer, rate: Buffer, gates: Gates, b: Expr, head: Expr) -> None:
    """A value head's a, dt_bias and b into `given`, and its a_log into `rate`."""
    given[0] = gates.a[flat_index(gates.a, b, head)]
    given[1] = gates.dt_bias[head]
    given[2] = gates.b[flat_index(gates.b, b, head)]
    rate[0] = gates.a_log[head]


@T.macro
def write_gates(given: Buffer, rate: Buffer, gates: Gates, b: Expr, head: Expr, is_live: Expr) -> None:
    step = wide(given[0]) + wide(given[1])
    softplus = T.Select(step > _SOFTPLUS_LIMIT, step, T.log1p(T.exp(step)))
    gates.g[b, head] = T.Select(is_live, -T.exp(rate[0]) * softplus, T.float32(0))
    gates.beta[b, head] = T.Select(is_live, times_sigmoid(T.float32(1), wide(given[2])), T.float32(0))


def as_function(p: Convolution, body: Body) -> PrimFunc:
    """The body with the parameters of the op that the problem is of."""
    return _plain(p, body) if p.family.op == "causal_conv1d_update" else _with_gates(p, body)


def _plain(p: Convolution, body: Body) -> PrimFunc:
    x_, y_ = p.input("x", p.channels), T.Tensor((p.batch, p.channels), p.dtype)

    @T.prim_func
    def causal_conv1d_update(
        x: x_, pool: p.pool, weight: p.weight, slots: p.slots, bias: p.bias, y: y_, silu: T.bool, processors: T.int32
    ) -> None:
        body(Arguments((Part(x, y, 0),), None, pool, weight, slots, bias, silu, processors))

    return causal_conv1d_update


def _with_gates(p: Convolution, body: Body) -> PrimFunc:
    k_heads, group, dim_k, dim_v = map(p.family.size, ("k_heads", "group", "dim_k", "dim_v"))
    v_heads, k_channels = k_heads * group, k_heads * dim_k
    q_, k_, v_ = p.input("q", k_heads, dim_k), p.input("k", k_heads, dim_k), p.input("v", k_heads, group, dim_v)
    a_, b_ = (strided(name, (p.batch, k_heads, group), p.dtype, 3) for name in "ab")
    a_log_, dt_bias_ = strided("a_log", (v_heads,), "float32", 1), strided("dt_bias", (v_heads,), p.dtype, 1)

    @T.prim_func
    def gated_delta_inputs(
        q: q_,
        k: k_,
        v: v_,
        a: a_,
        b: b_,
        pool: p.pool,
        weight: p.weight,
        slots: p.slots,
        a_log: a_log_,
        dt_bias: dt_bias_,
        bias: p.bias,
        q_out: T.Tensor((p.batch, k_heads, dim_k), p.dtype),
        k_out: T.Tensor((p.batch, k_heads, dim_k), p.dtype),
        v_out: T.Tensor((p.batch, v_heads, dim_v), p.dtype),
        g: T.Tensor((p.batch, v_heads), "float32"),
        beta: T.Tensor((p.batch, v_heads), "float32"),
        processors: T.int32,
    ) -> None:
        parts = Part(q, q_out, 0), Part(k, k_out, k_channels), Part(v, v_out, 2 * k_channels)
        body(Arguments(parts, Gates(a, b, a_log, dt_bias, g, beta), pool, weight, slots, bias, True, processors))

    return gated_delta_inputs
