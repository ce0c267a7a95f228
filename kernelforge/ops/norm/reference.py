from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from kernelforge.ops.peers import flashinfer_module, vllm_module
from kernelforge.plugin import Key
from kernelforge.plugin.reference import Inputs, Peer, Reference, compiled_peer, normal


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def normalised(x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    """The norm before it is rounded."""
    wide = _widened(x)
    return wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * (_widened(weight) + offset)


def rms_norm(x: Tensor, weight: Tensor, *, eps: float = 1e-6, offset: float = 0.0, out: Tensor | None = None) -> Tensor:
    y = normalised(x, weight, eps, offset)
    return y.to(x.dtype) if out is None else out.copy_(y)


def fused_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, *, eps: float = 1e-6, offset: float = 0.0) -> None:
    total = _widened(x) + _widened(residual)
    x.copy_(normalised(total, weight, eps, offset))
    residual.copy_(total)


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, *, eps: float = 1e-6, out: Tensor | None = None) -> Tensor:
    y = normalised(x, weight, eps) * functional.silu(_widened(gate))
    return y.to(x.dtype) if out is None else out.copy_(y)


def _into_new_tensors(
    x: Tensor, residual: Tensor, weight: Tensor, *, eps: float = 1e-6, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """What a compiled model does. It needs no copy back."""
    total = _widened(x) + _widened(residual)
    return normalised(total, weight, eps, offset).to(x.dtype), total.to(x.dtype)


def _inputs(key: Key, generator: torch.Generator) -> Inputs:
    shape = key.size("rows"), key.size("cols")
    rows = [normal(shape, key.dtype, generator, std=2) for _ in range(1 if key.op == "rms_norm" else 2)]
    return *rows, normal(shape[1:], key.dtype, generator, std=0.25).add_(1)


def _scalars(key: Key) -> list[dict[str, float]]:
    """An eps near the default changes too little to show whether a kernel uses it."""
    return [{}, {"eps": 0.5, "offset": 1.0}]


def _vllm_norm() -> Callable[..., Tensor]:
    """Like the peers below, it has no offset, which is 0 in the call that is timed."""
    kernels = vllm_module("vllm._custom_ops")

    def norm(x: Tensor, weight: Tensor, *, eps: float, offset: float) -> Tensor:
        y = torch.empty_like(x)
        kernels.rms_norm(y, x, weight, eps)
        return y

    return norm


def _vllm_fused() -> Callable[..., None]:
    kernels = vllm_module("vllm._custom_ops")
    return lambda x, residual, weight, *, eps, offset: kernels.fused_add_rms_norm(x, residual, weight, eps)


def _vllm_gated() -> Callable[..., Tensor]:
    kernels = vllm_module("vllm.third_party.flash_linear_attention.ops.layernorm_guard")
    return lambda x, gate, weight, *, eps: kernels.rmsnorm_fn(x, weight, None, z=gate, eps=eps)


def _flashinfer_norm() -> Callable[..., Tensor]:
    """Both of its norms use PDL where the GPU has that."""
    kernels = flashinfer_module()
    return lambda x, weight, *, eps, offset: kernels.rmsnorm(x, weight, eps)


def _flashinfer_fused() -> Callable[..., None]:
    kernels = flashinfer_module()
    return lambda x, residual, weight, *, eps, offset: kernels.fused_add_rmsnorm(x, residual, weight, eps)


def _is_16_bit(key: Key, inputs: Inputs) -> bool:
    return key.dtype != "float32"


REFERENCES = {
    "rms_norm": Reference(
        rms_norm,
        _inputs,
        peers=(
            compiled_peer(rms_norm),
            Peer("vLLM", "vllm", _vllm_norm),
            Peer("FlashInfer", "flashinfer", _flashinfer_norm, _is_16_bit),
        ),
        scalars=_scalars,
    ),
    "fused_add_rms_norm": Reference(
        fused_add_rms_norm,
        _inputs,
        peers=(
            compiled_peer(fused_add_rms_norm),
            compiled_peer(_into_new_tensors, "torch.compile, not in place"),
            Peer("vLLM", "vllm", _vllm_fused),
            Peer("FlashInfer", "flashinfer", _flashinfer_fused, _is_16_bit),
        ),
        scalars=_scalars,
    ),
    "gated_rms_norm": Reference(
        gated_rms_norm,
        _inputs,
        peers=(compiled_peer(gated_rms_norm), Peer("vLLM", "vllm", _vllm_gated)),
        scalars=lambda key: [{}, {"eps": 0.5}],
    ),
}
