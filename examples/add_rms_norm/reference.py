import torch
from torch import Tensor

from kernelforge.plugin import Key
from kernelforge.plugin.reference import Inputs, Reference, compiled_peer, normal


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, *, eps: float) -> tuple[Tensor, Tensor]:
    total = x.to(torch.promote_types(x.dtype, torch.float32)) + residual
    y = total * torch.rsqrt(total.square().mean(-1, keepdim=True) + eps) * weight
    return y.to(x.dtype), total.to(x.dtype)


def inputs(key: Key, generator: torch.Generator) -> Inputs:
    matrix = key.size("rows"), key.size("cols")
    return tuple(normal(shape, key.dtype, generator) for shape in (matrix, matrix, matrix[1:]))


REFERENCES = {"add_rms_norm": Reference(add_rms_norm, inputs, peers=(compiled_peer(add_rms_norm),))}
