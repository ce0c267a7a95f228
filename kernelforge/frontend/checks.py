"""The checks that a reference may give for its results, in place of the tuner's standard one."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from kernelforge.frontend.number_formats import as_float64
from kernelforge.keys import Key


class WrongResultError(Exception):
    """Says what is wrong with a kernel's results."""


class Call(NamedTuple):
    """The call whose results are being checked. A check must change none of its tensors."""

    key: Key
    #: Each input in its own dtype, as it was before the call.
    inputs: Mapping[str, torch.Tensor]
    #: The call's other arguments: scalars, keywords and sizes.
    settings: Mapping[str, Any]
    #: Each output and written input, from the kernel and from the reference.
    got: Mapping[str, torch.Tensor]
    want: Mapping[str, torch.Tensor]


#: Takes one result from the kernel, the same from the reference, and the call. It returns the error as a share of its
#: tolerance, so that at most 1 passes, or raises WrongResultError.
Check = Callable[[torch.Tensor, torch.Tensor, Call], float | torch.Tensor]


def describe_wrong(name: str, wrong: torch.Tensor, got: torch.Tensor, want: torch.Tensor) -> str:
    """`wrong` has a boolean for each element. The name may be empty."""
    first = tuple(int(index) for index in torch.unravel_index(wrong.flatten().byte().argmax(), got.shape))
    ours, exact = (each[first].item() for each in (got, want))
    found = f"{ours}, not {exact}"
    if isinstance(ours, float):
        digits = 6 if f"{ours:.6g}" != f"{exact:.6g}" else 17
        found = f"{ours:.{digits}g}, not {exact:.{digits}g}"
    elements = f"elements of {name}" if name else "elements"
    return f"{int(wrong.sum()):,} of {wrong.numel():,} {elements} are wrong; {name}{list(first)} is {found}"


def within(*, rtol: float = 0.0, atol: float = 0.0) -> Callable[..., float]:
    """A check that `|got - want| <= atol + rtol * |want|` everywhere. Equal infinities pass, and a NaN never does.

    Another check may call it with just two tensors.
    """
    for name, value in (("rtol", rtol), ("atol", atol)):
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise ValueError(f"within's {name} must be a finite number of at least 0, not {value!r}")

    def check(got: torch.Tensor, want: torch.Tensor, call: Call | None = None) -> float:
        if got.element_size() == 8 and not got.is_floating_point():
            raise TypeError("within compares in float64, which cannot hold every 64-bit integer; convert them first")
        got, want = as_float64(got), as_float64(want)
        if got.shape != want.shape:
            raise ValueError(f"within got tensors of the shapes {list(got.shape)} and {list(want.shape)}")
        if not got.numel():
            return 0.0
        shares = (got - want).abs_().div_(want.abs().mul_(rtol).add_(atol)).masked_fill_(got == want, 0)
        if (worst := float(shares.max())) <= 1:
            return worst
        raise WrongResultError(describe_wrong("", ~(shares <= 1), got, want))

    return check
