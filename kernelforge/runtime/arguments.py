"""Checking a call in Python. The library decides whether a call is valid; this says why one is not."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import torch

from kernelforge.errors import ArgumentError, quote
from kernelforge.keys import Key
from kernelforge.signature import Form, Signature, Tensor


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def check_tensor(op: str, name: str, value: object) -> None:
    """Refuse what a raw pointer, shape and strides would misrepresent."""
    if not isinstance(value, torch.Tensor):
        problem = f"must be a torch.Tensor, not {type(value).__name__}"
    elif type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        problem = f"is a {type(value).__name__}, which has no plain memory of its own"
    elif value.requires_grad and torch.is_grad_enabled():
        problem = "needs a gradient, but the op has no backward pass; call it under torch.no_grad(), or detach it"
    elif value.is_neg():
        problem = "is a lazily negated view; pass it through resolve_neg()"
    else:
        return
    raise ArgumentError(f"{op}: {name} {problem}")


def _check_memory(op: str, name: str, tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise ArgumentError(f"{op}: {name} is sparse or nested; it must be a plain strided tensor")
    if tensor.device.type not in ("cpu", "cuda"):
        raise ArgumentError(f"{op}: {name} is on {tensor.device}; kernels run on cpu and cuda")
    try:
        has_memory = not tensor.numel() or tensor.untyped_storage().data_ptr() != 0
    except RuntimeError:
        has_memory = False
    if not has_memory:
        raise ArgumentError(f"{op}: {name} has no memory behind it")


def bind(signature: Signature, arguments: Mapping[str, Any]) -> list[Key]:
    """The keys that a call fits, in the order of the op's forms. Raises ArgumentError if there is none."""
    op = signature.op
    names = [*signature.inputs, *(["out"] if arguments.get("out") is not None else [])]
    tensors: dict[str, torch.Tensor] = {name: arguments[name] for name in names}
    for name, tensor in tensors.items():
        check_tensor(op, name, tensor)
        _check_memory(op, name, tensor)
        if tensor.device != (device := tensors[names[0]].device):
            raise ArgumentError(f"{op}: {name} is on {tensor.device}, but {names[0]} is on {device}")
    for name in signature.scalars:
        value = arguments.get(name)
        if value is not None and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
            raise ArgumentError(f"{op}: {name} must be a number or None, not {type(value).__name__}")

    selection = {name: arguments.get(name, values[0]) for name, values in signature.keywords}
    for name, values in signature.keywords:
        if not isinstance(value := selection[name], str) or value not in values:
            given = quote(value) if isinstance(value, str) else type(value).__name__
            raise ArgumentError(f"{op}: {name} must be one of {', '.join(map(quote, values))}, not {given}")

    forms = [form for form in signature.forms if signature.selection(form.options) == selection]
    for index, (name, tensor) in enumerate(tensors.items()):
        allowed = dict.fromkeys(form.tensors[index].dtype for form in forms)
        if dtype_name(tensor) not in allowed:
            follows = index and any(form.tensors[index].dtype not in allowed for form in signature.forms)
            since = f", since {names[0]} is {dtype_name(tensors[names[0]])}" if follows else ""
            raise ArgumentError(f"{op}: {name} is {dtype_name(tensor)}; it must be {' or '.join(allowed)}{since}")
        forms = [form for form in forms if form.tensors[index].dtype == dtype_name(tensor)]

    fits = [_fit(signature, form, tensors) for form in forms]
    if keys := [fit for fit in fits if isinstance(fit, Key)]:
        return keys
    with_keywords = "".join(f"with {name}={quote(value)}, " for name, value in selection.items())
    raise ArgumentError(f"{op}: {with_keywords}{fits[0]}")


def _fit(signature: Signature, form: Form, tensors: Mapping[str, torch.Tensor]) -> Key | str:
    """The call's key in one form, or why its shapes do not fit."""
    sizes: dict[str, tuple[int, str]] = {}
    folded: tuple[list[int], str] | None = None
    for (name, tensor), wanted in zip(tensors.items(), form.tensors, strict=False):
        shape = list(tensor.shape)
        leading = len(shape) - len(wanted.dims) + 1
        if leading < 0 if wanted.folded else leading != 1:
            dims = ("...", *wanted.dims[1:]) if wanted.folded else wanted.dims
            return f"{name} has shape {shape}; it must be [{', '.join(dims)}]"
        if wanted.folded:
            folded = folded or (shape[:leading], name)
            if shape[:leading] != folded[0]:
                return f"{name} has shape {shape}, but {folded[1]} has {list(tensors[folded[1]].shape)}"
        for dim, size in zip(wanted.dims, [math.prod(shape[:leading]), *shape[leading:]], strict=True):
            known, first = sizes.setdefault(dim, (size, name))
            if size != known:
                return f"{name} has shape {shape}, so {dim}={size}, but {first} has {dim}={known}"
    dims_found = tuple((dim.name, sizes[dim.name][0]) for dim in signature.dims)
    return Key(signature.op, form.dtype, form.options, dims_found)


def allocate(signature: Signature, key: Key, inputs: tuple[torch.Tensor, ...]) -> list[torch.Tensor]:
    """Uninitialised outputs for a call."""
    tensors = signature.form(key.dtype, key.options).tensors

    def shape(output: Tensor) -> list[int]:
        sizes = [key.size(dim) for dim in output.dims]
        if not output.folded:
            return sizes
        wanted, given = next(pair for pair in zip(tensors, inputs, strict=False) if pair[0].folded)
        return [*given.shape[: given.dim() - len(wanted.dims) + 1], *sizes[1:]]

    return [
        torch.empty(shape(output), dtype=getattr(torch, output.dtype), device=inputs[0].device)
        for output in tensors[len(inputs) :]
    ]
