"""Fitting a call's shapes to one of an op's forms, as the launcher's bind.c does, but with a reason where they fail.

The library decides on every call that it serves. This serves the calls that have none: errors, misses and tracing.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kernelforge.keys import Key
from kernelforge.signature.call import SHOWN, Signature
from kernelforge.signature.expressions import Expr, Operation, evaluate, names_in
from kernelforge.signature.parameters import Form, Layout, Tensor

#: The name and shape of each tensor that was passed, by its place in a form.
Shapes = Mapping[int, tuple[str, list[int]]]


class Fit(NamedTuple):
    key: Key
    #: Every dimension, also those that the key does not hold.
    sizes: dict[str, int]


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
    """The dimensions and expressions whose values are known so far, each with the argument that gave it."""

    def __init__(self, given: Mapping[str, int]) -> None:
        self.values: dict[Expr, int] = {name: size for name, size in given.items()}
        self.sources: dict[Expr, str] = dict.fromkeys(given, "the call")

    def take(
        self, name: str, shape: Sequence[int], wanted: Tensor, layout: Layout | None, may_wait: bool
    ) -> str | None:
        """Learn from a tensor's shape, which is passed in a layout, or say why it does not fit.

        With `may_wait`, an axis that holds several unknown sizes is passed over, since a later tensor may give some.
        """
        if layout is None or (leading := len(shape) - len(layout) + 1) < 0:
            return f"; it must be {_spelled(wanted)}"
        axes = list(zip(layout, [math.prod(shape[:leading]), *shape[leading:]], strict=False))
        held = {place for places in layout for place in places}
        axes += [((place,), 1) for place in range(len(wanted.dims)) if place not in held]
        for places, size in axes:
            factors = [wanted.sizes[place] for place in places]
            values = [factor if isinstance(factor, int) else self.values.get(factor) for factor in factors]
            known = math.prod(value for value in values if value is not None)
            if values.count(None) > 1 and may_wait:
                continue
            if None in values:
                if values.count(None) > 1 or not known or size % known:
                    given = "".join(f" with {each}={self.values[each]}" for each in factors if each in self.values)
                    return f"; it must be {_spelled(wanted)}{given}"
                unknown = factors[values.index(None)]
                self.values[unknown], self.sources[unknown] = size // known, name
            elif size != known:
                if len(factors) > 1 or factors[0] not in self.sources:
                    return f"; it must be {_spelled(wanted)}"
                text = wanted.dims[places[0]]
                return f", so {text}={size}, but {self.sources[factors[0]]} has {text}={known}"
        return None


class _Ranks:
    """Which of its layouts each tensor was passed in, and whether its leading axes agree with the others'."""

    def __init__(self, form: Form, shapes: Shapes) -> None:
        self._form, self._shapes = form, shapes
        self.first_folded = next((place for place in shapes if form.tensors[place].folded), 0)

    def follows(self, place: int) -> bool:
        """Whether it must have the same leading axes as the first folded tensor."""
        wanted, first = self._form.tensors[place], self._form.tensors[self.first_folded]
        return wanted.folded and place != self.first_folded and wanted.sizes[0] == first.sizes[0]

    def may_have_misled(self, place: int) -> bool:
        """Whether a misfit here may be the fault of the first folded tensor, which picks among others' shapes."""
        picked = [each for each in self._shapes if self.follows(each) and len(self._form.tensors[each].shapes) > 1]
        return place in picked or (any(each < place for each in picked) and len(self._leading(self.first_folded)) != 1)

    def layout(self, place: int) -> Layout | None:
        wanted, rank = self._form.tensors[place], self._rank(place)
        if self.follows(place):
            rank -= len(self._leading(self.first_folded)) - 1
        ranked = next((layout for layout in wanted.layouts if len(layout) == rank), None)
        if wanted.folded and not (self.follows(place) and ranked):
            return wanted.layouts[0]
        return ranked

    def rival(self, place: int) -> int | None:
        """An earlier tensor whose axes this one should match, and does not."""
        if self.follows(place):
            if self._leading(place) != self._leading(self.first_folded):
                return self.first_folded
        elif self._form.tensors[place].folded and self._rank(place) > self._rank(self.first_folded):
            return self.first_folded
        alike = self._form.first_alike(place)
        return alike if alike in self._shapes and self._rank(place) != self._rank(alike) else None

    def _rank(self, place: int) -> int:
        return len(self._shapes[place][1])

    def _leading(self, place: int) -> list[int]:
        """The axes that the first one of its layout stands for."""
        trailing = len(self.layout(place) or [()]) - 1
        return self._shapes[place][1][: max(self._rank(place) - trailing, 0)]


