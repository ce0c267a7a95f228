"""Checking a plugin's declaration, and blaming the right line when its code raises."""

import dataclasses
import functools
import keyword
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from kernelforge.errors import BuildError, SpecError, describe_error, printable
from kernelforge.frontend.declaration import FLOAT_DTYPES, Op
from kernelforge.keys import Config, Key
from kernelforge.signature import ITEM_BYTES, RESERVED_NAMES, Dim, Tensor
from kernelforge.targets import Target

#: Names reach C symbols, file names and generated code.
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
_VALUE = re.compile(r"[A-Za-z0-9_]{1,64}")
#: The generated functions use these.
_TAKEN = ("out", "Tensor", "Literal", "isinstance", "str", "bool", "Exception", "IndexError", "ValueError")
#: As in the launcher's kf.h.
_LIMITS = {"tensors": 12, "scalars": 8, "dimensions": 12, "axes in a tensor": 6, "shapes of a tensor": 3}


def _is_names(value: object, pattern: re.Pattern[str] = _NAME) -> bool:
    return isinstance(value, tuple | list) and all(isinstance(each, str) and pattern.fullmatch(each) for each in value)


def is_op_name(name: str) -> bool:
    return _is_names([name]) and name not in (*_TAKEN, *RESERVED_NAMES) and not keyword.iskeyword(name)


def _field_problems(op: Op) -> Iterator[str]:
    if not is_op_name(op.name):
        yield f"its name must be letters, digits and underscores, and none of {', '.join(RESERVED_NAMES)}"
    if not (op.dims and all(isinstance(dim, Dim) for dim in op.dims)):
        yield "dims must be a tuple of one or more Dim"
    for field in ("dtypes", "inputs", "outputs", "mutates", "positional", "keywords", "out_may_be", "strategies"):
        if not _is_names(getattr(op, field)):
            yield f"{field} must be a tuple of plain names, not {getattr(op, field)!r}"
    for name, values in {**op.options, **op.implied}.items():
        if not (_is_names([name]) and values and _is_names(values, _VALUE)):
            yield f"the option {name!r} must have a plain name, and a tuple of values that are plain words"
    if not (op.dtypes and set(op.dtypes) <= ITEM_BYTES.keys()):
        yield f"dtypes must be some of {', '.join(ITEM_BYTES)}; the default is {', '.join(FLOAT_DTYPES)}"
    if not (op.inputs and op.strategies and (op.outputs or op.mutates)):
        yield "it needs an input, a strategy, and an output or an input that it mutates"
    for field, within in (("mutates", "inputs"), ("out_may_be", "inputs"), ("keywords", "options")):
        if not set(getattr(op, field)) <= set(getattr(op, within)):
            yield f"{field} must be among its {within}"
    if (op.takes_out and len(op.outputs) != 1) or (op.out_may_be and not op.takes_out):
        yield "takes_out needs exactly one output, and out_may_be needs takes_out"
    if isinstance(op.scalars, str) or (
        isinstance(op.scalars, Mapping) and not all(type(each) in (int, float) for each in op.scalars.values())
    ):
        yield "scalars must map names to their default numbers"


