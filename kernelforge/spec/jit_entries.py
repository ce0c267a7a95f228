"""From a spec's `jit` entries to ops and requests."""

import importlib
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelforge.errors import SpecError, quote
from kernelforge.frontend.declaration import Op
from kernelforge.frontend.jit.entry import JitEntry
from kernelforge.frontend.validation import is_op_name
from kernelforge.keys import Span, Variant
from kernelforge.signature.literals import Literal, to_text
from kernelforge.spec.nodes import Node
from kernelforge.spec.requests import Request, tuning_points
from kernelforge.spec.sizes import read_size, read_span
from kernelforge.tilelang_versions import INSTALL, refusal

KEYS = ("name", "jit", "args", "dynamic", "tune", "tune_at", "strategies", "reference", "inputs")
#: Each is traced whenever the spec is read.
MAX_VARIANTS = 4096
#: That of a scalar which sizes an output, and which the spec does not bound.
_ANY_SIZE = Span(1, 2**31 - 1)
PLACE = re.compile(r"(.+\.py|\w+(\.\w+)*):\w+(\.\w+)*")
_INTEGER = r"[-+]?(?:0|[1-9][0-9]{0,30}(?:_[0-9]+)*)"
_FLOAT = re.compile(r"[-+]?(?:[0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))(?:[eE][-+]?[0-9]+)?")
_WORDS: dict[str, Literal] = {
    "true": True,
    "false": False,
    "null": None,
    "~": None,
    ".inf": math.inf,
    "-.inf": -math.inf,
}


class _Read(NamedTuple):
    node: Node
    fields: dict[str, Node]
    entry: JitEntry
    spans: dict[str, list[Span]]


def _literals(name: str, node: Node) -> Sequence[Literal]:
    """A value in quotes is a string."""
    text, is_quoted = node.literal(name)
    if is_quoted:
        return [text]
    if text.lower() in _WORDS:
        return [_WORDS[text.lower()]]
    if found := re.fullmatch(rf"({_INTEGER}) *\.\. *({_INTEGER})", text):
        lo, hi = map(int, found.groups())
        if not 0 <= hi - lo < MAX_VARIANTS:
            raise node.error(f"the range {quote(text)} is reversed, or is over the limit of {MAX_VARIANTS:,} values")
        return range(lo, hi + 1)
    if re.fullmatch(_INTEGER, text):
        return [int(text)]
    if _FLOAT.fullmatch(text):
        return [float(text)]
    if not text or text.lower() in ("yes", "no", "on", "off", "none") or re.match(r"[-+.]?[0-9]", text):
        raise node.error(
            f"{name} is {quote(text)}; write a plain number, true, false or null, or put a string in quotes"
        )
    return [text]


def _arguments(node: Node | None, what: str) -> dict[str, tuple[str, ...]]:
    arguments = {}
    for name, value in node.named(what).items() if node else ():
        texts: dict[Literal, str] = {}
        for literal in (literal for item in value.items(name) for literal in _literals(name, item)):
            if texts.setdefault(literal, to_text(literal)) != to_text(literal):
                raise value.error(
                    f"{name} has {texts[literal]} and {to_text(literal)}, which a call could not tell apart"
                )
        arguments[name] = tuple(texts.values())
    if node and math.prod(map(len, arguments.values())) > MAX_VARIANTS:
        raise node.error(f"{what} multiply out to more than the limit of {MAX_VARIANTS:,}")
    return arguments


def _place(node: Node | None, what: str) -> str | None:
    if node is None:
        return None
    wanted = "module:function or file.py:function"
    if not PLACE.fullmatch(text := node.text(what, wanted)):
        raise node.error(f"{what} must be {wanted}, not {quote(text)}")
    return text


