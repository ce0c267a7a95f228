from collections.abc import Callable

import torch
from torch import Tensor

from kernelforge.ops.peers import vllm_module
from kernelforge.plugin import Key
from kernelforge.plugin.reference import Inputs, Peer, Reference, compiled_peer, normal, widen


def _weights(logits: Tensor, ids: Tensor, renormalize: bool) -> Tensor:
    weights = widen(logits).softmax(-1).gather(-1, ids)
    return weights / weights.sum(-1, keepdim=True) if renormalize else weights


def topk_softmax(logits: Tensor, top_k: int, *, renormalize: bool = True) -> tuple[Tensor, Tensor]:
    """The logits give the order, since a softmax can round different ones to the same weight. NaN comes first."""
    # A GPU's sort may tell -0.0 from 0.0, and one NaN from another.
    canonical = logits.masked_fill(logits == 0, 0).masked_fill(logits.isnan(), torch.nan)
    ids = canonical.argsort(dim=-1, descending=True, stable=True)[:, :top_k]
    return _weights(logits, ids, renormalize), ids.int()


def _with_any_ties(logits: Tensor, top_k: int, *, renormalize: bool = True) -> tuple[Tensor, Tensor]:
    """What a model's own code does."""
    ids = logits.topk(top_k).indices
    return _weights(logits, ids, renormalize), ids.int()


def _inputs(key: Key, generator: torch.Generator) -> Inputs:
    """The last row has few distinct values, so that the standard check, which is exact for ids, always meets ties."""
    logits = normal((key.size("tokens"), key.size("experts")), key.dtype, generator, std=2)
    logits[-1:].round_()
    return (logits,)


def _vllm() -> Callable[..., tuple[Tensor, Tensor]]:
    kernels = vllm_module("vllm._custom_ops")

    def route(logits: Tensor, top_k: int, *, renormalize: bool) -> tuple[Tensor, Tensor]:
        dtypes = torch.float32, torch.int32, torch.int32
        weights, ids, sources = (logits.new_empty(len(logits), top_k, dtype=dtype) for dtype in dtypes)
        kernels.topk_softmax(weights, ids, sources, logits, renormalize)
        return weights, ids

    return route


REFERENCES = {
    "topk_softmax": Reference(
        topk_softmax,
        _inputs,
        peers=(compiled_peer(_with_any_ties), Peer("vLLM", "vllm", _vllm)),
        scalars=lambda key: [{}, {"renormalize": False}],
    )
}
