"""A spec after validation."""

import itertools
import math
from typing import NamedTuple

from kernelforge.keys import Span, Variant


class Request(NamedTuple):
    """One variant of a spec, with how to tune it."""

    variant: Variant
    #: The strategies that may serve it; none named means all.
    strategies: tuple[str, ...]
    #: Each dimension's tuning points, rising to the end of its span.
    points: tuple[tuple[int, ...], ...]

    @property
    def bucket_count(self) -> int:
        return math.prod(map(len, self.points))

    def buckets(self) -> list[Variant]:
        """The variant cut at its tuning points. Each bucket's highest key is its point."""
        cuts = [
            [Span(lo + 1, hi) for lo, hi in itertools.pairwise((span.lo - 1, *points))]
            for (_, span), points in zip(self.variant.dims, self.points, strict=True)
        ]
        return [self.variant.with_spans(spans) for spans in itertools.product(*cuts)]


class Spec(NamedTuple):
    name: str
    path: str
    targets: tuple[str, ...]
    requests: tuple[Request, ...]


def tuning_points(span: Span, wanted: tuple[int, ...] | None) -> tuple[int, ...]:
    """The wanted points that lie in a span, by default its powers of two, and always its end."""
    if wanted is None:
        wanted = tuple(1 << power for power in range(span.hi.bit_length()))
    return tuple(sorted({span.hi, *filter(span.holds, wanted)}))
