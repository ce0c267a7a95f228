"""An op's call as plain data. A release carries it, so the runtime needs none of the op's code."""

import itertools
import keyword
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kernelforge.keys import Json, Key, Options, Variant

ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "int32": 4, "int64": 8}
#: Attributes of a loaded release that are not ops.
RESERVED_NAMES = ("info", "misses", "preload", "release", "supports")
MAX_SELECTIONS = 64
_BOOLEANS = {"true": True, "false": False}


class Dim(NamedTuple):
    """A named dimension. A ranged one is a run-time value, and may be a range in a spec; the others are compiled in."""

    name: str
    ranged: bool = False
    #: For a spec that leaves it out: a size, or the name of an earlier dimension.
    default: int | str | None = None
    multiple: int = 1
    #: The name of a dimension that it may not exceed.
    at_most: str | None = None


class Tensor(NamedTuple):
    """The dtype and dimensions of one tensor, as a kernel sees it. A dimension is a name, or a number such as "2".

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


class Keyword(NamedTuple):
    """An option that a call names, since its tensors do not show it. The first value is the default."""

    name: str
    values: tuple[str, ...]

    def argument(self, value: str) -> str | bool:
        """What a call passes for one of the values."""
        return _BOOLEANS[value] if set(self.values) == set(_BOOLEANS) else value


class Form(NamedTuple):
    """The tensors of a call, inputs then outputs, for one dtype and one choice of options."""

    dtype: str
    options: Options
    tensors: tuple[Tensor, ...]

    def first_alike(self, index: int) -> int:
        """The first tensor with the same dimensions as this one. A call passes both in the same shape."""
        return [tensor[1:] for tensor in self.tensors].index(self.tensors[index][1:])


class Violation(NamedTuple):
    """Why no call can have some sizes."""

    dims: tuple[str, ...]
    reason: str


class Signature(NamedTuple):
    op: str
    summary: str
    dims: tuple[Dim, ...]
    inputs: tuple[str, ...]
    mutates: tuple[str, ...]  # the inputs that the op writes
    positional: tuple[str, ...]  # the required parameters: every input, and any keywords and dimensions among them
    scalars: tuple[str, ...]  # keyword numbers
    keywords: tuple[Keyword, ...]
    implied: tuple[str, ...]  # the options that no spec names, since every variant serves all their values
    outputs: tuple[str, ...]
    takes_out: bool  # the caller may supply the only output
    out_may_be: tuple[str, ...]  # the inputs that `out` may be, exactly
    forms: tuple[Form, ...]
    scalar_defaults: tuple[float, ...] = ()  # without them, a scalar defaults to None, which reaches the kernel as 0

    @property
    def numbers(self) -> dict[str, float]:
        """The scalars that have defaults. Passing None gives those too."""
        return dict(zip(self.scalars, self.scalar_defaults, strict=False))

    @property
    def tensors(self) -> tuple[str, ...]:
        return self.inputs + self.outputs

    @property
    def results(self) -> tuple[str, ...]:
        return self.outputs + self.mutates

    @property
    def sizes(self) -> tuple[str, ...]:
        """The dimensions that a call passes as integers."""
        return tuple(dim.name for dim in self.dims if dim.name in self.positional)

    @property
    def defaults(self) -> dict[str, str | float | None]:
        """The keyword-only parameters."""
        keywords = {name: value for name, value in self.selection(()).items() if name not in self.positional}
        return {**keywords, **dict.fromkeys([*self.scalars, *["out"] * self.takes_out]), **self.numbers}

    @property
    def arguments(self) -> tuple[str, ...]:
        """The names of all the parameters, in order."""
        return *self.positional, *self.defaults

    @property
    def parameters(self) -> str:
        """The parameter list, as Python source."""
        keywords = [f"{name}={value!r}" for name, value in self.defaults.items()]
        return ", ".join([*self.positional, *(["*", *keywords] if keywords else [])])

    @property
    def first_ranged(self) -> str | None:
        """The dimension that grows with a server's load, such as the batch."""
        return next((dim.name for dim in self.dims if dim.ranged), None)

    @property
    def any_when_empty(self) -> tuple[str, ...]:
        """The dimensions that every kernel also takes at 0: the ranged ones, and those of an optional tensor alone."""
        required = {name for tensor in self.forms[0].tensors if not tensor.optional for name in tensor.dims}
        return tuple(dim.name for dim in self.dims if dim.ranged or dim.name not in required)

    @property
    def selections(self) -> list[dict[str, str | bool]]:
        """Every way to set the keywords. A native call names one by its index."""
        choices = ([(name, value) for value in values] for name, values in self.keywords)
        return [self.selection(options) for options in itertools.product(*choices)]

    def selection(self, options: Options) -> dict[str, str | bool]:
        """The keywords of a call with these options."""
        return {each.name: each.argument(dict(options).get(each.name, each.values[0])) for each in self.keywords}

    def selector(self, options: Options) -> int:
        return self.selections.index(self.selection(options))

    def settings(self, key: Key) -> dict[str, Any]:
        """What a call at a key passes beside its tensors."""
        return {**self.selection(key.options), **self.numbers, **{name: key.size(name) for name in self.sizes}}

    def arrange(self, inputs: Sequence[Any], settings: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The positional and the keyword arguments of a call."""
        named = {**dict(zip(self.inputs, inputs, strict=True)), **settings}
        return [named.pop(name) for name in self.positional], named

    def form(self, dtype: str, options: Options) -> Form:
        return next(form for form in self.forms if (form.dtype, form.options) == (dtype, options))

    def has_call_of(self, other: "Signature") -> bool:
        """Whether they differ in no more than their summaries."""
        return self._replace(summary=other.summary) == other

    def fits(self, variant: Variant) -> bool:
        """Whether a spec could give a variant, which may be from an earlier declaration."""
        return (
            [name for name, _ in variant.dims] == [dim.name for dim in self.dims]
            and all(dim.ranged or span.lo == span.hi for dim, (_, span) in zip(self.dims, variant.dims, strict=True))
            and any((form.dtype, form.options) == (variant.dtype, variant.options) for form in self.forms)
        )

    def stated(self, options: Options) -> Options:
        """The options that a spec states."""
        return tuple(option for option in options if option[0] not in self.implied)

    def expand(self, key: Key) -> list[Key]:
        """A spec's key with each choice of the implied options, itself first."""
        forms = [form for form in self.forms if (form.dtype, self.stated(form.options)) == (key.dtype, key.options)]
        return [key._replace(options=form.options) for form in forms]

    def family(self, key: Key) -> Key:
        """The part of a key that is compiled in. Keys of one family can share kernels."""
        fixed = tuple(item for item, dim in zip(key.dims, self.dims, strict=True) if not dim.ranged)
        return key._replace(dims=fixed)

    def violation(self, sizes: Mapping[str, int]) -> Violation | None:
        for name, _, _, multiple, at_most in self.dims:
            if sizes[name] % multiple:
                return Violation((name,), f"{name}={sizes[name]} must be a multiple of {multiple}")
            if at_most and sizes[name] > sizes.get(at_most, sizes[name]):
                return Violation((name, at_most), f"{name}={sizes[name]} must be at most {at_most}={sizes[at_most]}")
        return None

    def check_names(self) -> None:
        """These names go into generated Python and C, so they must be plain identifiers."""
        named = [*(dim.name for dim in self.dims), *(each.name for each in self.keywords)]
        for name in (self.op, *self.tensors, *self.mutates, *self.positional, *self.scalars, *named):
            if not (name.isascii() and name.isidentifier()) or name.startswith("_") or keyword.iskeyword(name):
                raise ValueError(f"{name!r} is not a valid name in an op's signature")
        if not all(type(value) is float and math.isfinite(value) for value in self.scalar_defaults):
            raise ValueError("a scalar's default must be a finite number")
        if self.op in RESERVED_NAMES:
            raise ValueError(f"{self.op!r} is reserved, and cannot name an op")
        if len(self.selections) > MAX_SELECTIONS:
            raise ValueError(f"{self.op}'s keywords have more than {MAX_SELECTIONS} combinations")

    def to_json(self) -> Json:
        forms = [
            {"dtype": form.dtype, "options": dict(form.options), "tensors": [t._asdict() for t in form.tensors]}
            for form in self.forms
        ]
        dims, keywords = ([each._asdict() for each in part] for part in (self.dims, self.keywords))
        data = {**self._asdict(), "dims": dims, "keywords": keywords, "forms": forms}
        return {name: value for name, value in data.items() if value or name not in self._field_defaults}

    @staticmethod
    def from_json(data: Json) -> "Signature":
        fields: Json = {name: tuple(value) if isinstance(value, list) else value for name, value in data.items()}
        fields["dims"] = tuple(Dim(**dim) for dim in data["dims"])
        fields["keywords"] = tuple(Keyword(each["name"], tuple(each["values"])) for each in data["keywords"])
        fields["forms"] = tuple(
            Form(form["dtype"], tuple(form["options"].items()), tuple(map(Tensor.from_json, form["tensors"])))
            for form in data["forms"]
        )
        signature = Signature(**fields)
        signature.check_names()
        return signature
