"""The signature of a `jit` entry's op, from what its variants' traces show."""

import keyword
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kernelforge.errors import SpecError, printable, unknown_name
from kernelforge.frontend.interface import UNKNOWN, Interface, size_text
from kernelforge.frontend.jit.accesses import Accesses
from kernelforge.frontend.jit.entry import JitEntry
from kernelforge.frontend.validation import TAKEN_NAMES
from kernelforge.keys import Options
from kernelforge.signature import DTYPES, Dim, Form, Keyword, Scalar, Signature, Tensor
from kernelforge.signature.call import VARIANT, label, over_limits
from kernelforge.signature.dtypes import SCALAR_DTYPES
from kernelforge.signature.expressions import names_in
from kernelforge.signature.parameters import Function


class Shape(NamedTuple):
    """What one variant's trace shows of its call."""

    interface: Interface
    accesses: Accesses


def _outline(interface: Interface) -> str:
    """What all variants must have in common."""
    passed = [interface.parameters[place] for place in interface.passed]
    names = ", ".join(each.name if each.shape is not None else str(each) for each in passed)
    return f"takes ({names}) and returns ({', '.join(interface.names(interface.outputs))})"


def _check(options: Options, shape: Shape, first: tuple[Options, Shape]) -> None:
    interface, where = shape.interface, printable(f"at {label(options)}") if options else "here"
    if _outline(interface) != _outline(first[1].interface):
        other = f"at {printable(label(first[0]))} it {_outline(first[1].interface)}"
        raise SpecError(f"{where} it {_outline(interface)}, but {other}; give each an entry with its own name")
    if not interface.inputs:
        raise SpecError("it takes no tensor, so a call would not say which device it is for; use `kernelforge record`")
    if shape.accesses.follows_pointers:
        raise SpecError(
            "it reaches tensors through a table of pointers, which an op cannot declare; use `kernelforge record`"
        )
    for place, parameter in enumerate(interface.parameters):
        if parameter.torch_dtype not in (SCALAR_DTYPES if parameter.shape is None else DTYPES):
            raise SpecError(f"{where} it has the parameter {parameter}, and an op cannot pass that dtype")
        if place in interface.outputs and UNKNOWN in interface.sizes_in([place]):
            raise SpecError(f"{where} the shape of its output {parameter.name} is too involved to compute")


def _form(options: Options, interface: Interface, optional: set[int]) -> Form:
    tensors = []
    for place in interface.tensors:
        name, _, shape, _ = parameter = interface.parameters[place]
        # The kernel's guards check a size that no expression can state.
        dims = [
            f"{name}_{axis}" if UNKNOWN in names_in(size) else size_text(size) for axis, size in enumerate(shape or ())
        ]
        tensors.append(Tensor(parameter.torch_dtype, tuple(dims), optional=place in optional))
    return Form(tensors[0].dtype, options, tuple(tensors))


def _free_name(name: str, taken: Sequence[str]) -> str:
    while name in taken or keyword.iskeyword(name):
        name += "_"
    return name


def _dimensions(entry: JitEntry, shapes: Sequence[Shape]) -> tuple[list[str], list[str]]:
    """Those of the key, and the ones among them that are scalar parameters."""
    first = shapes[0].interface
    integers = [first.parameters[at].name for at in first.scalars if "int" in first.parameters[at].dtype]
    shown = [name for shape in shapes for name in shape.interface.sizes_in(shape.interface.inputs)]
    returned = [name for shape in shapes for name in shape.interface.sizes_in(shape.interface.outputs)]
    for name in entry.dynamic:
        if name not in (known := dict.fromkeys([*shown, *integers])):
            raise SpecError(unknown_name(printable(entry.place), "run-time size", name, known))
    dims = [*entry.dynamic, *(name for name in integers if name in returned and name not in (*shown, *entry.dynamic))]
    return dims, [name for name in dims if name in integers]


def make_signature(entry: JitEntry, variants: Mapping[Options, Shape]) -> Signature:
    """A scalar that is also a dimension is passed twice, since a library reads those apart."""
    for options, shape in variants.items():
        _check(options, shape, next(iter(variants.items())))
    shapes = list(variants.values())
    first, (dims, sizes) = shapes[0].interface, _dimensions(entry, shapes)
    arguments = [name for name, _ in entry.variants[0]]
    outer, inner = dict[int, str](), dict[int, str]()
    for place, parameter in enumerate(first.parameters):
        outer[place] = _free_name(parameter.name, [*arguments, *outer.values()])
        inner[place] = _free_name(parameter.name, [*TAKEN_NAMES, VARIANT, *sizes, *inner.values()])
    written = {place for shape in shapes for place in shape.accesses.written}
    # As in TileLang, a tensor that the kernel leaves alone may be None. The first must say which device a call is for.
    optional = {
        at for each in shapes for at in first.inputs[1:] if at not in each.accesses.read | each.accesses.written
    }
    by_name = {parameter.name: outer[place] for place, parameter in enumerate(first.parameters)}
    signature = Signature(
        op=entry.name,
        summary=f"The TileLang function {printable(entry.place)}.",
        dims=tuple(Dim(name, ranged=True) for name in dims),
        inputs=tuple(inner[place] for place in first.inputs),
        mutates=tuple(inner[place] for place in first.inputs if place in written),
        positional=(*(inner[place] for place in first.passed), *sizes),
        scalars=tuple(inner[place] for place in first.scalars),
        keywords=(Keyword(VARIANT, tuple(map(label, variants))),),
        implied=(),
        outputs=tuple(inner[place] for place in first.outputs),
        takes_out=False,
        out_may_be=(),
        forms=tuple(_form(options, shape.interface, optional) for options, shape in variants.items()),
        scalar_types=tuple(Scalar(first.parameters[place].dtype) for place in first.scalars),
        function=Function(
            entry.place,
            parameters=tuple(outer[place] for place in first.passed),
            passed=(*(outer[place] for place in first.passed), *(by_name[name] for name in sizes)),
        ),
    )
    _check_callable(signature)
    return signature


def _check_callable(signature: Signature) -> None:
    try:
        signature.check_names()
        usage = signature.usage()
    except ValueError as error:
        raise SpecError(printable(str(error))) from None
    if not signature.results:
        raise SpecError("it neither returns nor writes a tensor")
    if problems := over_limits(usage):
        raise SpecError(problems[0])
    for form in signature.forms:
        inputs = form.tensors[: len(signature.inputs)]
        given = {*signature.sizes, *(size for tensor in inputs for size in tensor.sizes)}
        given |= {solution.dim for solution in signature.solutions(form)}
        if hidden := [name for name in signature.sizes_of(form) if isinstance(name, str) and name not in given]:
            raise SpecError(f"no input plainly shows the size {hidden[0]}; list its values under `args`")
