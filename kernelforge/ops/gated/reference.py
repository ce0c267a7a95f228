import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from kernelforge.plugin import Key
from kernelforge.plugin.reference import Inputs, Reference, compiled_peer, normal


def _inputs(key: Key, generator: torch.Generator) -> Inputs:
    return (normal((key.size("rows"), 2 * key.size("cols")), key.dtype, generator, std=2),)


def _reference(activation: Callable[[Tensor], Tensor]) -> Reference:
    def gated(x: Tensor, *, out: Tensor | None = None) -> Tensor:
        wide, cols = x.to(torch.promote_types(x.dtype, torch.float32)), x.shape[-1] // 2
        y = activation(wide[..., :cols]) * wide[..., cols:]
        return y.to(x.dtype) if out is None else out.copy_(y)

    return Reference(gated, _inputs, peers=(compiled_peer(gated),))


REFERENCES = {
    "silu_and_mul": _reference(functional.silu),
    "gelu_and_mul": _reference(functional.gelu),
    "gelu_tanh_and_mul": _reference(functools.partial(functional.gelu, approximate="tanh")),
}
