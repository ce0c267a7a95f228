"""The Python function in front of a library. It is generated from the signature, since a loop would double its cost.

It does what the library cannot: it sees autograd, subclasses and lazy negation, and it allocates through torch itself,
so that outputs are ordinary tensors and running out of memory is a `torch.OutOfMemoryError`.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from kernelforge.runtime.arguments import allocate, bind, check_tensor
from kernelforge.signature import Signature

if TYPE_CHECKING:
    from kernelforge.runtime.dispatch import Dispatcher


def _check(signature: Signature, name: str) -> str:
    unusual = f"_type({name}) is not _Tensor or {name}.requires_grad or {name}.is_neg()"
    return f"if {unusual}: _check_tensor({signature.op!r}, {name!r}, {name})"


def _like(signature: Signature, output: str) -> str | None:
    """An input that always has an output's dtype and shape."""
    at = signature.tensors.index(output)
    for index, name in enumerate(signature.inputs):
        if all(form.tensors[index] == form.tensors[at] for form in signature.forms):
            return name
    return None


def _source(signature: Signature, bumps_version: bool) -> str:
    inputs, outputs = ", ".join(signature.inputs), ", ".join(signature.outputs)
    given = [*signature.inputs, *signature.scalars, *["out"] * signature.takes_out]
    arguments = "{" + ", ".join(f"{name!r}: {name}" for name in given) + "}"

    likes = [_like(signature, output) for output in signature.outputs]
    if all(likes):
        # Parsing the keyword costs torch more than asking whether it is needed.
        empty = "_empty_like({0}) if {0}.is_contiguous() else _empty_like({0}, memory_format=_contiguous)"
        allocation = f"{outputs} = " + ", ".join(map(empty.format, likes))
    else:
        allocation = f"{outputs}, = _allocate(_signature, _bind(_signature, {arguments})[0], ({inputs},))"
    steps = [_check(signature, name) for name in signature.inputs]
    if signature.takes_out:
        steps += [f"if out is None: {allocation}", "else:", f"    {_check(signature, 'out')}", f"    {outputs} = out"]
    else:
        steps.append(allocation)
    values = ", ".join([*signature.tensors, *signature.scalars])
    steps.append(f"_failure = _entries[{signature.inputs[0]}.device](_mode, {values})")

    lines = [
        "try:",
        *(f"    {step}" for step in steps),
        "except Exception:",
        f"    _blame({arguments})",
        "    raise",
        f"if _failure is not None: _fail(_failure, {arguments}, ({outputs},))",
        *["if out is not None: _increment_version(out)"] * (signature.takes_out and bumps_version),
        f"return {outputs}",
    ]
    return f"def {signature.op}({signature.parameters}):\n" + "".join(f"    {line}\n" for line in lines)


def make_front(dispatcher: "Dispatcher", mode: int, *, bumps_version: bool) -> Callable[..., Any]:
    signature = dispatcher.signature
    signature.check_names()
    scope: dict[str, Any] = {
        "__name__": "kernelforge",
        "_type": type,
        "_Tensor": torch.Tensor,
        "_empty_like": torch.empty_like,
        "_contiguous": torch.contiguous_format,
        "_increment_version": torch.autograd.graph.increment_version,
        "_check_tensor": check_tensor,
        "_allocate": allocate,
        "_bind": bind,
        "_signature": signature,
        "_mode": mode,
        "_entries": dispatcher.entries,
        "_blame": dispatcher.blame,
        "_fail": dispatcher.fail,
    }
    exec(compile(_source(signature, bumps_version), f"<kernelforge {signature.op}>", "exec"), scope)
    front: Callable[..., Any] = scope[signature.op]
    front.__doc__ = signature.summary
    return front
