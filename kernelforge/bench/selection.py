"""The keys that a benchmark measures. This imports no torch, so a wrong choice is refused at once."""

import itertools
from collections.abc import Mapping, Sequence

from kernelforge.errors import unknown_name
from kernelforge.keys import Key
from kernelforge.spec import Spec


def select_points(specs: Sequence[Spec], wanted: Mapping[str, set[int]]) -> dict[Key, tuple[str, ...]]:
    """The tuning points, each with its allowed strategies. Wanted sizes take the place of a dimension's points.

    Raises ValueError for a wanted dimension or size that no variant has.
    """
    requests = [request for spec in specs for request in spec.requests]
    spans = sorted({dim for request in requests for dim in request.variant.dims})
    for dim in wanted:
        if dim not in dict(spans):
            raise ValueError(unknown_name("this benchmark", "dimension", dim, dict(spans)))

    chosen: dict[Key, tuple[str, ...]] = {}
    for request in requests:
        variant = request.variant
        axes = {
            name: [size for size in wanted.get(name, points) if span.holds(size)]
            for (name, span), points in zip(variant.dims, request.points, strict=True)
        }
        for sizes in itertools.product(*axes.values()):
            chosen[variant.lowest.resized(**dict(zip(axes, sizes, strict=True)))] = request.strategies
    for dim, sizes_of_dim in wanted.items():
        if missing := sizes_of_dim - {dict(key.dims).get(dim) for key in chosen}:
            known = ", ".join(str(span) for name, span in spans if name == dim)
            raise ValueError(f"no variant has {dim}={min(missing)} and fits the rest; the specs have {dim} of {known}")
    return chosen
