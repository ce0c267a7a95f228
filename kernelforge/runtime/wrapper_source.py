"""The pieces of generated Python that an op's eager and traced functions share."""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch

from kernelforge.runtime.arguments import allocate, fitting_keys
from kernelforge.signature import Form, Signature, Tensor


def define(signature: Signature, header: str, body: Sequence[str], names: Mapping[str, Any]) -> Callable[..., Any]:
    """Make a function that is named for the op. Its globals are `names` and those that `allocation` needs."""
    signature.check_names()
    # With no __name__ among them, Dynamo does not look for these globals in a module.
    scope = {
        "Literal": Literal,
        "Tensor": torch.Tensor,
        "_Tensor": torch.Tensor,
        "_empty_like": torch.empty_like,
        "_contiguous": torch.contiguous_format,
        "_allocate": allocate,
        "_fitting_keys": fitting_keys,
        "_signature": signature,
        **names,
    }
    defined: dict[str, Callable[..., Any]] = {}
    exec(compile("\n    ".join([header, *body]), f"<kernelforge {signature.op}>", "exec"), scope, defined)
    defined[signature.op].__module__ = "kernelforge"
    return defined[signature.op]


def arguments(signature: Signature) -> str:
    """An expression for every argument by name."""
    return "{" + ", ".join(f"{name!r}: {name}" for name in signature.arguments) + "}"


def for_each_selection(signature: Signature, steps: Callable[[int], Sequence[str]], otherwise: str) -> list[str]:
    """Statements that branch on the keywords, given those for each selector and one for any other values."""
    if not signature.keywords:
        return list(steps(0))
    lines = []
    for selector, selection in enumerate(signature.selections):
        tests = (f"{name} {'is' if isinstance(value, bool) else '=='} {value!r}" for name, value in selection.items())
        lines.append(f"{'elif' if selector else 'if'} {' and '.join(tests)}:")
        lines += [f"    {step}" for step in steps(selector)]
    return [*lines, f"else: {otherwise}"]


def allocation(signature: Signature, selector: int, *, symbolic: bool = False) -> str:
    """One line that allocates the outputs, for one setting of the keywords. Symbolic sizes are never compared."""
    forms = [form for form in signature.forms if signature.selector(form.options) == selector]
    empties = [empty for output in signature.outputs if (empty := _empty(signature, forms, output, symbolic))]
    if len(empties) == len(signature.outputs):
        return "; ".join(f"{output} = {empty}" for output, empty in zip(signature.outputs, empties, strict=True))
    key, inputs = f"_fitting_keys(_signature, {arguments(signature)})[0]", ", ".join(signature.inputs)
    return f"{', '.join(signature.outputs)}, = _allocate(_signature, {key}, ({inputs},))"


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


def _empty(signature: Signature, forms: Sequence[Form], output: str, symbolic: bool) -> str | None:
    """An expression that allocates an output, where the inputs give its dtype and shape alike in all the forms."""
    at = signature.tensors.index(output)

    def first_input(fits: Callable[[Tensor, Tensor], bool]) -> str | None:
        for index, name in enumerate(signature.inputs):
            if all(fits(form.tensors[index], form.tensors[at]) for form in forms):
                return name
        return None

    if like := first_input(operator.eq):
        empty = f"_empty_like({like}, memory_format=_contiguous)"
        # Parsing the keyword costs torch more than asking whether it is needed.
        return empty if symbolic else f"_empty_like({like}) if {like}.is_contiguous() else {empty}"
    same_dtype = first_input(lambda given, wanted: given.dtype == wanted.dtype)
    tensors = forms[0].tensors
    if not same_dtype or any(tensor[1:] != tensors[i][1:] for form in forms for i, tensor in enumerate(form.tensors)):
        return None
    sizes = _sizes(signature, tensors)
    dims = ["..." if tensors[at].folded and not axis else dim for axis, dim in enumerate(tensors[at].dims)]
    if tensors[at].passed_as or not sizes.keys() >= set(dims):
        return None
    return f"{same_dtype}.new_empty(({''.join(f'{sizes[dim]}, ' for dim in dims)}))"
