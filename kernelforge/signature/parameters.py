"""The parts of a signature: dimensions, tensors, scalars and keywords."""

import math
from typing import NamedTuple

from kernelforge.keys import Json, Options
from kernelforge.signature.dtypes import DTYPES
from kernelforge.signature.expressions import Expr, factors, names_in, parse, to_python

_BOOLEANS = {"true": True, "false": False}

#: A shape in which a call may pass a tensor: for each axis, the places in `Tensor.dims` of the sizes that it holds.
Layout = tuple[tuple[int, ...], ...]


class Dim(NamedTuple):
    """A named dimension. A ranged one is a run-time value, and may be a range in a spec; the others are compiled in."""

    name: str
    ranged: bool = False
    #: For a spec that leaves it out: a size, or the name of an earlier dimension.
    default: int | str | None = None
    multiple: int = 1
    #: The name of a dimension that it may not exceed.
    at_most: str | None = None
    #: The name of a dimension that it must be a multiple of. Neither may be ranged.
    multiple_of: str | None = None

    def to_json(self) -> Json:
        """`multiple_of` stands only where it is set, so that other declarations keep their digests."""
        return {name: value for name, value in self._asdict().items() if name != "multiple_of" or value}


class Tensor(NamedTuple):
    """The dtype and dimensions of one tensor, as a kernel sees it.

    Each of `dims` is a name, a number such as "2", or an expression such as "k // 128".

    With `folded`, the first dimension stands for any number of leading ones, and its size is their product. Folded
    tensors with the same first dimension as the first of them have the same leading ones, and no other has more axes
    than it. A kernel sees them as two, (outer, inner), so that a slice of a wider buffer needs no copy.
    """

    dtype: str
    dims: tuple[str, ...]
    folded: bool = False
    #: The shapes in which a call passes it, each of a different rank, where those are not just `dims`. An axis such as
    #: "heads*head_size" holds neighbouring dimensions, and a dimension that a shape leaves out is 1.
    passed_as: tuple[tuple[str, ...], ...] = ()
    #: Whether a call may pass None. The dimensions that only this tensor has are then 0.
    optional: bool = False

    @property
    def shapes(self) -> tuple[tuple[str, ...], ...]:
        return self.passed_as or (self.dims,)

    @property
    def rank(self) -> int:
        """The axes that a kernel sees."""
        return len(self.dims) + 1 if self.folded else len(self.dims)

    @property
    def sizes(self) -> tuple[Expr, ...]:
        """`dims`, parsed."""
        return tuple(map(parse, self.dims))

    @property
    def names(self) -> list[str]:
        """The dimensions that its sizes mention."""
        return [name for size in self.sizes for name in names_in(size)]

    @property
    def layouts(self) -> list[Layout]:
        """`shapes`, parsed. Raises ValueError for an axis that is not made of its dimensions."""
        return [self._layout(axes) for axes in self.shapes]

    def is_shaped_like(self, other: "Tensor") -> bool:
        """Whether they differ in no more than their dtypes."""
        return self._replace(dtype=other.dtype) == other

    def _layout(self, axes: tuple[str, ...]) -> Layout:
        unplaced = dict(enumerate(self.sizes))
        layout = []
        for axis in map(parse, axes):
            places = []
            for size in [axis] if axis in unplaced.values() else factors(axis):
                place = next((place for place, each in unplaced.items() if each == size), None)
                if place is None:
                    raise ValueError(f"passed_as has the size {to_python(size)!r}, which is not among its dims")
                places.append(place)
                del unplaced[place]
            layout.append(tuple(places))
        return tuple(layout)

    @property
    def spellings(self) -> list[str]:
        """Its shapes, for a reader."""
        if self.folded and self.dims == ("1",):
            return ["one element"]
        # Alone, or in one of several shapes, the dots would not say which axes they stand for.
        has_dots = self.folded and len(self.dims) > 1 and len(self.shapes) == 1
        return [f"[{', '.join(('...', *axes[1:]) if has_dots else axes)}]" for axes in self.shapes]

    @staticmethod
    def from_json(data: Json) -> "Tensor":
        return Tensor(**{**data, "dims": tuple(data["dims"]), "passed_as": tuple(map(tuple, data["passed_as"]))})


class Scalar(NamedTuple):
    """A number or a boolean that a call passes to the kernel. With no default, it is a required parameter."""

    dtype: str
    default: float | int | bool | None = None
    #: For a float with no default: a call may leave it out or pass None, and the kernel then gets 0.
    optional: bool = False

    @property
    def is_required(self) -> bool:
        return self.default is None and not self.optional

    @property
    def python_type(self) -> type:
        return {"float": float, "bool": bool}.get(DTYPES[self.dtype].kind, int)

    def takes(self, value: object) -> bool:
        """Whether a value is of its Python type, and is finite or within its dtype's range."""
        if type(value) is not self.python_type:
            return False
        if isinstance(value, float):
            return math.isfinite(value)
        return isinstance(value, bool) or value in DTYPES[self.dtype].integers


class Keyword(NamedTuple):
    """An option that a call names, since its tensors do not show it. The first value is the default."""

    name: str
    values: tuple[str, ...]

    def argument(self, value: str) -> str | bool:
        """What a call passes for one of the values."""
        return _BOOLEANS[value] if set(self.values) == set(_BOOLEANS) else value


class Function(NamedTuple):
    """The TileLang function behind an op. Each form is one variant of it, and has its arguments as options.

    A caller does not name a form. runtime/variants.py finds it from the tensors and the arguments that are given.
    """

    name: str
    #: What a caller passes, in order.
    parameters: tuple[str, ...]
    #: For each of the signature's positional parameters, the one of those that gives its value.
    passed: tuple[str, ...]


class Form(NamedTuple):
    """The tensors of a call, inputs then outputs, for one dtype and one choice of options."""

    dtype: str
    options: Options
    tensors: tuple[Tensor, ...]

    def first_alike(self, index: int) -> int:
        """The first tensor with the same dimensions as this one. A call passes both in the same shape."""
        return next(place for place, tensor in enumerate(self.tensors) if tensor.is_shaped_like(self.tensors[index]))
