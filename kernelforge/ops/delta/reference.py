import functools

import torch
from torch import Tensor
from torch.nn import functional

from kernelforge.ops.delta import peers
from kernelforge.ops.delta.configs import channels_of
from kernelforge.ops.delta.op import L2NORM_EPS
from kernelforge.ops.pool_reference import pool_size_at, shuffled_slots, step_in_pool, unpadded
from kernelforge.plugin import Key
from kernelforge.plugin.reference import Inputs, Peer, Reference, normal, widen


def gated_delta_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    pool: Tensor,
    slots: Tensor,
    *,
    scale: float | None = None,
    l2norm: bool = False,
) -> Tensor:
    def for_each_value_head(heads: Tensor) -> Tensor:
        heads = widen(heads)
        if l2norm:
            heads = heads * (heads.square().sum(-1, keepdim=True) + L2NORM_EPS).rsqrt()
        return heads.repeat_interleave(v.shape[1] // k.shape[1], 1)[:, :, None]

    def step(state: Tensor) -> tuple[Tensor, Tensor]:
        query, key = for_each_value_head(q), for_each_value_head(k)
        state = widen(state) * g.exp()[..., None, None]
        update = beta[..., None] * (v - (state * key).sum(-1))
        state += update[..., None] * key
        o = (state * query).sum(-1) * (q.shape[-1] ** -0.5 if scale is None else scale)
        return o.to(v.dtype), state.to(pool.dtype)

    return step_in_pool(step, pool, slots)[0]


def _convolve(x: Tensor, history: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> tuple[Tensor, Tensor]:
    window = torch.cat([history, x[..., None]], -1)
    y = (widen(window) * weight).sum(-1)
    if bias is not None:
        y += bias
    return (functional.silu(y) if silu else y).to(x.dtype), window[..., 1:]


def causal_conv1d_update(
    x: Tensor, pool: Tensor, weight: Tensor, slots: Tensor, bias: Tensor | None = None, *, silu: bool = True
) -> Tensor:
    return step_in_pool(lambda history: _convolve(x, history, weight, bias, silu), pool, slots)[0]


def gated_delta_inputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    pool: Tensor,
    weight: Tensor,
    slots: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    def step(history: Tensor) -> tuple[Tensor, ...]:
        parts = q, k, v.flatten(1, 2)
        y, history = _convolve(torch.cat([part.flatten(1) for part in parts], 1), history, weight, bias, silu=True)
        pieces = y.split([part.shape[1:].numel() for part in parts], 1)
        outputs = (piece.reshape(part.shape).contiguous() for piece, part in zip(pieces, parts, strict=True))
        g = -a_log.exp() * functional.softplus(widen(a.flatten(1)) + dt_bias)
        return *outputs, g, widen(b.flatten(1)).sigmoid(), history

    return step_in_pool(step, pool, slots)


def _rule_inputs(key: Key, generator: torch.Generator, *, padded: bool = True) -> Inputs:
    """Keys have a length of about 1, as they must for the state to stay bounded without `l2norm`."""
    batch, k_heads, v_heads, dim_k, dim_v = (size for _, size in key.dims)
    q, k = (normal((batch, k_heads, dim_k), key.dtype, generator, std=dim_k**-0.5) for _ in range(2))
    v = normal((batch, v_heads, dim_v), key.dtype, generator)
    gate, strength = (normal((batch, v_heads), "float32", generator) for _ in range(2))
    state_dtype = dict(key.options).get("state_dtype", key.dtype)
    pool = normal((pool_size_at(key), v_heads, dim_v, dim_k), state_dtype, generator, std=0.1)
    slots = shuffled_slots(key, generator, padded=padded)
    return q, k, v, functional.logsigmoid(gate + 2), strength.sigmoid(), pool, slots


def _filter_inputs(key: Key, generator: torch.Generator, padded: bool) -> Inputs:
    """The pool, with its channels contiguous as in vLLM, the weight, the slots and the bias."""
    channels, width = channels_of(key), key.size("width")
    pool = normal((pool_size_at(key), width - 1, channels), key.dtype, generator).mT
    weight = normal((channels, width), key.dtype, generator, std=width**-0.5)
    return pool, weight, shuffled_slots(key, generator, padded=padded), normal((channels,), key.dtype, generator)


def _conv_inputs(key: Key, generator: torch.Generator, *, padded: bool = True) -> Inputs:
    x = normal((key.size("batch"), key.size("channels")), key.dtype, generator)
    return x, *_filter_inputs(key, generator, padded)


def _projections(key: Key, generator: torch.Generator, *, padded: bool = True) -> Inputs:
    """Views of Qwen3-Next's two projections, which give each key head its q, k, v and z, and its b and a."""
    batch, k_heads, group, dim_k, dim_v, _ = (size for _, size in key.dims)
    widths = [dim_k, dim_k, group * dim_v, group * dim_v]
    q, k, v, _z = normal((batch, k_heads, sum(widths)), key.dtype, generator).split(widths, -1)
    b, a = normal((batch, k_heads, 2 * group), key.dtype, generator).chunk(2, -1)
    *of_filter, bias = _filter_inputs(key, generator, padded)
    a_log, dt_bias = (normal((k_heads * group,), dtype, generator) for dtype in ("float32", key.dtype))
    return q, k, v.unflatten(-1, (group, dim_v)), a, b, *of_filter, a_log, dt_bias, bias


REFERENCES = {
    "gated_delta_decode": Reference(
        gated_delta_decode,
        _rule_inputs,
        peers=(
            Peer("vLLM", "vllm", peers.vllm_packed_decode),
            Peer("flash-linear-attention", "fla", peers.flash_linear_attention),
            Peer("flash-linear-attention, V first", "fla", functools.partial(peers.flash_linear_attention, True)),
        ),
        workloads=unpadded(_rule_inputs),
        scalars=lambda key: [{"l2norm": True}, {"scale": 0.3}],
    ),
    "causal_conv1d_update": Reference(
        causal_conv1d_update,
        _conv_inputs,
        peers=(Peer("vLLM", "vllm", peers.vllm_conv_update, peers.has_vllm_width),),
        workloads=unpadded(_conv_inputs),
        scalars=lambda key: [{}, {"silu": False}],
    ),
    "gated_delta_inputs": Reference(
        gated_delta_inputs,
        _projections,
        peers=(Peer("vLLM's convolution alone", "vllm", peers.vllm_conv_of_projections, peers.has_vllm_width),),
        workloads=unpadded(_projections),
    ),
}
