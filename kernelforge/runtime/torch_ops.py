"""The torch ops that stand for calls in a graph.

All loaded releases share them. The last argument of each, a handle, says which release serves the call.
"""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kernelforge.errors import CacheError
from kernelforge.runtime.locks import fork_safe_lock
from kernelforge.signature import Signature

Function = Callable[..., Any]


class Loaded(NamedTuple):
    """Each takes the op's own arguments."""

    real: Function
    fake: Function


# `torch.library.custom_op` cannot define a composite op, and costs more for each call.
_library = torch.library.Library("kernelforge", "FRAGMENT")
_lock = fork_safe_lock()
#: By the op's name and the schema.
_defined: dict[tuple[str, str], Function] = {}
#: By op and handle. A graph keeps only the number, so a release that has been traced stays for good.
_loaded: dict[tuple[str, int], Loaded] = {}


def parameters(signature: Signature, *, with_out: bool) -> list[str]:
    return [name for name in signature.arguments if with_out or name != "out"]


def _schema(signature: Signature, *, with_out: bool) -> str:
    """It starts with the overload. A torch op cannot return one of its arguments, so `into` returns nothing."""
    types = dict.fromkeys(signature.sizes, "SymInt") | dict.fromkeys(signature.scalars, "float?")
    types |= {name: type(value).__name__ for name, value in signature.selection(()).items()}
    for index, (name, tensor) in enumerate(zip(signature.inputs, signature.forms[0].tensors, strict=False)):
        types[name] = "Tensor" + f"(a{index}!)" * (name in signature.mutates) + "?" * tensor.optional
    types["out"] = "Tensor(out!)"
    listed = "".join(f"{types[name]} {name}, " for name in parameters(signature, with_out=with_out))
    returned = "" if with_out else ", ".join(["Tensor"] * len(signature.outputs))
    return f"{'.into' * with_out}({listed}int _handle) -> ({returned})"


def _define(schema: str, function: Function, fake: Function | None = None) -> Function:
    """Without a fake function, the op is a composite one: a tracer follows `function` itself."""
    full = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(full, function, "CompositeExplicitAutograd" if fake else "CompositeImplicitAutograd")
    if fake:
        torch.library.register_fake(f"kernelforge::{full}", fake, lib=_library)
    name, _, overload = full.partition(".")
    defined: Function = getattr(getattr(torch.ops.kernelforge, name), overload or "default")
    return defined


# Inductor drops a plain clone that it thinks changes nothing.
_copy = _define(
    "_copy.apart(Tensor x) -> Tensor",
    lambda x: x.clone(memory_format=torch.contiguous_format),
    lambda x: torch.empty_like(x, memory_format=torch.contiguous_format),
)


def _by_handle(signature: Signature, *, with_out: bool, fake: bool) -> Function:
    op, count = signature.op, len(signature.positional)
    keywords = parameters(signature, with_out=with_out)[count:]

    def run(*values: Any) -> Any:
        if (loaded := _loaded.get((op, values[-1]))) is None:
            raise CacheError(f"{op}: this graph was traced in another process, with another loaded release")
        function = loaded.fake if fake else loaded.real
        result = function(*values[:count], **dict(zip(keywords, values[count:], strict=False)))
        return None if with_out else result

    return run


def _writable(tensor: torch.Tensor, *, is_pool: bool) -> torch.Tensor | None:
    """The tensor, in a form that Inductor lets a custom op write. None means that only a copy will do.

    Inductor rebuilds such a tensor from its base and its storage offset, and in torch 2.11 to 2.13 it then writes to
    the wrong place if that offset is symbolic, or if the base is an input of the graph with an offset of its own.
    A pool is too large to copy. Its offset does not change with the load, and as an input it needs no rebuilding.
    """
    base, offset = tensor._base, tensor.storage_offset()
    if base is None:
        return tensor if is_pool or offset == 0 else None
    if base.storage_offset() != 0:
        return None
    if isinstance(offset, int):
        return tensor
    return tensor.as_strided(tensor.shape, tensor.stride(), int(offset)) if is_pool else None


def _with_safe_writes(signature: Signature, direct: Function, *, with_out: bool) -> Function:
    names = parameters(signature, with_out=with_out)
    written = [names.index(name) for name in (*signature.mutates, *["out"] * with_out)]
    first = signature.forms[0].tensors[signature.tensors.index((*signature.mutates, *signature.outputs)[0])]
    keyed = {dim.name for dim in signature.dims}
    # Of two written inputs in one storage, Inductor rebuilds the second.
    is_pool = len(written) == 1 and any(dim not in keyed and not dim.isdigit() for dim in first.dims)

    def run(*values: Any) -> Any:
        forms = {place: _writable(values[place], is_pool=is_pool) for place in written if values[place] is not None}
        copies = {place: _copy(values[place]) for place, form in forms.items() if form is None}
        result = direct(*(dict(enumerate(values)) | forms | copies).values())
        for place, copy in copies.items():
            values[place].copy_(copy)
        return result

    return run


def torch_op(signature: Signature, handle: int, loaded: Loaded, *, with_out: bool) -> Function:
    """The op that takes `parameters`, and then the handle."""
    name, schema = signature.op, _schema(signature, with_out=with_out)
    with _lock:
        _loaded[name, handle] = loaded
        if (known := _defined.get((name, schema))) is not None:
            return known
        if any((op, other.partition("(")[0]) == (name, schema.partition("(")[0]) for op, other in _defined):
            # Another release declares the op differently.
            name += f"_{zlib.crc32(schema.encode()):08x}"
        real, fake = (_by_handle(signature, with_out=with_out, fake=fake) for fake in (False, True))
        if signature.mutates or with_out:
            direct = _define(f"_{name}{schema}", real, fake)
            defined = _define(name + schema, _with_safe_writes(signature, direct, with_out=with_out))
        else:
            defined = _define(name + schema, real, fake)
        return _defined.setdefault((signature.op, schema), defined)
