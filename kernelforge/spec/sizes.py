"""Whether an op can be called at the sizes that a spec gives it."""

import functools
from collections.abc import Collection, Iterator, Mapping

from kernelforge.frontend.declaration import Op
from kernelforge.keys import Options, Span, Variant
from kernelforge.signature import Form
from kernelforge.signature.expressions import Operation

MAX_SIZE = 1 << 40


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def size_problem(
    op: Op, spans: Mapping[str, Span], dtypes: Collection[str], options: Collection[Options]
) -> str | None:
    """Why a spec cannot give these spans with these dtypes and choices of options, if it cannot."""
    signature = op.signature
    if violation := signature.violation({name: span.hi for name, span in spans.items()}):
        return f"{op.name}'s {violation.reason}"
    for form in _forms_with_expressions(op):
        if form.dtype in dtypes and signature.stated(form.options) in options:
            for sizes in _corners(op, spans):
                # A range may hold sizes that the op's own limits rule out. No call has those.
                if not signature.violation(sizes) and (violation := signature.impossible_size(form, sizes)):
                    return f"{op.name}'s size {violation.reason}"
    return None


def variant_problem(op: Op, variant: Variant) -> str | None:
    """Why a spec cannot give a variant, if it cannot."""
    for name, span in variant.dims:
        if not 0 < span.hi <= MAX_SIZE:
            return f"{op.name}'s {name}={span.hi} must be from 1 to 2**40"
    return size_problem(op, dict(variant.dims), [variant.dtype], [variant.options])


@functools.cache
def _forms_with_expressions(op: Op) -> list[Form]:
    return [
        form
        for form in op.signature.forms
        if any(isinstance(size, Operation) for tensor in form.tensors for size in tensor.sizes)
    ]


def _corners(op: Op, spans: Mapping[str, Span]) -> Iterator[dict[str, int]]:
    """The lowest and the highest sizes, and each of those with one dimension at its other end.

    Many ranges have too many corners to try them all. Every call is checked again, whatever was found here.
    """
    lowest = {dim.name: round_up(spans[dim.name].lo, dim.multiple) for dim in op.dims}
    highest = {name: span.hi for name, span in spans.items()}
    yield lowest
    yield highest
    for name in spans:
        if lowest[name] < highest[name]:
            yield lowest | {name: highest[name]}
            yield highest | {name: lowest[name]}
