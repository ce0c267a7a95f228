"""What a build would change, and why."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernelforge.compiler import toolchain
from kernelforge.compiler.build import Builder
from kernelforge.compiler.choose import Chooser
from kernelforge.compiler.merge import draft_library, merge
from kernelforge.errors import printable
from kernelforge.spec import Spec, ops_of
from kernelforge.store.release import NO_RELEASE, Library, Served, describe_origin
from kernelforge.targets import TARGETS, Target


class Change(NamedTuple):
    op: str
    target: str
    #: "keep", "build" or "remove".
    action: str
    #: The kernels that the cache has no object for.
    to_compile: int
    reasons: list[str]
    #: What is worth knowing and calls for no build.
    notes: list[str]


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
            values = "" if is_digest else f" from {before or 'nothing'} to {after or 'nothing'}"
            yield f"{name} changed{values}"
    had, has = ({(item.spec, item.variant): item for item in library.served} for library in (old, new))
    yield from (f"new variant {_named(item)}" for name, item in has.items() if name not in had)
    yield from (f"dropped variant {_named(item)}" for name, item in had.items() if name not in has)
    for was, item in ((had[name], item) for name, item in has.items() if had.get(name, item) != item):
        change = f"configs changed from {_configs(was)} to {_configs(item)}"
        yield f"{_named(item)}: {change if _configs(was) != _configs(item) else 'buckets changed'}"


def _other_tools(chooser: Chooser | None, target: str) -> list[str]:
    """The tools that have changed since the records in use were measured."""
    today = toolchain.compile_versions(TARGETS[target])
    counts = collections.Counter(
        (tool, str(version))
        for record in (chooser.used.values() if chooser else ())
        for tool, version in record.versions.items()
        if today.get(tool, version) != version
    )
    return [
        f"{count:,} of the tuning records in use {'was' if count == 1 else 'were'} measured with {tool} {version}, and"
        f" this is {today[tool]}; `kernelforge tune --force` measures again"
        for (tool, version), count in sorted(counts.items())
    ]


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
    for (op, target), served in builder.review(contents, replaced).items():
        slot, notes = (op.name, target), _other_tools(builder.choosers.get((op, target)), target)
        (plan, new), old = draft_library((op, target), served), before.pop(slot, None)
        reasons = list(_differences(old, new)) if old else ["the current release has no such library"]
        if old and not cache.has_library(old):
            reasons.append(f"{cache.library_path(old)} is damaged")
        elif old and old.key == new.key:
            changes.append(Change(*slot, "keep", 0, reasons, notes))
            continue
        missing = sum(len(item.kernels) for item in plan.objects if cache.read_object(item.key) is None)
        changes.append(Change(*slot, "build", missing, reasons or ["its kernels for views changed"], notes))
    for slot in before.keys() - {(library.op, library.target) for library in kept}:
        reasons = [f"dropped variant {_named(item)}" for item in before[slot].served]
        changes.append(Change(*slot, "remove", 0, reasons, []))
    return sorted(changes)
