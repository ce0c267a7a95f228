import torch
from torch import Tensor

from kernelforge.plugin import Key
from kernelforge.plugin.reference import Inputs, Reference, compiled_peer, normal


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


REFERENCES = {
    "rms_norm": Reference(rms_norm, _inputs, peers=(compiled_peer(rms_norm),), scalars=_scalars),
    "fused_add_rms_norm": Reference(
        fused_add_rms_norm,
        _inputs,
        peers=(compiled_peer(fused_add_rms_norm), compiled_peer(_into_new_tensors, "torch.compile, not in place")),
        scalars=_scalars,
    ),
}
