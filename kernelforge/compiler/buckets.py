"""Planning: from a spec's variants to buckets with configs, and from those to the objects and routes of a library."""

import functools
import itertools
from collections.abc import Iterable, Sequence

from kernelforge.compiler.choose import Chooser, allowed_configs
from kernelforge.compiler.link import LinkPlan, Route
from kernelforge.compiler.objects import plan_objects
from kernelforge.errors import BuildError, printable
from kernelforge.frontend.declaration import Kernel, Op
from kernelforge.keys import Span
from kernelforge.spec import Request
from kernelforge.store.release import Bucket, Choice, Served
from kernelforge.targets import Target


def plan_request(spec: str, request: Request, chooser: Chooser) -> Served:
    choices = chooser.choose_all(request.keys(), request.strategies)
    if choices.count(choices[0]) == len(choices):
        return Served(spec, request.variant, (Bucket(tuple(span for _, span in request.variant.dims), choices[0]),))
    buckets = list(map(Bucket, itertools.product(*request.cuts()), choices))
    for axis, points in enumerate(request.points):
        if len(points) > 1:
            buckets = _merge_along(axis, buckets)
    return Served(spec, request.variant, tuple(buckets))


def _merge_along(axis: int, buckets: Iterable[Bucket]) -> list[Bucket]:
    """Join the neighbours that have the same config."""
    lines: dict[tuple[Span, ...], list[Bucket]] = {}
    for bucket in sorted(buckets, key=lambda bucket: bucket.spans):
        before, span, after = bucket.spans[:axis], bucket.spans[axis], bucket.spans[axis + 1 :]
        line = lines.setdefault(before + after, [])
        if line and line[-1].choice == bucket.choice and line[-1].spans[axis].hi + 1 == span.lo:
            span = Span(line.pop().spans[axis].lo, span.hi)
        line.append(Bucket((*before, span, *after), bucket.choice))
    return sorted((bucket for line in lines.values() for bucket in line), key=lambda bucket: bucket.spans)


def carry_over(op: Op, target: Target, served: Served) -> Served:
    """A variant from an earlier release. Where the op no longer has a bucket's config, its default takes over."""
    known = allowed_configs(op, op.signature.family(served.variant.lowest), target)
    if not known:
        problem = f"{op.name} no longer has {target.name} kernels for {served.variant}"
        raise BuildError(f"{problem}; build spec {printable(served.spec)} in the same command, or drop it")
    buckets = [
        bucket
        if bucket.choice.config in known
        else Bucket(bucket.spans, Choice(op.untuned(served.variant.with_spans(bucket.spans).highest, target)))
        for bucket in served.buckets
    ]
    return served._replace(buckets=tuple(buckets))


def reviewed(served: Served, chooser: Chooser) -> Served:
    """A variant from an earlier release, with each tuned bucket marked stale or not as its record is today."""
    buckets = [
        Bucket(spans, chooser.review(served.variant.with_spans(spans).highest, choice) if choice.tuned_on else choice)
        for spans, choice in served.buckets
    ]
    return served._replace(buckets=tuple(buckets))


def by_priority(served: Iterable[Served]) -> tuple[Served, ...]:
    """Where variants overlap, the one with the fewest keys wins, and then the lowest."""

    def rank(item: Served) -> tuple[object, ...]:
        configs = [(bucket.spans, bucket.choice.config) for bucket in item.buckets]
        return item.variant.volume, item.variant.lowest, item.variant.highest, item.spec, configs

    return tuple(sorted(served, key=rank))


def plan_library(op: Op, target: Target, served: Sequence[Served]) -> LinkPlan:
    """Each spec's kernels get objects of their own, so that building one spec never recompiles another's."""
    routes = []
    groups: dict[str, set[Kernel]] = {}
    view_configs, expand = functools.cache(op.view_configs), functools.cache(op.signature.expand)
    for item in served:
        family = op.signature.family(item.variant.lowest)
        views = view_configs(family, target)
        for bucket, each in itertools.product(item.buckets, expand(family)):
            kernels = tuple(Kernel(each, config, target) for config in (bucket.choice.config, *views))
            routes.append(Route(item.variant.with_spans(bucket.spans)._replace(options=each.options), kernels))
            groups.setdefault(item.spec, set()).update(kernels)
    return LinkPlan(op, target, plan_objects(op, groups.values()), routes)


def plan_trials(op: Op, target: Target, kernels: Iterable[Kernel]) -> LinkPlan:
    """A library with no routes, whose kernels are run by their index. It holds them sorted."""
    return LinkPlan(op, target, plan_objects(op, [kernels]), [])
