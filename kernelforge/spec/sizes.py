"""Reading a spec's sizes, and whether an op can be called at them."""

import functools
import re
from collections.abc import Collection, Iterator, Mapping

from kernelforge.errors import quote
from kernelforge.frontend.declaration import Op
from kernelforge.keys import Options, Span, Variant
from kernelforge.signature import Form
from kernelforge.signature.expressions import Operation
from kernelforge.spec.nodes import Node

MAX_SIZE = 1 << 40
#: Two dots, or a dash, which a word processor may have lengthened.
_RANGE = re.compile(r"([0-9_]+) *(?:\.\.|[-\u2013\u2014]) *([0-9_]+)")


def read_size(node: Node, name: str, text: str, wanted: str) -> int:
    if not re.fullmatch(r"[0-9]+(_[0-9]+)*", text):
        hint = ", which YAML may read as a number in base 60" if re.fullmatch(r"[0-9]+(:[0-9]+)+", text) else ""
        raise node.error(f"{name} must be {wanted}, not {quote(node.text(name))}{hint}")
    digits = text.replace("_", "")
    if not digits.strip("0"):
        raise node.error(f"{name} must be at least 1; an empty tensor needs no kernel")
    if digits.startswith("0"):
        raise node.error(f"{name} is {quote(text)}, which YAML may read as octal; drop the leading zero")
    if len(digits) > 20 or int(digits) > MAX_SIZE:
        raise node.error(f"{name} is {quote(text)}, over the limit of 2**40 a dimension")
    return int(digits)


def read_span(node: Node, name: str, wanted: str = "an integer or a range such as 1..64") -> Span:
    text = node.text(name, wanted)
    ends = found.groups() if (found := _RANGE.fullmatch(text)) else (text, text)
    span = Span(*(read_size(node, name, end, wanted) for end in ends))
    if span.lo > span.hi:
        raise node.error(f"the range {quote(text)} is reversed (did you mean {span.hi}..{span.lo}?)")
    return span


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
