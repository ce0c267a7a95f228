"""The op in torch, which every config is checked against, and the inputs to check and time it on."""

import torch

from kernelforge.plugin import Key
from kernelforge.plugin.reference import Inputs, Reference, compiled_peer, normal


def compute(a: torch.Tensor, b: torch.Tensor, *, alpha: float) -> torch.Tensor:
    """The tuner passes float64 tensors, and this must keep their precision."""
    return torch.add(a, b, alpha=alpha)


def inputs(key: Key, generator: torch.Generator) -> Inputs:
    return tuple(normal((key.size("rows"), key.size("cols")), key.dtype, generator) for _ in "ab")


REFERENCES = {"my_op": Reference(compute, inputs, peers=(compiled_peer(compute),))}
