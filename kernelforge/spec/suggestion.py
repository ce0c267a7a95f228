"""A spec that kernelforge proposes, and its YAML."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import yaml

from kernelforge.errors import printable
from kernelforge.keys import Options, Span, Variant
from kernelforge.spec.reader import VERSION

#: Each dimension with its values, which multiply out.
_Shape = tuple[tuple[str, tuple[Span, ...]], ...]
#: For an op, a ranged dimension and the sizes to tune it at.
TuneAt = Mapping[str, tuple[str, tuple[int, ...]]]
_DEFAULT_POINTS: TuneAt = MappingProxyType({})


class Suggestion(NamedTuple):
    #: What it was made from, and what that assumed.
    notes: tuple[str, ...]
    variants: tuple[Variant, ...]
    targets: tuple[str, ...]
    left_out: tuple[str, ...]
    plugins: tuple[str, ...] = ()
    tune_at: TuneAt = _DEFAULT_POINTS

    def to_yaml(self) -> str:
        comments = list(self.notes)
        if self.left_out:
            comments += ["Left out:", *(f"- {text}" for text in self.left_out)]
        lines = [f"# {printable(comment)}" for comment in comments]
        if self.variants:
            lines.append(f"version: {VERSION}")
            if self.targets:
                lines.append(f"targets: [{', '.join(self.targets)}]")
            if self.plugins:
                lines.append(f"plugins: [{', '.join(map(_quoted, self.plugins))}]")
            lines += ["kernels:", *(f"  {line}" for line in entry_lines(self.variants, self.tune_at))]
        return "".join(f"{line}\n" for line in lines)


def _quoted(text: str) -> str:
    return yaml.safe_dump(text, default_style='"', width=1 << 30).strip()


def _one_or_list(values: Iterable[object]) -> str:
    words = list(map(str, values))
    return words[0] if len(words) == 1 else f"[{', '.join(words)}]"


def _mapping(pairs: Iterable[tuple[str, str]]) -> str:
    return "{" + ", ".join(f"{name}: {value}" for name, value in pairs) + "}"


def _merged(variants: Iterable[Variant]) -> tuple[_Shape, ...]:
    """Shapes that differ in one dimension alone become one, with a list there."""
    shapes: list[_Shape] = [tuple((name, (span,)) for name, span in variant.dims) for variant in variants]
    for axis, (name, _) in enumerate(shapes[0]):
        lines: dict[_Shape, list[Span]] = {}
        for shape in shapes:
            lines.setdefault(shape[:axis] + shape[axis + 1 :], []).extend(shape[axis][1])
        shapes = [(*rest[:axis], (name, tuple(sorted(spans))), *rest[axis:]) for rest, spans in lines.items()]
    return tuple(sorted(shapes))


def entry_lines(variants: Iterable[Variant], tune_at: TuneAt = _DEFAULT_POINTS) -> list[str]:
    """The items of `kernels:` that give exactly these variants."""
    forms: dict[tuple[str, Options, str], list[Variant]] = {}
    for variant in sorted(set(variants)):
        forms.setdefault((variant.op, variant.options, variant.dtype), []).append(variant)
    entries: dict[tuple[str, Options, tuple[_Shape, ...]], list[str]] = {}
    for (op, options, dtype), alike in forms.items():
        entries.setdefault((op, options, _merged(alike)), []).append(dtype)

    lines = []
    for (op, options, shapes), dtypes in entries.items():
        lines += [f"- op: {op}", f"  dtypes: [{', '.join(dtypes)}]"]
        if options:
            lines.append(f"  options: {_mapping(options)}")
        lines.append("  shapes:")
        for shape in shapes:
            lines.append(f"    - {_mapping((name, _one_or_list(spans)) for name, spans in shape)}")
        if op in tune_at:
            name, points = tune_at[op]
            lines.append(f"  tune_at: {_mapping([(name, _one_or_list(points))])}")
    return lines
