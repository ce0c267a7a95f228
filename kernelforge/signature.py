"""An op's call as plain data. A release carries it, so the runtime needs none of the op's code."""

import itertools
import keyword
from typing import NamedTuple

from kernelforge.keys import Json, Key, Options

ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "int32": 4, "int64": 8}
#: Attributes of a loaded release that are not ops.
RESERVED_NAMES = ("info", "misses", "preload", "release", "supports")
MAX_SELECTIONS = 64


class Dim(NamedTuple):
    """A named dimension. A ranged one is a run-time value, and may be a range in a spec; the others are compiled in."""

    name: str
    ranged: bool = False


class Tensor(NamedTuple):
    """The dtype and dimensions of one tensor.

    With `folded`, the first dimension stands for any number of leading ones, and its size is their product.
    All folded tensors of a call have the same leading dimensions. A kernel sees them as two, (outer, inner),
    so that a slice of a wider buffer needs no copy.
    """

    dtype: str
    dims: tuple[str, ...]
    folded: bool = False


class Keyword(NamedTuple):
    """An option that a call names, since its tensors do not show it. The first value is the default."""

    name: str
    values: tuple[str, ...]


class Form(NamedTuple):
    """The tensors of a call, inputs then outputs, for one dtype and one choice of options."""

    dtype: str
    options: Options
    tensors: tuple[Tensor, ...]


class Signature(NamedTuple):
    op: str
    summary: str
    dims: tuple[Dim, ...]
    inputs: tuple[str, ...]
    scalars: tuple[str, ...]  # keyword numbers; they default to None, which reaches the kernel as 0
    keywords: tuple[Keyword, ...]
    outputs: tuple[str, ...]
    takes_out: bool  # the caller may supply the only output
    out_may_be: tuple[str, ...]  # the inputs that `out` may be, exactly
    forms: tuple[Form, ...]

    @property
    def tensors(self) -> tuple[str, ...]:
        return self.inputs + self.outputs

    @property
    def parameters(self) -> str:
        """The parameter list, as Python source."""
        keywords = [f"{name}={values[0]!r}" for name, values in self.keywords]
        keywords += [f"{name}=None" for name in (*self.scalars, *["out"] * self.takes_out)]
        return ", ".join([*self.inputs, *(["*", *keywords] if keywords else [])])

    @property
    def first_ranged(self) -> str | None:
        """The dimension that grows with a server's load, such as the batch."""
        return next((dim.name for dim in self.dims if dim.ranged), None)

    @property
    def selections(self) -> list[dict[str, str]]:
        """Every way to set the keywords. A native call names one by its index."""
        names = [name for name, _ in self.keywords]
        return [dict(zip(names, each, strict=True)) for each in itertools.product(*(v for _, v in self.keywords))]

    def selection(self, options: Options) -> dict[str, str]:
        """The keyword arguments of a call with these options."""
        return {name: dict(options).get(name, values[0]) for name, values in self.keywords}

    def selector(self, options: Options) -> int:
        return self.selections.index(self.selection(options))

    def form(self, dtype: str, options: Options) -> Form:
        return next(form for form in self.forms if (form.dtype, form.options) == (dtype, options))

    def family(self, key: Key) -> Key:
        """The part of a key that is compiled in. Keys of one family can share kernels."""
        fixed = tuple(item for item, dim in zip(key.dims, self.dims, strict=True) if not dim.ranged)
        return key._replace(dims=fixed)

    def check_names(self) -> None:
        """These names go into generated Python and C, so they must be plain identifiers."""
        for name in (self.op, *self.tensors, *self.scalars, *(name for name, _ in (*self.dims, *self.keywords))):
            if not (name.isascii() and name.isidentifier()) or name.startswith("_") or keyword.iskeyword(name):
                raise ValueError(f"{name!r} is not a valid name in an op's signature")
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
        return {**self._asdict(), "dims": dims, "keywords": keywords, "forms": forms}

    @staticmethod
    def from_json(data: Json) -> "Signature":
        forms = tuple(
            Form(
                form["dtype"],
                tuple(form["options"].items()),
                tuple(Tensor(t["dtype"], tuple(t["dims"]), t["folded"]) for t in form["tensors"]),
            )
            for form in data["forms"]
        )
        signature = Signature(
            op=data["op"],
            summary=data["summary"],
            dims=tuple(Dim(**dim) for dim in data["dims"]),
            inputs=tuple(data["inputs"]),
            scalars=tuple(data["scalars"]),
            keywords=tuple(Keyword(each["name"], tuple(each["values"])) for each in data.get("keywords", ())),
            outputs=tuple(data["outputs"]),
            takes_out=data["takes_out"],
            out_may_be=tuple(data["out_may_be"]),
            forms=forms,
        )
        signature.check_names()
        return signature
