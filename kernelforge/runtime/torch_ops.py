"""The torch ops that stand for calls in a graph. Each is defined when it is first traced or looked up.

All releases that have an op share its torch ops. serving.py names them, and finds the release for each call.
"""

import functools
import threading
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode

from kernelforge.runtime import copies, serving, wrapper_source
from kernelforge.runtime.locks import fork_safe_lock
from kernelforge.runtime.schemas import Schema
from kernelforge.runtime.serving import Function
from kernelforge.runtime.writes import Writes
from kernelforge.signature import Signature

# `torch.library.custom_op` costs more for each call.
_library = torch.library.Library("kernelforge", "FRAGMENT")
_lock = fork_safe_lock()
_defined: set[str] = set()
#: Its `defining` is set while this thread holds the lock. torch looks an op up as it defines it.
_thread = threading.local()


def define_for_lookup(name: str) -> None:
    """Define the ops of a name that `torch.ops.kernelforge` is asked for, if it is of the form of ours."""
    if getattr(_thread, "defining", False):
        return
    if name == copies.NAME:
        _once(name, _define_copies)
    elif op := serving.op_named(name):
        name = name.removeprefix("_")
        define(name, serving.signature_behind(name, op))


def define(name: str, signature: Signature) -> None:
    """Define an op's overloads, and the forms on bases of those that write."""
    _once(copies.NAME, _define_copies)
    _once(name, functools.partial(_define_overloads, name, signature))


def _once(name: str, define_ops: Function) -> None:
    with _lock:
        if name in _defined:
            return
        _thread.defining = True
        try:
            define_ops()
        finally:
            _thread.defining = False
        _defined.add(name)


def _define(schema: str, function: Function, fake: Function) -> Any:
    full = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    _library.impl(full, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kernelforge::{full}", fake, lib=_library)
    name, _, overload = full.partition(".")
    return getattr(getattr(torch.ops.kernelforge, name), overload or "default")


def _define_copies() -> None:
    for schema, function in copies.OVERLOADS.items():
        _define(schema, function, copies.empty_twin)


def _define_overloads(name: str, signature: Signature) -> None:
    find_real, fake = functools.partial(serving.function_for, name, signature.op), _make_fake(signature)
    for with_out in (False, True) if signature.takes_out else (False,):
        schema = Schema(signature, with_out=with_out)
        on_values = _taking_values(schema, find_real), _taking_values(schema, lambda label: fake)
        op = _define(schema.text(name), *(_taking_arguments(schema, each) for each in on_values))
        if schema.written:
            _protect_writes(op, name, schema, *on_values)


def _make_fake(signature: Signature) -> Function:
    def allocation(selector: int) -> list[str]:
        return [wrapper_source.allocation(signature, selector, symbolic=True) or "pass"]

    if signature.function:
        return wrapper_source.by_variant(
            signature,
            lambda selector: _fake(signature, wrapper_source.variant_header(signature, selector), allocation(selector)),
        )
    steps = wrapper_source.for_each_selection(signature, allocation, "raise IndexError")
    return _fake(signature, f"def {signature.op}({signature.parameters}):", steps)


def _fake(signature: Signature, header: str, steps: list[str]) -> Function:
    """It leaves the checks to the real call, since comparing a size or a scalar would tie the graph to it."""
    body = [
        *(f"{name} = {scalar.python_type()!r}" for name, scalar in signature.typed_scalars.items()),
        "try:",
        *(f"    {step}" for step in steps),
        "except IndexError:",
        f"    _fitting_keys(_signature, {wrapper_source.arguments(signature)})",
        "    raise",
        f"return {', '.join(signature.outputs)}",
    ]
    return wrapper_source.define(signature, header, body, {})


def _taking_values(schema: Schema, find: Function) -> Function:
    """A function of a call's values and its label, which calls what `find` gives for that label.

    It is generated, since a graph calls it at every step.
    """
    signature, names = schema.signature, schema.parameters
    call = f"_find(_label)({', '.join(name if name in signature.positional else f'{name}={name}' for name in names)})"
    header = f"def {signature.op}({', '.join(names)}, _label):"
    return wrapper_source.define(signature, header, [call if schema.with_out else f"return {call}"], {"_find": find})


def _taking_arguments(schema: Schema, on_values: Function) -> Function:
    if not schema.is_packed:
        return on_values
    return lambda *arguments: on_values(*schema.unpack(arguments), arguments[-1])


def _protect_writes(op: Any, name: str, schema: Schema, real: Function, fake: Function) -> None:
    """Have functionalisation call the op's form on bases. writes.py says why."""
    writes = Writes(schema)
    on_bases = _define(
        schema.text(f"_{name}", on_bases=True),
        functools.partial(writes.run, real),
        functools.partial(writes.run_fake, fake),
    )

    def functionalise(mode: FunctionalTensorMode, _op: Any, _types: Any, arguments: Any, _keywords: Any) -> Any:
        with mode:
            return writes.functionalise(on_bases, arguments)

    def trace(mode: ProxyTorchDispatchMode, _op: Any, _types: Any, arguments: Any, _keywords: Any) -> Any:
        return writes.replace_clones(mode, on_bases, arguments)

    torch.library.register_torch_dispatch(op, FunctionalTensorMode, functionalise, lib=_library)
    torch.library.register_torch_dispatch(on_bases, ProxyTorchDispatchMode, trace, lib=_library)
