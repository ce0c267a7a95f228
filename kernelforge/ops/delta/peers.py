"""What `bench` times beside the three ops. Each peer gets its own layout, which is made outside the timing."""

import functools

import torch
from torch import Tensor

from kernelforge.ops.peers import Call, prepared, vllm_module
from kernelforge.plugin import Key
from kernelforge.plugin.reference import Inputs


def _with_null_slot(pool: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """A copy of the pool behind one more slot, since vLLM's slot 0 is padding, and the slots in that."""
    longer = pool.new_empty_strided((len(pool) + 1, *pool.shape[1:]), pool.stride())
    longer[1:] = pool
    return longer, (slots + 1).int()


def _packed(*parts: Tensor) -> Tensor:
    return torch.cat([part.flatten(1) for part in parts], 1)


def vllm_packed_decode() -> Call:
    """Its kernel computes the gates itself, so it gets the a and b from which they follow."""
    library = vllm_module("vllm.third_party.flash_linear_attention.ops.fused_recurrent")

    def prepare(*inputs: Tensor, scale: float | None = None, l2norm: bool = False) -> Call:
        q, k, v, g, beta, pool, slots = inputs
        a, b, zeros = (-g).expm1().log().to(v.dtype), beta.logit().to(v.dtype), g.new_zeros(g.shape[1])
        states, indices = _with_null_slot(pool, slots)
        scale, o = q.shape[-1] ** -0.5 if scale is None else scale, v.new_empty(len(v), 1, *v.shape[1:])
        arguments = _packed(q, k, v), a, b, zeros, zeros.to(v.dtype), scale, states, o, indices, l2norm
        return lambda: library.fused_recurrent_gated_delta_rule_packed_decode(*arguments)[0][:, 0]

    return prepared(prepare)


def flash_linear_attention(is_v_first: bool = False) -> Call:
    """Its recurrent kernel on one token, in place. It takes no slots, so it gets the batch's states in their order."""
    from fla.ops.gated_delta_rule.fused_recurrent import fused_recurrent_gated_delta_rule_fwd as forward

    def prepare(*inputs: Tensor, scale: float | None = None, l2norm: bool = False) -> Call:
        *token, pool, slots = inputs
        q, k, v, g, beta = (tensor[:, None].contiguous() for tensor in token)
        settings = {
            "scale": q.shape[-1] ** -0.5 if scale is None else scale,
            "initial_state": pool[slots] if is_v_first else pool[slots].mT.contiguous(),
            "inplace_final_state": True,
            "use_qk_l2norm_in_kernel": l2norm,
            "state_v_first": is_v_first,
        }
        return lambda: forward(q, k, v, g=g, beta=beta, **settings)[0][:, 0]

    return prepared(prepare)


def has_vllm_width(key: Key, inputs: Inputs) -> bool:
    return 2 <= key.size("width") <= 6


def _vllm_conv(x: Tensor, pool: Tensor, weight: Tensor, slots: Tensor, bias: Tensor | None, silu: bool = True) -> Call:
    """It writes its result over its input, so it gets a copy of x."""
    update = vllm_module("vllm.model_executor.layers.mamba.ops.causal_conv1d").causal_conv1d_update
    states, indices = _with_null_slot(pool, slots)
    return functools.partial(update, x.clone(), states, weight, bias, silu, conv_state_indices=indices)


def vllm_conv_update() -> Call:
    return prepared(_vllm_conv)


def vllm_conv_of_projections() -> Call:
    """Less than the op does: vLLM first packs q, k and v by a copy, and leaves the gates to its next kernel."""

    def prepare(*inputs: Tensor) -> Call:
        q, k, v, _a, _b, pool, weight, slots, _a_log, _dt_bias, bias = inputs
        return _vllm_conv(_packed(q, k, v), pool, weight, slots, bias)

    return prepared(prepare)
