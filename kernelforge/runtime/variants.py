"""The function of a `jit` entry's op. It finds a call's variant from its tensors and keywords, and calls that."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from kernelforge.errors import ArgumentError, KernelMissError, printable
from kernelforge.runtime import docstrings, wrapper_source
from kernelforge.runtime.arguments import check_memory, check_tensor, dtype_name
from kernelforge.runtime.dispatch import Dispatcher
from kernelforge.runtime.loads import Load
from kernelforge.runtime.misses.fallback import NO_REFERENCE
from kernelforge.runtime.misses.log import MissedKey
from kernelforge.runtime.native import DRY_RUN
from kernelforge.runtime.wrapper import IS_TRACING, make_variant_wrapper, tracing_names
from kernelforge.signature import DTYPES, Form, Signature
from kernelforge.signature.call import label
from kernelforge.signature.literals import from_text, to_text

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


def _spellings(text: str) -> tuple[Any, ...]:
    """What a keyword may be for an argument's value. A dtype may be torch's, TileLang's or a string."""
    value = from_text(text)
    name = value.removeprefix("torch.") if isinstance(value, str) else None
    return (name, f"torch.{name}", getattr(torch, name)) if name in DTYPES else (value,)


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


class _Chooser:
    def __init__(self, dispatcher: Dispatcher, mode: int) -> None:
        self._dispatcher, self._mode = dispatcher, mode
        self._signature = signature = dispatcher.signature
        self.keywords = [name for name, _ in signature.forms[0].options]
        self.features = _features(signature)
        self.table = tuple(
            (*(_spellings(text) for _, text in form.options), *(feature.allowed[index] for feature in self.features))
            for index, form in enumerate(signature.forms)
        )
        #: By the keywords and then the features.
        self.chosen: dict[tuple[Any, ...], Function] = {}
        self._wrappers = wrapper_source.Lazily(lambda index: make_variant_wrapper(dispatcher, mode, index))

    def choose(self, shown: tuple[Any, ...] | None, given: tuple[Any, ...], passed: tuple[Any, ...]) -> Function:
        """`shown` is None where the call's features could not be read. `passed` are the wrapper's arguments."""
        if shown is None or len(found := _matching(self.table, shown)) != 1:
            self.refuse(given, passed)
        wrapper: Function = self._wrappers[found[0]]
        if len(self.chosen) < _MOST_REMEMBERED:
            self.chosen[shown] = wrapper
        return wrapper

    def _tensors(self, passed: Sequence[Any]) -> dict[int, torch.Tensor]:
        """Those that are not None, by their places in a form."""
        signature, named = self._signature, dict(zip(self._signature.positional, passed, strict=True))
        tensors = {}
        for index, name in enumerate(signature.inputs):
            if named[name] is not None or not signature.is_optional(name):
                check_tensor(signature.op, name, named[name])
                check_memory(signature.op, name, named[name])
                tensors[index] = named[name]
        return tensors

    def _differences(
        self, form: Form, given: Sequence[Any], tensors: dict[int, torch.Tensor]
    ) -> list[tuple[str, bool]]:
        """Where a variant is not what a call asks for, and whether other arguments might mend that."""
        values = [from_text(text) for _, text in form.options]
        found = [
            (f"{name} is {text}", True)
            for (name, text), value in zip(form.options, given, strict=True)
            if value is not ... and value not in _spellings(text)
        ]
        for index, tensor in tensors.items():
            name, wanted = self._signature.inputs[index], form.tensors[index]
            if dtype_name(tensor) != wanted.dtype:
                found.append((f"{name} is {wanted.dtype}", any(str(each).endswith(wanted.dtype) for each in values)))
            is_fixed_otherwise = any(
                isinstance(n, int) and n != size for n, size in zip(wanted.sizes, tensor.shape, strict=False)
            )
            if tensor.dim() != wanted.rank or is_fixed_otherwise:
                has_sizes = tensor.dim() == wanted.rank and any(type(each) is int for each in values)
                found.append((f"{name} is {wanted.spellings[0]}", has_sizes))
        return found

    def refuse(self, given: tuple[Any, ...], passed: tuple[Any, ...], error: ArgumentError | None = None) -> NoReturn:
        """No single variant takes the call. `error` is that of the one whose features it has."""
        signature, tensors = self._signature, self._tensors(passed)
        for name, value in zip(self.keywords, given, strict=True):
            if not isinstance(value, int | float | str | torch.dtype | type(...) | None) and not hasattr(
                value, "__index__"
            ):
                raise ArgumentError(
                    f"{signature.op}: {name} must be a plain value, not a {type(value).__name__}"
                ) from None
        differences = {form: self._differences(form, given, tensors) for form in signature.forms}
        if fitting := [form for form, found in differences.items() if not found]:
            if error:
                raise error
            values = {name: dict.fromkeys(dict(form.options)[name] for form in fitting) for name in self.keywords}
            open_ones = [f"{name} ({', '.join(texts)})" for name, texts in values.items() if len(texts) > 1]
            raise ArgumentError(
                f"{signature.op}: the tensors do not decide {printable(' or '.join(open_ones))}; give that as a keyword"
            )

        nearest = min(
            differences, key=lambda form: (not all(mends for _, mends in differences[form]), len(differences[form]))
        )
        texts = [
            to_text(str(value) if isinstance(value, torch.dtype) or hasattr(value, "dtype") else value)
            for value in given
            if value is not ...
        ]
        options = tuple(
            zip(
                (name for name, value in zip(self.keywords, given, strict=True) if value is not ...), texts, strict=True
            )
        )
        shapes = [f"{signature.inputs[at]}: {dtype_name(each)}{list(each.shape)}" for at, each in tensors.items()]
        call = printable(", ".join([*shapes, *(f"{name}={text}" for name, text in options)]))
        there = printable(", ".join(text for text, _ in differences[nearest]))
        if not all(mends for _, mends in differences[nearest]):
            raise error or ArgumentError(f"{signature.op} does not take {call}: in the nearest variant, {there}")
        target = self._dispatcher.target(tensors[0].device)
        if not self._mode & DRY_RUN:
            dims = tuple(
                (f"{signature.inputs[at]}[{axis}]", size)
                for at, each in tensors.items()
                for axis, size in enumerate(each.shape)
            )
            self._dispatcher.misses.record(MissedKey(signature.op, dtype_name(tensors[0]), options, dims, target), None)
        lines = [
            f"no {signature.op} kernel for {call} on {target}",
            f"nearest: {printable(label(nearest.options))}, where {there}",
        ]
        if self._dispatcher.misses.fallback:
            lines.append(f"no fallback: {NO_REFERENCE}")
        raise KernelMissError(
            "\n  ".join([*lines, "add the values to `args` of its entry, and run `kernelforge build`"])
        ) from None


