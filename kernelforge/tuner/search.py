"""The search: every config at every tuning point of some specs."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kernelforge.compiler.build import Builder
from kernelforge.compiler.choose import Chooser, candidates
from kernelforge.errors import BuildError, LaunchError
from kernelforge.keys import Config, Key
from kernelforge.ops import known_ops
from kernelforge.ops.declaration import Kernel, Op
from kernelforge.runtime.arguments import allocate
from kernelforge.spec import Spec
from kernelforge.store.tuning import Record, Timing, write_records
from kernelforge.tuner.check import Case, WrongResultError
from kernelforge.tuner.device import Device
from kernelforge.tuner.timing import Rival, Stopwatch, find_workload
from kernelforge.tuner.trials import Launch, Trials, build_trials

_ROUNDS = 11
# A config must beat the recorded winner by more than this share to replace it, so that noise changes no binary.
_NOISE = 0.005
_SECONDS_BETWEEN_SAVES = 5


@dataclass
class _Point:
    """A key to tune at, with the low end of each bucket that it serves."""

    key: Key
    low_ends: set[Key] = field(default_factory=set)
    #: For each request, the configs that it allows.
    allowed: set[tuple[Config, ...]] = field(default_factory=set)

    @property
    def configs(self) -> list[Config]:
        return sorted({config for configs in self.allowed for config in configs})


class Outcome(NamedTuple):
    record: Record
    #: False where the cache already had a record of this kernel source on this model.
    measured: bool
    rejected: dict[Config, str]


def tune(builder: Builder, specs: Sequence[Spec], device: Device, *, force: bool = False) -> list[Outcome]:
    """Check and time configs, and write the winners to the cache's tuning records."""
    points = _points(specs, device)
    choosers = {op: Chooser(builder.cache, op, device.target, [device.model]) for op in points}
    outcomes = []
    pending: dict[Op, list[_Point]] = {}
    for op, chooser in choosers.items():
        for point in points[op]:
            record = chooser.own.get((device.model, point.key))
            if record and not force and _is_current(record, point, chooser.source):
                outcomes.append(Outcome(record, False, {}))
            else:
                pending.setdefault(op, []).append(point)

    kernels = {op: [k for point in todo for k in _kernels(op, point, device)] for op, todo in pending.items()}
    trials = build_trials(builder, device.target, kernels)
    for op, todo in pending.items():
        unsaved: list[Record] = []
        saved_at = time.monotonic()
        with builder.progress.task(f"tuning {op.name}", len(todo)) as advance:
            try:
                for point in todo:
                    with device.measuring(op, point.key):
                        outcomes.append(_tune_point(trials[op], choosers[op], point, device))
                    unsaved.append(outcomes[-1].record)
                    if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                        write_records(builder.cache.tuning, unsaved)
                        unsaved, saved_at = [], time.monotonic()
                    advance()
            finally:
                if unsaved:
                    write_records(builder.cache.tuning, unsaved)
    return sorted(outcomes, key=lambda outcome: outcome.record.key)


def _points(specs: Iterable[Spec], device: Device) -> dict[Op, list[_Point]]:
    points: dict[Key, _Point] = {}
    for request in (request for spec in specs for request in spec.requests):
        op = known_ops()[request.variant.op]
        allowed = candidates(op, op.signature.family(request.variant.lowest), device.target, request.strategies)
        for bucket in request.buckets():
            point = points.setdefault(bucket.highest, _Point(bucket.highest))
            point.low_ends.add(bucket.lowest)
            point.allowed.add(allowed)
    by_op: dict[Op, list[_Point]] = {}
    for key in sorted(points):
        by_op.setdefault(known_ops()[key.op], []).append(points[key])
    return by_op


def _is_current(record: Record, point: _Point, source: str) -> bool:
    tried = {config.strategy for config in point.configs} <= set(record.strategies)
    served = all(any(timing.config in allowed for timing in record.timings) for allowed in point.allowed)
    return record.source == source and tried and served


def _kernels(op: Op, point: _Point, device: Device) -> list[Kernel]:
    families = op.signature.expand(op.signature.family(point.key))
    return [Kernel(family, config, device.target) for family in families for config in point.configs]


def _tune_point(trials: Trials, chooser: Chooser, point: _Point, device: Device) -> Outcome:
    op = trials.op

    def launcher(key: Key, config: Config) -> Launch:
        return trials.launcher(Kernel(op.signature.family(key), config, device.target))

    errors = dict.fromkeys(point.configs, 0.0)
    rejected: dict[Config, str] = {}
    for key in (each for end in sorted({point.key, *point.low_ends}) for each in op.signature.expand(end)):
        case = Case(op, key, device.torch)
        for config in list(errors):
            try:
                errors[config] = max(errors[config], case.check(launcher(key, config)))
            except (WrongResultError, LaunchError) as error:
                rejected[config] = f"at {key}, {error}"
                del errors[config]
        del case
    for allowed in point.allowed:
        if not errors.keys() & allowed:
            reasons = "".join(f"\n  {config}: {rejected[config]}" for config in allowed)
            raise BuildError(f"no config computes {op.name} {point.key} correctly:{reasons}")

    times = _time(op, point.key, {config: launcher(point.key, config) for config in errors}, device)
    incumbent = chooser.choose(point.key, ()).config
    best: dict[str, Timing] = {}
    for config in sorted(times, key=lambda config: times[config] * (1 - _NOISE * (config == incumbent))):
        best.setdefault(config.strategy, Timing(config, round(times[config], 3), round(errors[config], 3)))

    # What an earlier run found for strategies that this one left out still holds.
    tried = {config.strategy for config in point.configs}
    timings = list(best.values())
    if (earlier := chooser.own.get((device.model, point.key))) and earlier.source == chooser.source:
        if kept := [timing for timing in earlier.timings if timing.config.strategy not in tried]:
            timings = sorted(timings + kept, key=lambda timing: timing.microseconds)
        tried.update(earlier.strategies)
    record = Record(
        device.model,
        device.target.name,
        point.key,
        tuple(sorted(tried)),
        tuple(timings),
        chooser.source,
        device.versions(),
    )
    return Outcome(record, True, rejected)


def _time(op: Op, key: Key, launches: dict[Config, Launch], device: Device) -> dict[Config, float]:
    workload = find_workload(op, key, device.torch)
    stopwatch = Stopwatch(device.torch, workload.bytes_moved)
    sets = [(inputs, allocate(op.signature, key, inputs)) for inputs in stopwatch.input_sets(workload)]

    def rival(launch: Launch) -> Rival:
        return lambda index: launch(*sets[index])

    return stopwatch.measure({config: rival(launch) for config, launch in launches.items()}, _ROUNDS)
