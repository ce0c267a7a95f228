"""Finding out whether a model is a decoder that the plug-in knows, from a trace of its forward.

It passes only if it calls vLLM's layers in a known order, each on the outputs of the right ones. So a class that
scales, clamps or reorders anything is found out, whatever its name and in any version of vLLM.
"""

from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.linear import (
    MergedColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from kernelforge.integrations.vllm import hooks
from kernelforge.integrations.vllm.plan import LeftToVllm
from kernelforge.integrations.vllm.trace import PRODUCT, ROWS, SIGMOID, Trace


class SelfAttention(NamedTuple):
    qkv: Any
    q_norm: Any
    k_norm: Any
    rope: Any
    attention: Any
    output: Any
    #: Whether a gate follows each query head in the product, whose sigmoid multiplies that head's output.
    is_gated: bool


class DeltaNet(NamedTuple):
    layer: Any


class Mlp(NamedTuple):
    gate_up: Any
    down: Any


class Mixture(NamedTuple):
    router: Any
    #: vLLM's layer, which holds the routed experts and the choice among them.
    runner: Any
    shared: Mlp | None
    #: The product whose sigmoid multiplies the shared expert's output.
    shared_gate: Any


class Block(NamedTuple):
    """One decoder layer's parts, in the order of their calls."""

    mixer: SelfAttention | DeltaNet
    mlp_norm: Any
    mlp: Mlp | Mixture
    #: That of the next block's input, or the model's last.
    next_norm: Any


class Decoder(NamedTuple):
    embedding: Any
    first_norm: Any
    blocks: list[Block]


def split_heads(qkv: Any, joined: torch.Tensor, *, is_gated: bool) -> tuple[torch.Tensor, ...]:
    """Views of the query, key and value in a product's output, and then of any gate."""
    by_head = joined.view(joined.shape[0], -1, qkv.head_size)
    q, k, v = by_head.split_with_sizes([qkv.num_heads, qkv.num_kv_heads, qkv.num_kv_heads], dim=1)
    return (q[:, 0::2], k, v, q[:, 1::2]) if is_gated else (q, k, v)


def _read_norm(trace: Trace, *inputs: torch.Tensor) -> tuple[Any, ...]:
    return trace.expect(GemmaRMSNorm if trace.is_next(GemmaRMSNorm) else RMSNorm, *inputs)


def _read_attention(trace: Trace, positions: torch.Tensor, x: torch.Tensor) -> tuple[SelfAttention, torch.Tensor]:
    qkv, joined = trace.expect(QKVParallelLinear, x)
    is_gated = (upcoming := trace.next_layer(Attention)) is not None and qkv.num_heads == 2 * upcoming.num_heads
    q, k, v, *gates = split_heads(qkv, joined, is_gated=is_gated)
    q_norm = k_norm = None
    if trace.is_next(RMSNorm, GemmaRMSNorm):
        q_norm, q = _read_norm(trace, q)
        k_norm, k = trace.expect(type(q_norm), k)
        if {q.shape[-1], k.shape[-1]} != {qkv.head_size} or q_norm.variance_epsilon != k_norm.variance_epsilon:
            raise LeftToVllm("the model's query and key norms are not alike, and over one head")
    rope, q, k = trace.expect(RotaryEmbedding, positions, q, k)
    attention, x = trace.expect(Attention, q, k, v)
    if not rope.head_size == attention.head_size == qkv.head_size:
        raise LeftToVllm("the model's layers disagree on the size of a head")
    if is_gated:
        _, gate = trace.expect(SIGMOID, *gates)
        _, x = trace.expect(PRODUCT, x, gate)
    output, x = trace.expect(RowParallelLinear, x)
    return SelfAttention(qkv, q_norm, k_norm, rope, attention, output, is_gated), x


def _read_mlp(trace: Trace, x: torch.Tensor) -> tuple[Mlp, torch.Tensor]:
    gate_up, x = trace.expect(MergedColumnParallelLinear, x)
    _, x = trace.expect(SiluAndMul, x)
    down, x = trace.expect(RowParallelLinear, x)
    return Mlp(gate_up, down), x


def _read_shared_expert(module: torch.nn.Module, x: torch.Tensor) -> tuple[Mlp, Any]:
    """vLLM's layer calls it, and so the model's own trace does not show it."""
    trace = Trace(module, x.dtype, x)
    mlp, y = _read_mlp(trace, x)
    if not trace.is_next(ReplicatedLinear):
        raise LeftToVllm("the shared expert has no gate")
    layer, logit = trace.expect(ReplicatedLinear, x)
    if layer.output_size != 1:
        raise LeftToVllm("the shared expert's gate is not one number a token")
    _, gate = trace.expect(SIGMOID, logit)
    _, y = trace.expect(PRODUCT, gate, y)
    trace.expect_end(y)
    return mlp, layer


def _read_mixture(trace: Trace, x: torch.Tensor) -> tuple[Mixture, torch.Tensor]:
    router, logits = trace.expect(ReplicatedLinear, x) if trace.is_next(ReplicatedLinear) else (None, x)
    runner, y = trace.expect(hooks.EXPERTS, x, logits)
    if reason := hooks.against(hooks.OF_EXPERTS):
        raise LeftToVllm(f"the experts are left, since {reason}")
    # A layer that holds the router's product makes its own logits, whatever it is given.
    router = router if runner.gate is None else runner.gate
    if type(router) is not ReplicatedLinear:
        raise LeftToVllm(f"the router's product is a {type(router).__name__}")
    shared = (None, None) if runner.shared_experts is None else _read_shared_expert(runner.shared_experts._layer, x)
    return Mixture(router, runner, *shared), y


def _read_block(
    trace: Trace, positions: torch.Tensor, x: torch.Tensor, residual: torch.Tensor
) -> tuple[Block, torch.Tensor, torch.Tensor]:
    mixer: SelfAttention | DeltaNet
    if trace.is_next(hooks.DELTA_NET):
        layer, x = trace.expect(hooks.DELTA_NET, x)
        mixer = DeltaNet(layer)
    else:
        mixer, x = _read_attention(trace, positions, x)
    mlp_norm, x, residual = _read_norm(trace, x, residual)
    mlp, x = _read_mixture(trace, x) if trace.is_next(ReplicatedLinear, hooks.EXPERTS) else _read_mlp(trace, x)
    next_norm, x, residual = _read_norm(trace, x, residual)
    return Block(mixer, mlp_norm, mlp, next_norm), x, residual


def read_decoder(backbone: torch.nn.Module, dtype: torch.dtype) -> Decoder:
    """`backbone` is the module from tokens to the last hidden states. Raises LeftToVllm for any but a known decoder."""
    tokens, positions = (torch.zeros(ROWS, dtype=torch.int64, device="cpu") for _ in range(2))
    trace = Trace(backbone, dtype, tokens, positions, None, None)
    embedding, residual = trace.expect(VocabParallelEmbedding, tokens)
    first_norm, x = _read_norm(trace, residual)
    blocks: list[Block] = []
    while trace or not blocks:
        block, x, residual = _read_block(trace, positions, x, residual)
        blocks.append(block)
    trace.expect_end(x)
    return Decoder(embedding, first_norm, blocks)
