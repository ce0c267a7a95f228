import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from kernelforge.ops.peers import flashinfer_module, vllm_module
from kernelforge.plugin import Key
from kernelforge.plugin.reference import Inputs, Peer, Reference, compiled_peer, normal


def _inputs(key: Key, generator: torch.Generator) -> Inputs:
    return (normal((key.size("rows"), 2 * key.size("cols")), key.dtype, generator, std=2),)


def _vllm(name: str) -> Callable[[Tensor], Tensor]:
    # Importing it registers the kernels with torch.
    vllm_module("vllm._custom_ops")
    kernel = getattr(torch.ops._C, name)

    def gated(x: Tensor) -> Tensor:
        y = x.new_empty(len(x), x.shape[1] // 2)
        kernel(y, x)
        return y

    return gated


def _flashinfer(name: str) -> Callable[[Tensor], Tensor]:
    """It uses PDL where the GPU has that."""
    gated: Callable[[Tensor], Tensor] = getattr(flashinfer_module(), name)
    return gated


def _suits_flashinfer(key: Key, inputs: Inputs) -> bool:
    """It reads both halves of a row in vectors of 16 bytes."""
    return key.dtype != "float32" and key.size("cols") % 8 == 0


def _reference(name: str, activation: Callable[[Tensor], Tensor]) -> Reference:
    def gated(x: Tensor, *, out: Tensor | None = None) -> Tensor:
        wide, cols = x.to(torch.promote_types(x.dtype, torch.float32)), x.shape[-1] // 2
        y = activation(wide[..., :cols]) * wide[..., cols:]
        return y.to(x.dtype) if out is None else out.copy_(y)

    vllm = Peer("vLLM", "vllm", functools.partial(_vllm, name))
    flashinfer = Peer("FlashInfer", "flashinfer", functools.partial(_flashinfer, name), _suits_flashinfer)
    return Reference(gated, _inputs, peers=(compiled_peer(gated), vllm, flashinfer))


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu_and_mul": functional.silu,
    "gelu_and_mul": functional.gelu,
    "gelu_tanh_and_mul": functools.partial(functional.gelu, approximate="tanh"),
}
REFERENCES = {name: _reference(name, activation) for name, activation in _ACTIVATIONS.items()}
