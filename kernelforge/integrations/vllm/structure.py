"""Finding out whether a model is a plain decoder, by watching what its forward does.

The forward runs once on empty CPU tensors, with each of vLLM's layers replaced by a recorder. It passes only if it
calls them in a decoder's order, each on the outputs of the right ones, and computes nothing in between. So a class that
scales, clamps or reorders anything is found out, whatever its name and in any version of vLLM.
"""

import functools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, QKVParallelLinear, RowParallelLinear
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from kernelforge.integrations.vllm.plan import LeftToVllm

_PRODUCTS = (QKVParallelLinear, MergedColumnParallelLinear, RowParallelLinear)
_LAYERS = (*_PRODUCTS, VocabParallelEmbedding, RMSNorm, SiluAndMul, Attention)
_ROTATING = ("forward", "forward_native", "forward_cuda", "forward_static")
_ROWS = 3


class Block(NamedTuple):
    """One decoder layer's parts, in the order of their calls."""

    qkv: Any
    q_norm: Any
    k_norm: Any
    rope: Any
    attention: Any
    output: Any
    mlp_norm: Any
    gate_up: Any
    down: Any
    #: That of the next block's input, or the model's last.
    next_norm: Any


class Decoder(NamedTuple):
    embedding: Any
    first_norm: Any
    blocks: list[Block]


class _Call(NamedTuple):
    layer: Any
    inputs: Sequence[torch.Tensor]
    outputs: Sequence[torch.Tensor]


def _kind(module: torch.nn.Module) -> type | None:
    """Which of vLLM's layers a module is. A subclass may compute anything, but most of RoPE's only fill its table."""
    own = type(module)
    if issubclass(own, RotaryEmbedding) and all(getattr(own, f) is getattr(RotaryEmbedding, f) for f in _ROTATING):
        return RotaryEmbedding  # type: ignore[no-any-return]
    return own if own in _LAYERS else None


def _layers(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
        raise LeftToVllm(f"other code has hooked its {type(module).__name__}")
    if _kind(module):
        yield module
        return
    if not (children := list(module.children())) or isinstance(module, (*_LAYERS, RotaryEmbedding)):
        raise LeftToVllm(f"the model has a {type(module).__name__}")
    for child in children:
        yield from _layers(child)


class _OnlyViews(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view and func is not torch.ops.aten.empty.memory_format:
            raise LeftToVllm(f"the model computes {func} between its layers")
        return func(*args, **(kwargs or {}))


def _record(calls: deque[_Call], layer: Any, dtype: torch.dtype, *given: torch.Tensor | None) -> Any:
    inputs, kind = [tensor for tensor in given if tensor is not None], _kind(layer)
    if kind in _PRODUCTS:
        shapes = [(_ROWS, layer.output_size_per_partition)]
    elif kind is VocabParallelEmbedding:
        shapes = [(_ROWS, layer.embedding_dim)]
    elif kind is SiluAndMul:
        shapes = [(_ROWS, inputs[0].shape[-1] // 2)]
    elif kind is Attention:
        shapes = [(_ROWS, layer.num_heads * layer.head_size)]
    else:
        shapes = [tensor.shape for tensor in inputs if tensor.is_floating_point()]  # type: ignore[misc]
    outputs = [torch.empty(shape, dtype=dtype, device="cpu") for shape in shapes]
    calls.append(_Call(layer, inputs, outputs))
    if kind in _PRODUCTS and layer.return_bias:
        return outputs[0], None
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _is_same(given: object, expected: torch.Tensor) -> bool:
    """Whether two tensors are the same elements in the same order, however each row is split into heads."""
    if not isinstance(given, torch.Tensor) or given.dtype != expected.dtype or given.shape[:1] != (_ROWS,):
        return False
    ours, theirs = given.reshape(_ROWS, -1), expected.reshape(_ROWS, -1)
    return (ours.data_ptr(), ours.shape, ours.stride()) == (theirs.data_ptr(), theirs.shape, theirs.stride())


def _expect(calls: deque[_Call], kind: type, *inputs: torch.Tensor) -> tuple[Any, ...]:
    """The next call's layer, and then its outputs."""
    if not calls or _kind(calls[0].layer) is not kind:
        found = f"a {type(calls[0].layer).__name__}" if calls else "nothing"
        raise LeftToVllm(f"the model calls {found} where a plain decoder calls a {kind.__name__}")
    call = calls.popleft()
    if len(call.inputs) != len(inputs) or not all(map(_is_same, call.inputs, inputs)):
        raise LeftToVllm(f"the model gives a {kind.__name__} other inputs than a plain decoder does")
    return call.layer, *call.outputs


def _read_block(
    calls: deque[_Call], positions: torch.Tensor, x: torch.Tensor, residual: torch.Tensor
) -> tuple[Block, torch.Tensor, torch.Tensor]:
    qkv, joined = _expect(calls, QKVParallelLinear, x)
    q, k, v = joined.split([heads * qkv.head_size for heads in (qkv.num_heads, qkv.num_kv_heads, qkv.num_kv_heads)], 1)
    q_norm = k_norm = None
    if calls and isinstance(calls[0].layer, RMSNorm):
        q_norm, q = _expect(calls, RMSNorm, q)
        k_norm, k = _expect(calls, RMSNorm, k)
        if {q.shape[-1], k.shape[-1]} != {qkv.head_size} or q_norm.variance_epsilon != k_norm.variance_epsilon:
            raise LeftToVllm("the model's query and key norms are not alike, and over one head")
    rope, q, k = _expect(calls, RotaryEmbedding, positions, q, k)
    attention, x = _expect(calls, Attention, q, k, v)
    if not rope.head_size == attention.head_size == qkv.head_size:
        raise LeftToVllm("the model's layers disagree on the size of a head")
    output, x = _expect(calls, RowParallelLinear, x)
    mlp_norm, x, residual = _expect(calls, RMSNorm, x, residual)
    gate_up, x = _expect(calls, MergedColumnParallelLinear, x)
    _, x = _expect(calls, SiluAndMul, x)
    down, x = _expect(calls, RowParallelLinear, x)
    next_norm, x, residual = _expect(calls, RMSNorm, x, residual)
    return Block(qkv, q_norm, k_norm, rope, attention, output, mlp_norm, gate_up, down, next_norm), x, residual


def read_decoder(backbone: torch.nn.Module, dtype: torch.dtype) -> Decoder:
    """`backbone` is the module from tokens to the last hidden states. Raises LeftToVllm for any but a plain decoder."""
    layers, calls = set(_layers(backbone)), deque[_Call]()
    tokens, positions = (torch.zeros(_ROWS, dtype=torch.int64, device="cpu") for _ in range(2))
    for layer in layers:
        layer.forward = functools.partial(_record, calls, layer, dtype)
    try:
        with _OnlyViews():  # type: ignore[no-untyped-call]
            result = backbone.forward(tokens, positions, None, None)
    except LeftToVllm:
        raise
    except Exception as error:
        raise LeftToVllm(f"the model's forward is not a plain decoder's: {error!r}") from error
    finally:
        for layer in layers:
            del layer.forward

    embedding, residual = _expect(calls, VocabParallelEmbedding, tokens)
    first_norm, x = _expect(calls, RMSNorm, residual)
    blocks: list[Block] = []
    while calls or not blocks:
        block, x, residual = _read_block(calls, positions, x, residual)
        blocks.append(block)
    if not _is_same(result, x) or result.shape != x.shape:
        raise LeftToVllm("the model returns something other than its last norm")
    return Decoder(embedding, first_norm, blocks)
