"""A short way from a call of a `tilelang.jit` function to its kernel.

For a function that takes tensors, TileLang binds and sorts all the arguments at every call, which takes longer than the
launch. Here that is done once for each way of passing them. The kernel follows from the same values as in TileLang.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Function = Callable[..., Any]


def _picker(places: Sequence[int]) -> Function:
    """It always gives a tuple."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class _Form(NamedTuple):
    """One way of passing the arguments. Its functions take all their values, those passed by keyword last."""

    constants: Function
    tensors: Function
    #: By the constants: a function that reads the sizes which TileLang compiles in, and its own key for each of those.
    keys: dict[object, tuple[Function | None, dict[object, object]]]


def _size_reader(template: Any, names: Sequence[str]) -> Function | None:
    """For the sizes and strides from `T.const` that tensors show."""
    matched = [
        (tensor, kind, axis) for tensor, kind, axis, name in (template.matcher or {}).values() if name not in names
    ]
    reads = [
        f"values[{names.index(tensor)}].{'shape' if kind == 'shape' else 'stride()'}[{int(axis)}]"
        for tensor, kind, axis in matched
    ]
    reader: Function | None = eval(f"lambda values: ({', '.join(reads)},)") if reads else None
    return reader


def _learn(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """After a call that TileLang has served."""
    key, tensors = function.func.parse_args(*args, **kwargs)
    names, values = [*list(function.signature.parameters)[: len(args)], *kwargs], (*args, *kwargs.values())
    template = function.func.p1_cache.get(key[0])
    if template is None or len(names) != len(values) or not set(tensors) <= set(names):
        return
    constants = _picker([place for place, name in enumerate(names) if name not in tensors])
    form = _Form(constants, _picker([names.index(name) for name in tensors]), {})
    form = vars(function).setdefault("_kernelforge_forms", {}).setdefault((len(args), *kwargs), form)
    read_sizes, keys = form.keys.setdefault(constants(values), (_size_reader(template, names), {}))
    keys[read_sizes and read_sizes(values)] = key


def in_front_of(original: Function) -> Function:
    """A `JITImpl.__call__`."""

    @functools.wraps(original)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.mode == "lazy":
            return original(self, *args, **kwargs)
        try:
            constants, tensors, by_constants = self._kernelforge_forms[(len(args), *kwargs)]
            values = (*args, *kwargs.values()) if kwargs else args
            read_sizes, keys = by_constants[constants(values)]
            kernel = self._kernel_cache[keys[read_sizes and read_sizes(values)]].torch_function
        except (AttributeError, IndexError, KeyError, TypeError):
            pass
        else:
            return kernel(*tensors(values))
        result = original(self, *args, **kwargs)
        if self.mode == "eager" and not any(name.startswith("__") for name in kwargs):
            _learn(self, args, kwargs)
        return result

    return call
