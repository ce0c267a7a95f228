"""Tuning points: which of them a cache's records still answer for, and the record of one that has been measured."""

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

from kernelforge.compiler.choose import candidates
from kernelforge.compiler.digest import digest, module_digests
from kernelforge.frontend.declaration import Op
from kernelforge.keys import Config, Key
from kernelforge.spec import Spec, ops_of
from kernelforge.store.tuning import Record
from kernelforge.targets import Target


@functools.cache
def _own_reference(op: Op) -> list[str]:
    """A plugin's configs may have been rejected only because its reference was wrong."""
    modules = module_digests(f"{op.package}.reference") if op.plugin else {}
    return sorted(each for name, each in modules.items() if name.partition(".")[0] != "kernelforge")


@dataclass
class Point:
    """A key to tune at, with the low end of each bucket that it serves."""

    op: Op
    key: Key
    low_ends: set[Key] = field(default_factory=set)
    #: For each request, the configs that it allows.
    allowed: set[tuple[Config, ...]] = field(default_factory=set)

    @property
    def configs(self) -> tuple[Config, ...]:
        return tuple(sorted({config for configs in self.allowed for config in configs}))

    @property
    def searched(self) -> dict[str, str]:
        by_strategy = itertools.groupby(self.configs, lambda config: config.strategy)
        return {name: digest(list(configs), _own_reference(self.op))[:8] for name, configs in by_strategy}

    def is_answered_by(self, record: Record, source: str) -> bool:
        """A record that does not say what it searched is taken to have searched what there is."""
        if record.source != source:
            return False
        if record.searched:
            return self.searched.items() <= record.searched.items()
        return self.searched.keys() <= set(record.strategies) and not self.unserved(record)

    def unserved(self, record: Record) -> list[Config]:
        """The configs of the requests that are left with no right one."""
        right = {timing.config for timing in record.timings}
        return sorted({config for allowed in self.allowed if right.isdisjoint(allowed) for config in allowed})


def find_points(specs: Iterable[Spec], target: Target) -> list[Point]:
    """Those of a family are neighbours."""
    points: dict[Key, Point] = {}
    for spec in specs:
        ops = ops_of([spec])
        for request in spec.requests:
            op = ops[request.variant.op]
            allowed = candidates(op, op.signature.family(request.variant.lowest), target, request.strategies)
            for bucket in request.buckets():
                point = points.setdefault(bucket.highest, Point(op, bucket.highest))
                point.low_ends.add(bucket.lowest)
                point.allowed.add(allowed)
    return sorted(points.values(), key=lambda point: (point.op.signature.family(point.key), point.key))


def with_earlier(record: Record, earlier: Record | None) -> Record:
    """What an earlier run found for the strategies that this one left out still holds."""
    if earlier is None or earlier.source != record.source:
        return record
    others = set(earlier.strategies).difference(record.strategies)
    timings = record.timings
    if kept := [timing for timing in earlier.timings if timing.config.strategy in others]:
        timings = tuple(sorted([*timings, *kept], key=lambda timing: timing.microseconds))
    return record._replace(
        strategies=tuple(sorted({*record.strategies, *others})),
        timings=timings,
        rejected={
            **{config: why for config, why in earlier.rejected.items() if config.strategy in others},
            **record.rejected,
        },
        searched={**earlier.searched, **record.searched},
    )
