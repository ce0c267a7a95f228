"""The torch ops that stand for calls in a graph.

All loaded releases share them. The last argument of each, a handle, says which release serves the call.
"""

import functools
import zlib
from typing import Any, NamedTuple

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode

from kernelforge.errors import CacheError
from kernelforge.runtime.locks import fork_safe_lock
from kernelforge.runtime.writes import Function, Writes, copy_of
from kernelforge.signature import Signature


class Loaded(NamedTuple):
    """Each takes a torch op's arguments, in order and with the handle, and returns what that op does."""

    real: Function
    fake: Function


# `torch.library.custom_op` costs more for each call.
_library = torch.library.Library("kernelforge", "FRAGMENT")
_lock = fork_safe_lock()
#: By the op's name and the schema.
_defined: dict[tuple[str, str], Function] = {}
#: By op, handle, and whether it takes `out`. A graph keeps only the number, so a traced release stays for good.
_loaded: dict[tuple[str, int, bool], Loaded] = {}


def parameters(signature: Signature, *, with_out: bool) -> list[str]:
    return [name for name in signature.arguments if with_out or name != "out"]


def _schema(signature: Signature, *, with_out: bool, on_bases: bool = False) -> str:
    """It starts with the overload. A torch op cannot return one of its arguments, so `into` returns nothing."""
    types = dict.fromkeys(signature.sizes, "SymInt") | dict.fromkeys(signature.scalars, "float?")
    types |= {name: type(value).__name__ for name, value in signature.selection(()).items()}
    for index, (name, tensor) in enumerate(zip(signature.inputs, signature.forms[0].tensors, strict=False)):
        is_written = name in signature.mutates
        types[name] = f"Tensor(a{index}!)" if is_written else "Tensor"
        if tensor.optional or (is_written and on_bases):
            types[name] += "?"
    types["out"] = "Tensor(out!)?" if on_bases else "Tensor(out!)"
    listed = [*(f"{types[name]} {name}" for name in parameters(signature, with_out=with_out)), "int _handle"]
    if on_bases:
        listed += ["Tensor[]? _originals=None", "SymInt[]? _layouts=None"]
    returned = "" if with_out else ", ".join(["Tensor"] * len(signature.outputs))
    return f"{'.into' if with_out else ''}({', '.join(listed)}) -> ({returned})"


def _define(schema: str, function: Function, fake: Function) -> Any:
    full = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    _library.impl(full, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kernelforge::{full}", fake, lib=_library)
    name, _, overload = full.partition(".")
    return getattr(getattr(torch.ops.kernelforge, name), overload or "default")


# Inductor drops a plain clone that it thinks changes nothing.
_copy = _define("_copy.apart(Tensor x) -> Tensor", copy_of, lambda x: x.new_empty_strided(x.shape, x.stride()))


def _by_handle(op: str, *, with_out: bool, fake: bool) -> Function:
    def run(*values: Any) -> Any:
        if (loaded := _loaded.get((op, values[-1], with_out))) is None:
            raise CacheError(f"{op}: this graph was traced in another process, with another loaded release")
        return loaded.fake(*values) if fake else loaded.real(*values)

    return run


def _protect_writes(op: Any, name: str, signature: Signature, real: Function, fake: Function) -> None:
    """Have functionalisation call the op's form on bases. writes.py says why."""
    with_out = op._overloadname == "into"
    places = [place for place, argument in enumerate(op._schema.arguments) if argument.is_write]
    writes = Writes(signature.op, len(op._schema.arguments), places, _copy)
    schema = f"_{name}{_schema(signature, with_out=with_out, on_bases=True)}"
    on_bases = _define(schema, functools.partial(writes.run, real), functools.partial(writes.run_fake, fake))

    def functionalise(mode: FunctionalTensorMode, _op: Any, _types: Any, values: Any, _keywords: Any) -> Any:
        with mode:
            return writes.functionalise(on_bases, values)

    def trace(mode: ProxyTorchDispatchMode, _op: Any, _types: Any, values: Any, _keywords: Any) -> Any:
        return writes.replace_clones(mode, on_bases, *values)

    torch.library.register_torch_dispatch(op, FunctionalTensorMode, functionalise, lib=_library)
    torch.library.register_torch_dispatch(on_bases, ProxyTorchDispatchMode, trace, lib=_library)


def torch_op(signature: Signature, handle: int, loaded: Loaded, *, with_out: bool) -> Function:
    """The op that takes `parameters`, and then the handle."""
    name, schema = signature.op, _schema(signature, with_out=with_out)
    with _lock:
        _loaded[name, handle, with_out] = loaded
        if (known := _defined.get((name, schema))) is not None:
            return known
        if any((op, other.partition("(")[0]) == (name, schema.partition("(")[0]) for op, other in _defined):
            # Another release declares the op differently.
            name += f"_{zlib.crc32(schema.encode()):08x}"
        real, fake = (_by_handle(signature.op, with_out=with_out, fake=fake) for fake in (False, True))
        defined: Function = _define(name + schema, real, fake)
        if signature.mutates or with_out:
            _protect_writes(defined, name, signature, real, fake)
        return _defined.setdefault((signature.op, schema), defined)
