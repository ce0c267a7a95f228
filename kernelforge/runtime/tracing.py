"""What a tracer follows in place of an op's eager function: a few checks, and a torch op."""

import torch

from kernelforge.errors import ArgumentError
from kernelforge.runtime import wrapper_source
from kernelforge.runtime.arguments import HAS_TANGENT, NEEDS_GRADIENT, has_tangent
from kernelforge.runtime.torch_ops import Loaded, parameters, torch_op
from kernelforge.runtime.writes import Function
from kernelforge.signature import Signature


def _make_fake(signature: Signature) -> Function:
    """It leaves the checks to the real call, since comparing a size would tie the graph to it."""
    arguments = wrapper_source.arguments(signature)
    steps = wrapper_source.for_each_selection(
        signature,
        lambda selector: [wrapper_source.allocation(signature, selector, symbolic=True) or "pass"],
        "raise IndexError",
    )
    body = [
        "try:",
        *(f"    {step}" for step in steps),
        "except IndexError:",
        f"    _fitting_keys(_signature, {arguments})",
        "    raise",
        f"return {', '.join(signature.outputs)}",
    ]
    return wrapper_source.define(signature, f"def {signature.op}({signature.parameters}):", body, {})


def _as_torch_calls_it(signature: Signature, function: Function, *, with_out: bool) -> Function:
    """With every argument in order, and then the handle. It is generated, since a graph calls it at every step."""
    names = parameters(signature, with_out=with_out)
    call = f"_function({', '.join(name if name in signature.positional else f'{name}={name}' for name in names)})"
    header = f"def {signature.op}({', '.join(names)}, _handle):"
    return wrapper_source.define(signature, header, [call if with_out else f"return {call}"], {"_function": function})


def _refusals(signature: Signature) -> list[str]:
    """Statements for the errors that the real call could not see, or that torch would word first."""

    def refuse(problem: str) -> str:
        return f"raise _ArgumentError({f'{signature.op}: {problem}'!r})"

    lines = []
    optional = [tensor.optional for tensor in signature.forms[0].tensors[: len(signature.inputs)]]
    for name, may_be_none in [*zip(signature.inputs, optional, strict=True), *[("out", True)] * signature.takes_out]:
        given = f"{name} is not None and " * may_be_none
        lines.append(f"if {given}not isinstance({name}, _Tensor): {refuse(f'{name} must be a torch.Tensor')}")
        lines.append(f"if {given}_grad_enabled() and {name}.requires_grad: {refuse(f'{name} {NEEDS_GRADIENT}')}")
        lines.append(f"if {given}_has_tangent({name}): {refuse(f'{name} {HAS_TANGENT}')}")
    for keyword in signature.keywords:
        values = tuple(map(keyword.argument, keyword.values))
        problem = f"{keyword.name} must be one of {', '.join(map(repr, values))}"
        is_wrong = f"not isinstance({keyword.name}, {type(values[0]).__name__}) or {keyword.name} not in {values!r}"
        lines.append(f"if {is_wrong}: {refuse(problem)}")
    return lines


def make_traced(signature: Signature, real: Function, handle: int) -> Function:
    """A function of all the op's arguments, in order, that Dynamo can follow."""
    functions, values = (real, _make_fake(signature)), ", ".join(parameters(signature, with_out=False))

    def register(*, with_out: bool) -> Function:
        loaded = Loaded(*(_as_torch_calls_it(signature, each, with_out=with_out) for each in functions))
        return torch_op(signature, handle, loaded, with_out=with_out)

    names: dict[str, object] = {"_ArgumentError": ArgumentError, "_grad_enabled": torch.is_grad_enabled}
    names["_has_tangent"] = has_tangent
    names["_op"] = register(with_out=False)
    body = _refusals(signature)
    if signature.takes_out:
        names["_into"] = register(with_out=True)
        body.append(f"if out is not None: _into({values}, out, {handle}); return out")
    header = f"def {signature.op}({', '.join(parameters(signature, with_out=True))}):"
    return wrapper_source.define(signature, header, [*body, f"return _op({values}, {handle})"], names)
