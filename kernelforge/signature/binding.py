"""Fitting a call's shapes to one of an op's forms, as the launcher's bind.c does, but with a reason where they fail."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kernelforge.keys import Key
from kernelforge.signature.call import Signature
from kernelforge.signature.parameters import Form, Tensor


class Misfit(NamedTuple):
    #: The place of the first tensor that does not fit.
    place: int
    #: That tensor's name and shape.
    subject: str
    reason: str
    wanted: Tensor | None


def _spelled(tensor: Tensor) -> str:
    return " or ".join(tensor.spellings)


class _Sizes:
    """The dimensions known so far, each with the argument that gave it."""

    def __init__(self, given: Mapping[str, int]) -> None:
        self.sizes = dict(given)
        self.sources = dict.fromkeys(given, "the call")

    def take(self, name: str, shape: Sequence[int], wanted: Tensor, axes: Sequence[str] | None) -> str | None:
        """Learn from a tensor's shape, which is passed as `axes`, or say why it does not fit."""
        if axes is None or (leading := len(shape) - len(axes) + 1) < 0:
            return f"; it must be {_spelled(wanted)}"
        sizes = dict(zip(axes, [math.prod(shape[:leading]), *shape[leading:]], strict=True))
        left_out = [dim for dim in wanted.dims if not any(dim in axis.split("*") for axis in axes)]
        for axis, size in [*sizes.items(), *((dim, 1) for dim in left_out)]:
            factors = {dim: int(dim) if dim.isdigit() else self.sizes.get(dim) for dim in axis.split("*")}
            known = math.prod(value for value in factors.values() if value is not None)
            if unknown := [dim for dim, value in factors.items() if value is None]:
                if not known or size % known:
                    given = "".join(f" with {dim}={self.sizes[dim]}" for dim in factors if dim in self.sizes)
                    return f"; it must be {_spelled(wanted)}{given}"
                self.sizes[unknown[0]], self.sources[unknown[0]] = size // known, name
            elif size != known:
                if axis not in self.sources:
                    return f"; it must be {_spelled(wanted)}"
                return f", so {axis}={size}, but {self.sources[axis]} has {axis}={known}"
        return None


def fit(
    signature: Signature, form: Form, shapes: Mapping[int, tuple[str, list[int]]], given: Mapping[str, int]
) -> Key | Misfit:
    """The call's key in one form. `shapes` has the name and shape of each tensor that was passed, by its place."""
    found = _Sizes(given)
    first_folded = next((place for place in shapes if form.tensors[place].folded), 0)

    def follows(place: int) -> bool:
        """Whether it must have the same leading axes as the first folded tensor."""
        wanted = form.tensors[place]
        return wanted.folded and place != first_folded and wanted.dims[0] == form.tensors[first_folded].dims[0]

    def passed_as(place: int) -> tuple[str, ...] | None:
        wanted = form.tensors[place]
        rank = len(shapes[place][1]) - (len(leading(first_folded)) - 1 if follows(place) else 0)
        ranked = next((axes for axes in wanted.shapes if len(axes) == rank), None)
        if wanted.folded and not (follows(place) and ranked):
            return wanted.shapes[0]
        return ranked

    def leading(place: int) -> list[int]:
        return shapes[place][1][: 1 - len(passed_as(place) or ()) or None]

    def rival(place: int) -> int | None:
        """An earlier tensor whose axes this one should match, and does not."""
        rank = len(shapes[place][1])
        if follows(place):
            if leading(place) != leading(first_folded):
                return first_folded
        elif form.tensors[place].folded and rank > len(shapes[first_folded][1]):
            return first_folded
        alike = form.first_alike(place)
        return alike if alike in shapes and rank != len(shapes[alike][1]) else None

    for place, (name, shape) in shapes.items():
        reason = found.take(name, shape, form.tensors[place], passed_as(place))
        if reason is None and (other := rival(place)) is not None:
            reason = ", but {} has {}".format(*shapes[other])
        elif reason is not None and follows(place) and len(form.tensors[place].shapes) > 1:
            # Which of its shapes it was taken for follows from that tensor.
            reason += "; {} has shape {}".format(*shapes[first_folded])
        if reason is not None:
            return Misfit(place, f"{name} has shape {shape}", reason, form.tensors[place])

    sizes = {dim.name: 0 for dim in signature.dims} | found.sizes
    if violation := signature.violation(sizes):
        sources = dict.fromkeys(source for dim, source in found.sources.items() if dim in violation.dims)
        origins = " and ".join(f"{name} has shape {shape}" for name, shape in shapes.values() if name in sources)
        return Misfit(len(form.tensors), origins, f", but {violation.reason}", None)
    return Key(signature.op, form.dtype, form.options, tuple((dim.name, sizes[dim.name]) for dim in signature.dims))


def explain(misfits: Sequence[Misfit]) -> str:
    """The reason of the form that fitted furthest, with the other shapes that the tensor at fault could have."""
    furthest = max(misfits, key=lambda misfit: misfit.place)
    shapes = dict.fromkeys(_spelled(each.wanted) for each in misfits if each.wanted and each.place == furthest.place)
    others = f"; it may also be {' or '.join(list(shapes)[1:])}" if len(shapes) > 1 else ""
    return furthest.subject + furthest.reason + others