def fit(signature: Signature, form: Form, shapes: Shapes, given: Mapping[str, int]) -> Fit | Misfit:
    """The call's sizes in one form. The bare dimensions are taken first, and the expressions are then checked."""
    found, ranks = _Sizes(given), _Ranks(form, shapes)

    def misfit(place: int, reason: str) -> Misfit:
        return Misfit(place, "{} has shape {}".format(*shapes[place]), reason, form.tensors[place])

    for may_wait, (place, (name, shape)) in itertools.product((True, False), shapes.items()):
        reason = found.take(name, shape, form.tensors[place], ranks.layout(place), may_wait)
        if reason is None and (other := ranks.rival(place)) is not None:
            reason = ", but {} has {}".format(*shapes[other])
        elif reason is not None and ranks.may_have_misled(place):
            reason += "; {} has shape {}".format(*shapes[ranks.first_folded])
        if reason is not None:
            return misfit(place, reason)

    for dim, size, inverse in signature.solutions(form):
        if dim not in found.values and size in found.values:
            found.values[dim] = max(evaluate(inverse, {SHOWN: found.values[size]}), 0)
            found.sources[dim] = found.sources[size]
    sizes = {name: found.values.get(name, 0) for name in signature.sizes_of(form) if isinstance(name, str)}
    for place in shapes:
        if reason := _wrong_expression(form.tensors[place], found.values, sizes):
            return misfit(place, reason)

    if violation := signature.violation(sizes) or signature.impossible_size(form, sizes):
        sources = {found.sources.get(dim) for dim in violation.dims}
        origins = " and ".join(f"{name} has shape {shape}" for name, shape in shapes.values() if name in sources)
        if not origins:
            return Misfit(len(form.tensors), "", violation.reason, None)
        return Misfit(len(form.tensors), origins, f", but {violation.reason}", None)
    dims = tuple((dim.name, sizes[dim.name]) for dim in signature.dims)
    return Fit(Key(signature.op, form.dtype, form.options, dims), sizes)


def _wrong_expression(tensor: Tensor, shown: Mapping[Expr, int], sizes: Mapping[str, int]) -> str | None:
    for text, size in zip(tensor.dims, tensor.sizes, strict=True):
        if not isinstance(size, Operation):
            continue
        where = ", ".join(f"{name}={sizes[name]}" for name in names_in(size))
        try:
            if (value := evaluate(size, sizes)) != shown[size]:
                return f"; it must be {_spelled(tensor)}, and {text} is {value} at {where}"
        except ZeroDivisionError:
            return f"; it must be {_spelled(tensor)}, and {text} divides by 0 at {where}"
    return None


def explain(misfits: Sequence[Misfit]) -> str:
    """The reason of the form that fitted furthest, with the other shapes that the tensor at fault could have."""
    furthest = max(misfits, key=lambda misfit: misfit.place)
    shapes = dict.fromkeys(_spelled(each.wanted) for each in misfits if each.wanted and each.place == furthest.place)
    others = f"; it may also be {' or '.join(list(shapes)[1:])}" if len(shapes) > 1 else ""
    return furthest.subject + furthest.reason + others
