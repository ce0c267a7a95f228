"""The small values that name things everywhere: shape keys, variants and configs."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

Json = dict[str, Any]
Options = tuple[tuple[str, str], ...]


def _words(pairs: Iterable[tuple[str, object]]) -> list[str]:
    return [f"{name}={value}" for name, value in pairs]


class Span(NamedTuple):
    """An inclusive range of sizes."""

    lo: int
    hi: int

    def holds(self, size: int) -> bool:
        return self.lo <= size <= self.hi

    def __str__(self) -> str:
        return str(self.lo) if self.lo == self.hi else f"{self.lo}..{self.hi}"


class Key(NamedTuple):
    """One op at one dtype and shape. Dimensions are in the op's order; options at their default are left out."""

    op: str
    dtype: str
    options: Options
    dims: tuple[tuple[str, int], ...]

    def size(self, name: str) -> int:
        return dict(self.dims)[name]

    def resized(self, **sizes: int) -> "Key":
        """The same key with other sizes for some dimensions. A name that it lacks is passed over."""
        return self._replace(dims=tuple((name, sizes.get(name, size)) for name, size in self.dims))

    def __str__(self) -> str:
        return " ".join([self.dtype, *_words(self.options), *_words(self.dims)])

    def to_json(self) -> Json:
        return {"op": self.op, "dtype": self.dtype, "options": dict(self.options), "dims": dict(self.dims)}

    @staticmethod
    def from_json(data: Json) -> "Key":
        return Key(data["op"], data["dtype"], tuple(data["options"].items()), tuple(data["dims"].items()))


class Variant(NamedTuple):
    """A box of keys: each dimension is a span."""

    op: str
    dtype: str
    options: Options
    dims: tuple[tuple[str, Span], ...]

    @property
    def volume(self) -> int:
        return math.prod(span.hi - span.lo + 1 for _, span in self.dims)

    @property
    def lowest(self) -> Key:
        return Key(self.op, self.dtype, self.options, tuple((name, span.lo) for name, span in self.dims))

    @property
    def highest(self) -> Key:
        return Key(self.op, self.dtype, self.options, tuple((name, span.hi) for name, span in self.dims))

    def with_spans(self, spans: Iterable[Span]) -> "Variant":
        return self._replace(dims=tuple((name, span) for (name, _), span in zip(self.dims, spans, strict=True)))

    def __str__(self) -> str:
        return " ".join([self.dtype, *_words(self.options), *_words(self.dims)])

    def to_json(self) -> Json:
        dims = {name: list(span) for name, span in self.dims}
        return {"op": self.op, "dtype": self.dtype, "options": dict(self.options), "dims": dims}

    @staticmethod
    def from_json(data: Json) -> "Variant":
        dims = tuple((name, Span(*span)) for name, span in data["dims"].items())
        return Variant(data["op"], data["dtype"], tuple(data["options"].items()), dims)


class Config(NamedTuple):
    """A strategy with its knobs, which are sorted by name."""

    strategy: str
    knobs: tuple[tuple[str, int], ...]

    @staticmethod
    def of(strategy: str, /, **knobs: int) -> "Config":
        return Config(strategy, tuple(sorted(knobs.items())))

    def __str__(self) -> str:
        return f"{self.strategy}({', '.join(_words(self.knobs))})" if self.knobs else self.strategy

    def to_json(self) -> Json:
        return {"strategy": self.strategy, "knobs": dict(self.knobs)}

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "Config":
        return Config.of(data["strategy"], **data["knobs"])
