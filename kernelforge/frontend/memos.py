"""TileLang's memories of earlier calls, made exact.

TileLang keys them by `==`. It would give the kernel of 0.0 to a call with -0.0, and that of 2 to one with 2.0, though
these trace to other programs.
"""

import dataclasses
import functools
import inspect
import numbers
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

# The abstract class covers the other two, but is slow to ask.
_NUMBERS = int, float, numbers.Number


def spelling(value: Any, within: tuple[int, ...] = ()) -> object:
    """What tells a value from the others that are equal to it. `within` has the ids of the objects that hold it."""
    if isinstance(value, _NUMBERS):
        return type(value), value == 0 and repr(value)
    if isinstance(value, tuple):
        return tuple([spelling(each, within) for each in value])
    if isinstance(value, str) or id(value) in within:
        return None
    within = (*within, id(value))
    if isinstance(value, frozenset):
        return frozenset((each, spelling(each, within)) for each in value)
    if isinstance(value, list | dict):
        return spelling(tuple(value.items() if isinstance(value, dict) else value), within)
    kind: type = type(value)
    return tuple([spelling(getattr(value, name, None), within) for name in _fields(kind)])


@functools.cache
def _fields(kind: Any) -> tuple[str, ...]:
    """Where a class with an equality of its own keeps what it was made from. Its other attributes may be caches, which
    tracing would fill, so that no later call had the same spelling."""
    if kind.__eq__ is object.__eq__:
        return ()
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind) if field.compare)
    try:
        return tuple(prefix + name for name in inspect.signature(kind).parameters for prefix in ("", "_"))
    except ValueError:
        # A built-in type may have no signature.
        return ()


def exact_key(key: object) -> tuple[object, object]:
    return key, spelling(key)


class Memo(MutableMapping[Any, Any]):
    """A dict in which equal keys differ if their spellings do."""

    def __init__(self, earlier: Mapping[Any, Any]) -> None:
        self.by_exact_key = {exact_key(key): value for key, value in list(earlier.items())}

    def __getitem__(self, key: object) -> Any:
        return self.by_exact_key[exact_key(key)]

    def __setitem__(self, key: object, value: object) -> None:
        self.by_exact_key[exact_key(key)] = value

    def __delitem__(self, key: object) -> None:
        del self.by_exact_key[exact_key(key)]

    def __iter__(self) -> Iterator[Any]:
        return (key for key, _ in self.by_exact_key)

    def __len__(self) -> int:
        return len(self.by_exact_key)

    def clear(self) -> None:
        self.by_exact_key.clear()


def make_exact(owner: Any, name: str) -> None:
    """Put a `Memo` in the place of a dict. This is done on use, since `owner` may be older than the interception."""
    if isinstance(memo := getattr(owner, name), dict):
        setattr(owner, name, Memo(memo))


def make_function_exact(function: Any) -> None:
    """For a `tilelang.jit` function, which remembers its programs and its kernels."""
    make_exact(function.func, "p1_cache")
    make_exact(function, "_kernel_cache")