def make_function(dispatcher: Dispatcher, mode: int, load: Load | None = None) -> Function:
    """As `make_wrapper`."""
    signature, chooser = dispatcher.signature, _Chooser(dispatcher, mode)
    assert signature.function
    given, passed = ("".join(f"{name}, " for name in names) for names in (chooser.keywords, signature.function.passed))
    shown = f"({given}{''.join(f'{feature.source}, ' for feature in chooser.features)})"
    body = [
        "try:",
        f"    _wrapper = _chosen.get(_shown := {shown})",
        "except _Exception:",
        "    _wrapper = _shown = None",
        f"if _wrapper is None: _wrapper = _choose(_shown, ({given}), ({passed}))",
        "try:",
        f"    return _wrapper({passed})",
        "except _ArgumentError as _error:",
        f"    _refuse(({given}), ({passed}), _error)",
    ]
    names = {
        "_chosen": chooser.chosen,
        "_choose": chooser.choose,
        "_refuse": chooser.refuse,
        "_Exception": Exception,
        "_ArgumentError": ArgumentError,
    }
    if load is not None:
        names |= tracing_names(dispatcher, mode, load)
        names |= {"_only": _only, "_table": chooser.table, "_labels": signature.keywords[0].values}
        body[:0] = [
            f"if {IS_TRACING}:",
            f"    if (_variant := _only(_table, _labels, {shown})) is not None: return _traced.call({passed}_variant)",
            f"    _refuse(({given}), ({passed}))",
        ]
    parameters = [
        *signature.function.parameters,
        *(["*"] if chooser.keywords else []),
        *(f"{name}=..." for name in chooser.keywords),
    ]
    function = wrapper_source.define(signature, f"def {signature.op}({', '.join(parameters)}):", body, names)
    function.__doc__ = docstrings.function_docstring(signature)
    return function
