"""The function of a `jit` entry's op. It finds a call's variant from its tensors and keywords, and calls that."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kernelforge.errors import ArgumentError
from kernelforge.runtime import docstrings, wrapper_source
from kernelforge.runtime.dispatch import Dispatcher
from kernelforge.runtime.loads import Load
from kernelforge.runtime.misses.variants import refuse, signed, spellings
from kernelforge.runtime.native import DRY_RUN
from kernelforge.runtime.wrapper import IS_TRACING, make_variant_wrapper, tracing_names
from kernelforge.signature import Signature

Function = Callable[..., Any]
#: For each variant: what each keyword and each feature may be. An empty tuple allows anything.
Table = tuple[tuple[tuple[Any, ...], ...], ...]

#: A size that one variant fixes and another leaves free could fill the memo.
_MOST_REMEMBERED = 1 << 16


class _Feature(NamedTuple):
    """Something that a call's tensor shows, and that is not the same in all variants."""

    source: str
    allowed: list[tuple[Any, ...]]


def _features(signature: Signature) -> list[_Feature]:
    assert signature.function
    passed, features = dict(zip(signature.positional, signature.function.passed, strict=True)), []
    for index, inner in enumerate(signature.inputs):
        name, tensors = passed[inner], [form.tensors[index] for form in signature.forms]
        ranks = {each.rank for each in tensors}
        own = [
            _Feature(f"{name}.dtype", [(getattr(torch, each.dtype),) for each in tensors]),
            _Feature(f"{name}.dim()", [(each.rank,) for each in tensors]),
        ]
        for axis in range(max(ranks)):
            size = (
                f"{name}.shape[{axis}]"
                if axis < min(ranks)
                else f"({name}.shape[{axis}] if {name}.dim() > {axis} else 0)"
            )
            own.append(
                _Feature(
                    size, [tuple(n for n in each.sizes[axis : axis + 1] if isinstance(n, int)) for each in tensors]
                )
            )
        for source, allowed in own:
            if len(set(allowed)) > 1:
                features.append(
                    _Feature(f"(... if {name} is None else {source})" if tensors[0].optional else source, allowed)
                )
    return features


def _keyword_source(signature: Signature, name: str) -> str:
    """Only where a variant has a zero does the sign of one matter."""
    has_zero = any(dict(form.options)[name] in ("0", "0.0", "-0.0") for form in signature.forms)
    return f"({name} if {name} is ... else _signed({name}))" if has_zero else name


def _matching(table: Table, shown: tuple[Any, ...]) -> list[int]:
    """Dynamo follows this. An ellipsis stands for what a call does not say."""
    return [
        index
        for index, row in enumerate(table)
        if all(value is ... or not allowed or value in allowed for value, allowed in zip(shown, row, strict=True))
    ]


def _only(table: Table, labels: tuple[str, ...], shown: tuple[Any, ...]) -> str | None:
    found = _matching(table, shown)
    return labels[found[0]] if len(found) == 1 else None


def make_function(dispatcher: Dispatcher, mode: int, load: Load | None = None) -> Function:
    """As `make_wrapper`. What a call shows is its keywords and then its features."""
    signature, features = dispatcher.signature, _features(dispatcher.signature)
    assert signature.function
    table = tuple(
        (*(spellings(text) for _, text in form.options), *(feature.allowed[index] for feature in features))
        for index, form in enumerate(signature.forms)
    )
    wrappers = functools.cache(functools.partial(make_variant_wrapper, dispatcher, mode))
    chosen: dict[tuple[Any, ...], Function] = {}

    def choose(shown: tuple[Any, ...]) -> Function | None:
        if len(found := _matching(table, shown)) != 1:
            return None
        wrapper = wrappers(found[0])
        if len(chosen) < _MOST_REMEMBERED:
            chosen[shown] = wrapper
        return wrapper

    parameters, keywords = signature.function.parameters, [name for name, _ in signature.forms[0].options]
    passed = "".join(f"{name}, " for name in signature.function.passed)
    sources = [*(_keyword_source(signature, name) for name in keywords), *(feature.source for feature in features)]
    shown = f"({''.join(f'{each}, ' for each in sources)})"
    arguments = "{" + ", ".join(f"{name!r}: {name}" for name in (*parameters, *keywords)) + "}"
    body = [
        "try:",
        f"    _wrapper = _chosen.get(_shown := {shown}) or _choose(_shown)",
        "except _BAD_ARGUMENT:",
        "    _wrapper = None",
        f"if _wrapper is None: _refuse({arguments})",
        "try:",
        f"    return _wrapper({passed})",
        "except _ArgumentError as _error:",
        f"    _refuse({arguments}, _error)",
    ]
    names = {
        "_chosen": chosen,
        "_choose": choose,
        "_signed": signed,
        "_refuse": functools.partial(refuse, dispatcher, not mode & DRY_RUN),
        "_BAD_ARGUMENT": (AttributeError, IndexError, RuntimeError, TypeError),
        "_ArgumentError": ArgumentError,
    }
    if load is not None:
        names |= tracing_names(dispatcher, mode, load)
        names |= {"_only": _only, "_table": table, "_labels": signature.keywords[0].values}
        body[:0] = [
            f"if {IS_TRACING}:",
            f"    if (_variant := _only(_table, _labels, {shown})) is None: _refuse({arguments})",
            f"    return _traced.call({passed}_variant)",
        ]
    header = ", ".join([*parameters, *(["*"] if keywords else []), *(f"{name}=..." for name in keywords)])
    function = wrapper_source.define(signature, f"def {signature.op}({header}):", body, names)
    function.__doc__ = docstrings.function_docstring(signature)
    return function
