"""The Python function in front of a library. It is generated from the signature, since a loop would double its cost.

It does what the library cannot: it sees autograd, subclasses and lazy negation, and it allocates through torch itself,
so that outputs are ordinary tensors and running out of memory is a `torch.OutOfMemoryError`.
"""

import operator
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from kernelforge.runtime.arguments import allocate, bind, check_tensor
from kernelforge.runtime.native import selecting
from kernelforge.signature import Form, Signature, Tensor

if TYPE_CHECKING:
    from kernelforge.runtime.dispatch import Dispatcher


def _check(signature: Signature, name: str) -> str:
    unusual = f"_type({name}) is not _Tensor or {name}.requires_grad or {name}.is_neg()"
    if name in signature.inputs and signature.forms[0].tensors[signature.inputs.index(name)].optional:
        unusual = f"{name} is not None and ({unusual})"
    return f"if {unusual}: _check_tensor({signature.op!r}, {name!r}, {name})"


def _sizes(signature: Signature, tensors: Sequence[Tensor]) -> dict[str, str]:
    """An expression for each dimension that an input plainly shows, and under "..." for the folded axes."""
    sizes: dict[str, str] = {}
    for name, tensor in zip(signature.inputs, tensors, strict=False):
        if tensor.optional or len(tensor.shapes) > 1:
            continue
        for axis, text in enumerate(axes := tensor.shapes[0]):
            if tensor.folded and not axis:
                sizes.setdefault("...", f"*{name}.shape[:{1 - len(axes) or ''}]")
            elif found := re.fullmatch(r"(?:([0-9]+)\*)?(\w+)", text):
                times, dim = found.groups()
                sizes.setdefault(dim, f"{name}.shape[{axis - len(axes)}]" + f" // {times}" * bool(times))
    return sizes


def _empty(signature: Signature, forms: Sequence[Form], output: str) -> str | None:
    """An expression that allocates an output, where the inputs give its dtype and shape alike in all the forms."""
    at = signature.tensors.index(output)

    def first_input(fits: Callable[[Tensor, Tensor], bool]) -> str | None:
        for index, name in enumerate(signature.inputs):
            if all(fits(form.tensors[index], form.tensors[at]) for form in forms):
                return name
        return None

    if like := first_input(operator.eq):
        # Parsing the keyword costs torch more than asking whether it is needed.
        empty = "_empty_like({0}) if {0}.is_contiguous() else _empty_like({0}, memory_format=_contiguous)"
        return empty.format(like)
    same_dtype = first_input(lambda given, wanted: given.dtype == wanted.dtype)
    tensors = forms[0].tensors
    if not same_dtype or any(tensor[1:] != tensors[i][1:] for form in forms for i, tensor in enumerate(form.tensors)):
        return None
    sizes = _sizes(signature, tensors)
    dims = ["..." if tensors[at].folded and not axis else dim for axis, dim in enumerate(tensors[at].dims)]
    if tensors[at].passed_as or not sizes.keys() >= set(dims):
        return None
    return f"{same_dtype}.new_empty(({''.join(f'{sizes[dim]}, ' for dim in dims)}))"


def _call(signature: Signature, mode: int, selector: int, arguments: str) -> list[str]:
    """The statements that find the outputs and call the library, for one setting of the keywords."""
    inputs, outputs = ", ".join(signature.inputs), ", ".join(signature.outputs)
    forms = [form for form in signature.forms if signature.selector(form.options) == selector]
    empties = [empty for output in signature.outputs if (empty := _empty(signature, forms, output))]
    if len(empties) == len(signature.outputs):
        steps = [f"{output} = {empty}" for output, empty in zip(signature.outputs, empties, strict=True)]
    else:
        steps = [f"{outputs}, = _allocate(_signature, _bind(_signature, {arguments})[0], ({inputs},))"]
    if signature.takes_out:
        steps = [f"if out is None: {steps[0]}", "else:", f"    {_check(signature, 'out')}", f"    {outputs} = out"]
    values = ", ".join([*signature.tensors, *signature.scalars, *signature.sizes])
    return [*steps, f"_failure = _entries[{signature.inputs[0]}.device]({mode | selecting(selector)}, {values})"]


def _source(signature: Signature, mode: int, bumps_version: bool) -> str:
    outputs = ", ".join(signature.outputs)
    may_be_out = ["out"] * signature.takes_out
    given = [*signature.inputs, *signature.sizes, *signature.selections[0], *signature.scalars, *may_be_out]
    arguments = "{" + ", ".join(f"{name!r}: {name}" for name in given) + "}"

    steps = [_check(signature, name) for name in signature.inputs]
    if signature.keywords:
        for selector, selection in enumerate(signature.selections):
            tests = (
                f"{name} {'is' if isinstance(value, bool) else '=='} {value!r}" for name, value in selection.items()
            )
            condition = " and ".join(tests)
            steps.append(f"{'elif' if selector else 'if'} {condition}:")
            steps += [f"    {step}" for step in _call(signature, mode, selector, arguments)]
        steps.append("else: raise ValueError")
    else:
        steps += _call(signature, mode, 0, arguments)

    changed = [*signature.mutates, *may_be_out] if bumps_version else []
    lines = [
        "try:",
        *(f"    {step}" for step in steps),
        "except Exception:",
        f"    _blame({arguments})",
        "    raise",
        f"if _failure is not None: _fail(_failure, {arguments}, [{outputs}])",
        *(f"if {name} is not None: _increment_version({name})" for name in changed),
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
        "_entries": dispatcher.entries,
        "_blame": dispatcher.blame,
        "_fail": dispatcher.fail,
    }
    exec(compile(_source(signature, mode, bumps_version), f"<kernelforge {signature.op}>", "exec"), scope)
    front: Callable[..., Any] = scope[signature.op]
    front.__doc__ = signature.summary
    return front
