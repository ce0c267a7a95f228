from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernelforge.ops.pool_reference import pool_size_at, shuffled_slots, step_in_pool, unpadded
from kernelforge.plugin import Key
from kernelforge.plugin.reference import Inputs, Peer, Reference, compiled_peer, normal


def gla_decode(
    q: Tensor, k: Tensor, v: Tensor, gk: Tensor, state: Tensor, *, scale: float | None = None
) -> tuple[Tensor, Tensor]:
    if scale is None or scale <= 0:
        scale = q.shape[-1] ** -0.5
    wide = torch.promote_types(state.dtype, torch.float32)
    new_state = gk.to(wide).exp()[..., None] * state.to(wide) + k.to(wide)[..., None] * v.to(wide)[..., None, :]
    o = scale * (q.to(wide)[..., None] * new_state).sum(-2)
    return o.to(q.dtype), new_state.to(state.dtype)


def gla_decode_inplace(
    q: Tensor, k: Tensor, v: Tensor, gk: Tensor, pool: Tensor, slots: Tensor, *, scale: float | None = None
) -> Tensor:
    (o,) = step_in_pool(lambda state: gla_decode(q, k, v, gk, state, scale=scale), pool, slots)
    return o


def _without_padding(q: Tensor, k: Tensor, v: Tensor, gk: Tensor, pool: Tensor, slots: Tensor) -> Tensor:
    o, pool[slots] = gla_decode(q, k, v, gk, pool[slots])
    return o


def _inputs(key: Key, generator: torch.Generator) -> Inputs:
    batch, heads, dim_k, dim_v = (size for _, size in key.dims)
    q, k, v = (normal((batch, heads, dim), key.dtype, generator, std=0.1) for dim in (dim_k, dim_k, dim_v))
    gk = torch.empty_like(q).uniform_(-1, 0, generator=generator)
    state_dtype = dict(key.options).get("state_dtype", key.dtype)
    return q, k, v, gk, normal((batch, heads, dim_k, dim_v), state_dtype, generator, std=0.1)


def _pool_inputs(key: Key, generator: torch.Generator, *, padded: bool = True) -> Inputs:
    *token, pool = _inputs(key.resized(batch=pool_size_at(key)), generator)
    return *(tensor[: key.size("batch")] for tensor in token), pool, shuffled_slots(key, generator, padded=padded)


def flash_linear_attention() -> Callable[..., Any]:
    """Its recurrent kernel on a sequence of one token. The state that it returns is float32 for every dtype."""
    from fla.ops.common.fused_recurrent import fused_recurrent_fwd_kernel
    from fla.ops.gla import fused_recurrent_gla

    # Its autotuner keeps the winner of the first batch size that it meets, which can cost it 15% at the others.
    autotuner = fused_recurrent_fwd_kernel.fn
    autotuner.cache.clear()
    autotuner.cache_results = False

    def step(q: Tensor, k: Tensor, v: Tensor, gk: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        o, new_state = fused_recurrent_gla(
            q[:, None], k[:, None], v[:, None], gk=gk[:, None], initial_state=state, output_final_state=True
        )
        return o[:, 0], new_state

    return step


REFERENCES = {
    "gla_decode": Reference(
        gla_decode,
        _inputs,
        peers=(compiled_peer(gla_decode), Peer("flash-linear-attention", "fla", flash_linear_attention)),
    ),
    "gla_decode_inplace": Reference(
        gla_decode_inplace, _pool_inputs, peers=(compiled_peer(_without_padding),), workloads=unpadded(_pool_inputs)
    ),
}