def _read(node: Node, folder: Path) -> _Read:
    fields = node.fields("a jit entry", "key", KEYS)
    place = str(_place(fields["jit"], "jit"))
    name = fields["name"].text("name") if "name" in fields else re.split("[:.]", place)[-1]
    if not is_op_name(name):
        raise fields.get("name", node).error(
            f"{quote(name)} cannot name an op; give the entry a plain, unreserved `name`"
        )
    args, tune = _arguments(fields.get("args"), "args"), _arguments(fields.get("tune"), "tune")
    bounded = fields["dynamic"].named("dynamic") if "dynamic" in fields else {}
    spans = {
        size: list(dict.fromkeys(read_span(item, size) for item in value.items(size)))
        for size, value in bounded.items()
    }
    named = [*args, *tune, *spans]
    if twice := [each for each in named if named.count(each) > 1]:
        raise node.error(f"{twice[0]} is under more than one of args, dynamic and tune")
    variants = tuple(tuple(sorted(zip(args, texts, strict=True))) for texts in itertools.product(*args.values()))
    helpers = (_place(fields.get(key), key) for key in ("reference", "inputs"))
    entry = JitEntry(name, place, str(folder), variants, tuple(spans), tuple(tune.items()) or None, *helpers)
    return _Read(node, fields, entry, spans)


def _merged(alike: Sequence[_Read]) -> JitEntry:
    """Entries of one name give one op."""

    def outline(entry: JitEntry) -> object:
        return entry._replace(variants=(), dynamic=tuple(sorted(entry.dynamic))), list(dict(entry.variants[0]))

    first = alike[0].entry
    for other in alike:
        if outline(other.entry) != outline(first):
            raise other.node.error(
                f"another entry is named {first.name}, so they may differ only in their values of args and dynamic"
            )
    variants = tuple(dict.fromkeys(variant for each in alike for variant in each.entry.variants))
    if len(variants) > MAX_VARIANTS:
        raise alike[-1].node.error(f"{first.name} is over the limit of {MAX_VARIANTS:,} variants")
    return first._replace(variants=variants)


def _requests(read: _Read, op: Op) -> Iterator[Request]:
    fields, names = read.fields, [dim.name for dim in op.dims]
    strategies = fields["strategies"].names(op.name, "strategy", op.strategies) if "strategies" in fields else ()
    wanted: dict[str, list[int]] = {name: [] for name in names if name not in read.spans}
    tune_at = fields["tune_at"].fields(op.name, "dynamic size", read.spans) if "tune_at" in fields else {}
    for name, value in tune_at.items():
        wanted[name] = sorted(
            {read_size(item, name, item.text(name, "an integer"), "an integer") for item in value.items(name)}
        )
    dtypes = {form.options: form.dtype for form in op.signature.forms}
    for spans in itertools.product(*(read.spans.get(name, [_ANY_SIZE]) for name in names)):
        dims = tuple(zip(names, spans, strict=True))
        points = tuple(tuning_points(span, wanted.get(name)) for name, span in dims)
        for options in read.entry.variants:
            yield Request(Variant(op.name, dtypes[options], options, dims), tuple(sorted(strategies)), points)


def read_jit_entries(nodes: Sequence[Node], folder: Path) -> Iterator[tuple[Node, Op, Iterator[Request]]]:
    """This imports TileLang and runs the functions, once every entry's values have been read."""
    by_name: dict[str, list[_Read]] = {}
    for node in nodes:
        read = _read(node, folder)
        by_name.setdefault(read.entry.name, []).append(read)
    for entry, alike in [(_merged(alike), alike) for alike in by_name.values()]:
        try:
            if problem := refusal("a jit entry", importlib.import_module("tilelang").__version__):
                raise SpecError(problem)
            from kernelforge.frontend.jit.op import load_entry

            op = load_entry(entry)
        except ImportError as error:
            raise alike[0].node.error(f"reading a jit entry needs TileLang ({error}); {INSTALL}") from None
        except SpecError as error:
            raise alike[0].node.error(str(error)) from None
        for read in alike:
            yield read.node, op, _requests(read, op)
