"""Cuts a suggested spec down to the limits that a spec is read with."""

import itertools
import math
from collections.abc import Iterable, Sequence

from kernelforge.keys import Variant
from kernelforge.spec.nodes import MAX_VALUES, count_values
from kernelforge.spec.reader import MAX_BUCKETS, MAX_VARIANTS
from kernelforge.spec.requests import briefly_by_op, tuning_points
from kernelforge.spec.suggestion import Suggestion
from kernelforge.spec.text import MAX_BYTES


def _in_turns(variants: Iterable[Variant]) -> list[Variant]:
    """Each op, dtype and choice of options in turn, so that one op's sizes cannot crowd out another op."""
    forms = itertools.groupby(sorted(variants), lambda variant: (variant.op, variant.dtype, variant.options))
    turns = sorted((turn, variant) for _, alike in forms for turn, variant in enumerate(alike))
    return [variant for _, variant in turns]


def _point_count(variant: Variant) -> int:
    return math.prod(len(tuning_points(span, None)) for _, span in variant.dims)


def _cut(suggestion: Suggestion, ranked: Sequence[Variant], count: int, limit: str) -> Suggestion:
    lost = briefly_by_op(ranked[count:])
    notes = [f"{op} {variants}: over the limit of {limit} a spec" for op, variants in lost.items()]
    return suggestion._replace(variants=tuple(sorted(ranked[:count])), left_out=(*suggestion.left_out, *notes))


def within_limits(suggestion: Suggestion) -> Suggestion:
    """With the variants that fit, and a note for each op that lost some."""
    ranked = _in_turns(suggestion.variants)
    count, limit = min(len(ranked), MAX_VARIANTS), f"{MAX_VARIANTS:,} variants"
    fitting = sum(total <= MAX_BUCKETS for total in itertools.accumulate(map(_point_count, ranked[:count])))
    if fitting < count:
        count, limit = fitting, f"{MAX_BUCKETS:,} tuning points"

    # Shapes merge when they are printed, so only the text shows its own size.
    while True:
        trimmed = _cut(suggestion, ranked, count, limit)
        text = trimmed.to_yaml()
        excess, limit = max(
            (len(text.encode()) / MAX_BYTES, f"{MAX_BYTES:,} bytes"),
            (count_values(text) / MAX_VALUES, f"{MAX_VALUES:,} values"),
        )
        if excess <= 1 or not count:
            return trimmed
        # A little further than in proportion, since another round takes as long as the first.
        count = int(count / excess * 0.98)
