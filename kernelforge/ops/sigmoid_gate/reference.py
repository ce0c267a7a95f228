import torch
from torch import Tensor

from kernelforge.plugin import Key
from kernelforge.plugin.reference import Inputs, Reference, compiled_peer, normal, widen


def sigmoid_gate(x: Tensor, gate: Tensor, addend: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
    y = widen(x) * widen(gate).sigmoid()
    if addend is not None:
        y = y + widen(addend)
    return y.to(x.dtype) if out is None else out.copy_(y)


def _inputs(key: Key, generator: torch.Generator) -> Inputs:
    rows, cols = key.size("rows"), key.size("cols")
    gate_cols = 1 if dict(key.options).get("gate") == "row" else cols
    return tuple(normal((rows, width), key.dtype, generator, std=2) for width in (cols, gate_cols, cols))


REFERENCES = {"sigmoid_gate": Reference(sigmoid_gate, _inputs, peers=(compiled_peer(sigmoid_gate),))}
