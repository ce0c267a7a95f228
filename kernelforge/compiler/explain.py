"""What a build would change, and why."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernelforge.compiler.build import Builder
from kernelforge.compiler.merge import draft_library, merge
from kernelforge.errors import printable
from kernelforge.spec import Spec, ops_of
from kernelforge.store.release import NO_RELEASE, Library, Served, describe_origin
from kernelforge.targets import Target


class Change(NamedTuple):
    op: str
    target: str
    #: "keep", "build" or "remove".
    action: str
    #: The kernels that the cache has no object for.
    to_compile: int
    reasons: list[str]


def _named(item: Served) -> str:
    return f"{item.variant} (spec {printable(item.spec)})"


def _configs(item: Served) -> str:
    choices = dict.fromkeys(bucket.choice for bucket in item.buckets)
    return "; ".join(f"{config}, {describe_origin(tuned_on, stale)}" for config, tuned_on, stale in choices)


def _differences(old: Library, new: Library) -> Iterator[str]:
    for name in {**old.parts, **new.parts}:
        before, after = old.parts.get(name), new.parts.get(name)
        if before != after:
            # A digest means nothing to a reader, and a version or a flag does.
            is_digest = all(len(value) in (8, 16) and value.isalnum() for value in (before, after) if value)
            yield f"{name} changed" + f" from {before or 'nothing'} to {after or 'nothing'}" * (not is_digest)
    had, has = ({item[:2]: item for item in library.served} for library in (old, new))
    yield from (f"new variant {_named(item)}" for name, item in has.items() if name not in had)
    yield from (f"dropped variant {_named(item)}" for name, item in had.items() if name not in has)
    for was, item in ((had[name], item) for name, item in has.items() if had.get(name, item) != item):
        change = f"configs changed from {_configs(was)} to {_configs(item)}"
        yield f"{_named(item)}: {change if _configs(was) != _configs(item) else 'buckets changed'}"


def explain(builder: Builder, work: Sequence[tuple[Spec, Target]]) -> list[Change]:
    """Nothing is written."""
    cache = builder.cache
    base = NO_RELEASE if cache.is_absent() else cache.current()
    replaced = {(spec.name, target.name) for spec, target in work}
    contents, kept, _ = merge(
        cache, base.libraries, builder.plan(work), replaced, ops_of(spec for spec, _ in work).values()
    )
    before = {(library.op, library.target): library for library in base.libraries}
    changes = []
    for (op, target), served in contents.items():
        slot = op.name, target
        (plan, new), old = draft_library((op, target), served), before.pop(slot, None)
        reasons = list(_differences(old, new)) if old else ["the current release has no such library"]
        if old and not cache.has_library(old):
            reasons.append(f"{cache.library_path(old)} is damaged")
        elif old and old.key == new.key:
            changes.append(Change(*slot, "keep", 0, reasons))
            continue
        missing = sum(len(item.kernels) for item in plan.objects if cache.read_object(item.key) is None)
        changes.append(Change(*slot, "build", missing, reasons or ["its kernels for views changed"]))
    for slot in before.keys() - {(library.op, library.target) for library in kept}:
        changes.append(Change(*slot, "remove", 0, [f"dropped variant {_named(item)}" for item in before[slot].served]))
    return sorted(changes)