def _signature_problems(op: Op) -> Iterator[str]:
    keyed = [dim.name for dim in op.dims]
    sizes = [name for name in op.positional if name in keyed]
    names = [*op.inputs, *op.outputs, *op.scalars, *op.keywords, *sizes]
    for name in names:
        if name in _TAKEN or names.count(name) > 1:
            yield f"the name {name!r} is {'reserved' if name in _TAKEN else 'used twice'}"
    if op.positional and not set(op.inputs) <= set(op.positional) <= {*op.inputs, *op.keywords, *keyed}:
        yield "positional must hold every input, and otherwise only keywords and dimensions"
    for at, dim in enumerate(op.dims):
        earlier = [None, *keyed[:at]]
        if dim.name in earlier or dim.at_most not in (None, *keyed, *op.unkeyed_dims) or dim.multiple < 1:
            yield f"the dimension {dim.name} is declared twice, or its at_most or multiple is wrong"
        if isinstance(dim.default, str) and dim.default not in earlier:
            yield f"the default of {dim.name} must be a size or an earlier dimension"
    if not set(op.unkeyed_dims.values()) <= set(keyed):
        yield "unkeyed_dims must map each name to one of dims"

    for form in op.signature.forms:
        for name, tensor in zip(op.signature.tensors, form.tensors, strict=True):
            if not (isinstance(tensor, Tensor) and tensor.dtype in ITEM_BYTES and _is_names(tensor.dims, _VALUE)):
                yield f"{name} must be a Tensor with one of the dtypes {', '.join(ITEM_BYTES)}, and a tuple of names"
            shown = {dim for axes in tensor.shapes for axis in axes for dim in axis.split("*")}
            known = {*keyed, *op.unkeyed_dims, *filter(str.isdigit, tensor.dims)}
            if unknown := sorted({*tensor.dims} - known) or sorted(shown - {*tensor.dims}):
                yield f"{name} has the dimension {unknown[0]!r}, which is not declared"
        if form.tensors[0].optional or any(tensor.optional for tensor in form.tensors[len(op.inputs) :]):
            yield "neither its first input nor an output can be optional"
        given = {*sizes, *(dim for tensor in form.tensors[: len(op.inputs)] for dim in tensor.dims)}
        every = {*keyed, *(dim for tensor in form.tensors for dim in tensor.dims)}
        if hidden := sorted(dim for dim in every - given if not dim.isdigit()):
            yield f"no input shows the dimension {hidden[0]}; add it to positional, so that a call passes it"
        axes = max(len(tensor.dims) + tensor.folded for tensor in form.tensors)
        counts = len(form.tensors), len(op.scalars), len(every), axes, max(len(each.shapes) for each in form.tensors)
        for (what, limit), count in zip(_LIMITS.items(), counts, strict=True):
            if count > limit:
                yield f"it has {count} {what}, and the launcher takes {limit}"


def _is_config(config: object) -> bool:
    return (
        isinstance(config, Config)
        and _is_names([config.strategy, *dict(config.knobs)])
        and all(isinstance(value, int) for _, value in config.knobs)
    )


def vetted(op: Op, package: str, plugin: str) -> Op:
    """The op, with its origin filled in, and with functions that check their own results."""

    def guarded(field: str, is_right: Callable[..., bool], wanted: str) -> Callable[..., Any]:
        @functools.lru_cache(maxsize=4096)
        def call(key: Key, *target: Target) -> Any:
            where = f"{op.name}'s {field} for {key}{''.join(f' on {each.name}' for each in target)}"
            try:
                if is_right(result := getattr(op, field)(key, *target), key, *target):
                    return result
            except Exception as error:
                raise BuildError(f"{where}: {describe_error(error, package)}") from None
            raise BuildError(f"{where} must be {wanted}, not {printable(repr(result))[:200]}")

        return call

    def are_configs(found: object, *_: object) -> bool:
        return isinstance(found, list | tuple) and all(map(_is_config, found))

    def are_candidates(found: Any, *_: object) -> bool:
        return are_configs(found) and all(config.strategy in op.strategies for config in found)

    def is_candidate(found: object, key: Key, target: Target) -> bool:
        return found in op.configs(op.signature.family(key), target)

    try:
        problem = next(_field_problems(op), None) or next(_signature_problems(op), None)
    except Exception as error:
        problem = describe_error(error, package)
    if problem:
        raise SpecError(f"{printable(str(op.name))}: {problem}")
    listed = "a list of Config.of(strategy, knob=integer)"
    return dataclasses.replace(
        op,
        package=package,
        plugin=plugin,
        configs=guarded("configs", are_candidates, f"{listed}, with strategies that it declares"),
        view_configs=guarded("view_configs", are_configs, listed),
        default=op.default and guarded("default", is_candidate, "one of its configs"),
        flops=guarded("flops", lambda found, _: isinstance(found, int | float), "a number"),
    )
