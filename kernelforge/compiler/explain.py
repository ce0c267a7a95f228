"""What a build would change, and why."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kernelforge.compiler import toolchain
from kernelforge.compiler.build import Builder
from kernelforge.compiler.choose import Chooser
from kernelforge.compiler.merge import draft_library, merge
from kernelforge.compiler.recordings import plan_groups, reuse
from kernelforge.errors import printable
from kernelforge.frontend.recording import Recording
from kernelforge.spec import Spec, ops_of
from kernelforge.store.cache import Cache
from kernelforge.store.programs import Listing
from kernelforge.store.release import NO_RELEASE, Library, Release, Served, describe_origin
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


def _changed_parts(old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[str]:
    for name in {**old, **new}:
        before, after = old.get(name), new.get(name)
        if before != after:
            # A digest means nothing to a reader, and a version or a flag does.
            is_digest = all(len(value) in (8, 16) and value.isalnum() for value in (before, after) if value)
            values = "" if is_digest else f" from {before or 'nothing'} to {after or 'nothing'}"
            yield f"{name} changed{values}"


def _changed_programs(had: Sequence[Listing], has: Sequence[Listing]) -> Iterator[str]:
    """Only those of which both have a variant with the same arguments."""
    calls, digests = {each.call for each in had}, {each.digest for each in had}
    yield from dict.fromkeys(
        f"the program of {each.call} changed" for each in has if each.call in calls and each.digest not in digests
    )


def _differences(old: Library, new: Library) -> Iterator[str]:
    yield from _changed_parts(old.parts, new.parts)
    yield from _changed_programs(old.programs, new.programs)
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


def _of_recording(cache: Cache, recording: Recording, target: Target, base: Release) -> Change:
    old = [each for each in base.libraries if (each.recording, each.target) == (recording.name, target.name)]
    groups, known = plan_groups(recording, target), {library.key: library for library in base.libraries}
    stale = [group for group in groups if not reuse(cache, group, known)]
    had = {listing.digest: listing for library in old for listing in library.programs}
    has = {entry.listing.digest: entry.listing for entry in recording.entries}
    reasons = list(_changed_parts(old[0].parts, groups[0].parts)) if old and groups else []
    reasons += [f"new kernel {each.call}" for digest, each in has.items() if digest not in had]
    reasons += [f"dropped kernel {each.call}" for digest, each in had.items() if digest not in has]
    reasons += [f"{each.call} did not build" for digest, each in had.items() if each.failure and digest in has]
    reasons += [f"{cache.library_path(each)} is damaged" for each in old if not cache.has_library(each)]
    missing = sum(len(group.programs) for group in stale if cache.read_object(group.object_key) is None)
    return Change(
        f"recording {printable(recording.name)}",
        target.name,
        "build" if reasons or stale else "keep",
        missing,
        reasons,
        [],
    )


def explain(builder: Builder, work: Sequence[tuple[Spec, Target]]) -> list[Change]:
    """Nothing is written."""
    cache = builder.cache
    base = NO_RELEASE if cache.is_absent() else cache.current()
    replaced = {(spec.name, target.name) for spec, target in work}
    contents, kept, _ = merge(
        cache, base.libraries, builder.plan(work), replaced, ops_of(spec for spec, _ in work).values()
    )
    before = {(library.op, library.target): library for library in base.op_libraries}
    changes = [_of_recording(cache, spec.recording, target, base) for spec, target in work if spec.recording]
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
