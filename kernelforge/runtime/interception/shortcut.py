"""A short way from a call of a `tilelang.jit` function to its kernel.

TileLang binds and sorts all the arguments at every call, which takes longer than the launch. Here that is done once for
each way of passing them. The kernel follows from the same values as in TileLang.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kernelforge.frontend.memos import exact_key, make_function_exact, spelling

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
    #: By the constants: a function that reads what else decides the kernel, and the memo's key for each of its results.
    keys: dict[object, tuple[Function, dict[object, object]]]


def _reader(template: Any, names: Sequence[str], constants: dict[int, object]) -> Function:
    """For the sizes and strides from `T.const` that tensors show, and for the spelling of each constant.

    A constant is mostly the very object of the first call, which is quicker to see than its spelling.
    """
    sizes = [
        f"values[{names.index(tensor)}].{'shape' if kind == 'shape' else 'stride()'}[{int(axis)}], "
        for tensor, kind, axis, name in (template.matcher or {}).values()
        if name not in names
    ]
    spellings = [f"values[{place}] is first_{place} or spelling(values[{place}]), " for place in constants]
    scope = {f"first_{place}": value for place, value in constants.items()} | {"spelling": spelling}
    reader: Function = eval(f"lambda values: ({''.join(sizes + spellings)})", scope)
    return reader


def _learn(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """After a call that TileLang has served."""
    key, tensors = function.func.parse_args(*args, **kwargs)
    names, values = [*list(function.signature.parameters)[: len(args)], *kwargs], (*args, *kwargs.values())
    template = function.func.p1_cache.get(key[0])
    if template is None or len(names) != len(values) or not set(tensors) <= set(names):
        return
    constants = {place: values[place] for place, name in enumerate(names) if name not in tensors}
    form = _Form(_picker(list(constants)), _picker([names.index(name) for name in tensors]), {})
    form = vars(function).setdefault("_kernelforge_forms", {}).setdefault((len(args), *kwargs), form)
    read, keys = form.keys.setdefault(form.constants(values), (_reader(template, names, constants), {}))
    keys[read(values)] = exact_key(key)


def in_front_of(original: Function) -> Function:
    """A `JITImpl.__call__`."""

    @functools.wraps(original)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            constants, tensors, by_constants = self._kernelforge_forms[(len(args), *kwargs)]
            values = (*args, *kwargs.values()) if kwargs else args
            read, keys = by_constants[constants(values)]
            kernel = self._kernel_cache.by_exact_key[keys[read(values)]]
        except (AttributeError, IndexError, KeyError, TypeError):
            pass
        else:
            return kernel if self.mode == "lazy" else kernel.torch_function(*tensors(values))
        make_function_exact(self)
        result = original(self, *args, **kwargs)
        if not any(name.startswith("__") for name in kwargs):
            _learn(self, args, kwargs)
        return result

    return call
