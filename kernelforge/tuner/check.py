"""Comparing every element of a kernel's outputs with the reference in float64."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kernelforge.frontend.declaration import Op
from kernelforge.frontend.reference import ARITHMETIC_SLACK, Inputs
from kernelforge.keys import Key
from kernelforge.signature import ITEM_BYTES

# Outputs are compared in pieces of this many elements, which keeps the temporaries small.
_PIECE = 1 << 22


class WrongResultError(Exception):
    """Says which elements are wrong."""


def as_tuple(returned: Any) -> Inputs:
    return (returned,) if isinstance(returned, torch.Tensor) else tuple(returned or ())


def results(op: Op, outputs: Any, inputs: Sequence[torch.Tensor]) -> Inputs:
    """A call's outputs, and then the inputs that it wrote."""
    return *as_tuple(outputs), *(inputs[op.inputs.index(name)] for name in op.mutates)


def with_copies(op: Op, inputs: Sequence[torch.Tensor]) -> Inputs:
    """The inputs, with a copy, in the same strides, of each one that a call would write."""
    return tuple(
        tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor) if name in op.mutates else tensor
        for name, tensor in zip(op.inputs, inputs, strict=True)
    )


def in_float64(op: Op, inputs: Sequence[torch.Tensor], **settings: object) -> Inputs:
    widened = [tensor.to(torch.float64, copy=True) if tensor.is_floating_point() else tensor for tensor in inputs]
    arguments, keywords = op.signature.arrange(widened, settings)
    return results(op, op.reference().compute(*arguments, **keywords), widened)


def compare(name: str, got: torch.Tensor, want: torch.Tensor, slack: float = ARITHMETIC_SLACK) -> float:
    """The largest error as a share of the tolerance: one unit in the last place, and the arithmetic's slack."""
    if not got.numel():
        return 0
    # Integers must be equal.
    eps, floor = 0.0, 0.5
    if got.is_floating_point():
        eps, tiny = torch.finfo(got.dtype).eps, torch.finfo(got.dtype).smallest_normal
        floor = slack * float(want.norm()) / want.numel() ** 0.5 + tiny * eps

    def shares() -> Iterator[torch.Tensor]:
        for ours, exact in zip(got.flatten().split(_PIECE), want.flatten().split(_PIECE), strict=True):
            exact = exact.double() if eps else exact
            yield (ours - exact).double().abs_().div_(exact.double().abs().mul_(eps).add_(floor))

    if (worst := float(torch.stack([share.max() for share in shares()]).max())) <= 1:
        return worst
    wrong = torch.cat([~(share <= 1) for share in shares()])
    first = tuple(int(index) for index in torch.unravel_index(wrong.byte().argmax(), got.shape))
    raise WrongResultError(
        f"{int(wrong.sum()):,} of {wrong.numel():,} elements of {name} are wrong;"
        f" {name}{list(first)} is {float(got[first]):.6g}, not {float(want[first]):.6g}"
    )


def memory_needed(op: Op, key: Key) -> int:
    """The bytes that a case takes at its peak: its tensors, them again in float64, and the reference's temporaries."""
    return (op.bytes_moved(key) + op.untouched_bytes(key)) * (1 + 16 // ITEM_BYTES[key.dtype])
