"""A build: merge specs into the current release, make the libraries that changed, and publish."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kernelforge.compiler.buckets import plan_library, plan_request, reviewed
from kernelforge.compiler.choose import Chooser
from kernelforge.compiler.link import LinkPlan, host_units, link
from kernelforge.compiler.merge import Slot, draft_library, merge
from kernelforge.compiler.objects import ObjectPlan, plan_objects
from kernelforge.compiler.recordings import make_libraries, plan_groups, reuse
from kernelforge.compiler.sources import sources_of
from kernelforge.compiler.staleness import NO_CODE
from kernelforge.compiler.toolchain import compile_unit
from kernelforge.errors import BuildError, CacheError, KernelError
from kernelforge.frontend.declaration import Kernel, Op
from kernelforge.progress import SILENT, Progress
from kernelforge.spec import Spec, ops_of
from kernelforge.store import history, host, tuning
from kernelforge.store.cache import Cache, Object
from kernelforge.store.files import DamagedError, checksum
from kernelforge.store.release import NO_RELEASE, Library, Release, Served
from kernelforge.targets import TARGETS, Target
from kernelforge.workers.limits import usable_cores

if TYPE_CHECKING:
    from kernelforge.workers.cluster import Cluster

_MOST_VANISHED = 20

Contents = dict[Slot, list[Served]]


class Built(NamedTuple):
    release: Release
    #: What the specs gave.
    planned: Mapping[Slot, Sequence[Served]]
    #: What specs of the same names gave before, and no longer do, by target.
    dropped: list[tuple[str, Served]]
    #: Counts of kernels.
    compiled: int
    reused: int
    #: The libraries of the recordings that were given.
    recorded: Sequence[Library] = ()


def _fingerprints_in(item: Object | None) -> list[str]:
    return [entry["fingerprint"] for entry in item.kernels] if item else []


class Builder:
    def __init__(
        self,
        cache: Cache,
        *,
        models: Sequence[str] = (),
        jobs: int | None = None,
        cluster: "Cluster | None" = None,
        progress: Progress = SILENT,
    ) -> None:
        self.cache, self.models, self.progress = cache, models, progress
        self.jobs, self.cluster = jobs, cluster
        self._compiled: set[str] = set()
        self._used: dict[str, int] = {}
        #: Those of the last plan.
        self.choosers: dict[Slot, Chooser] = {}
        self._fingerprints: dict[Op, dict[Kernel, str]] = {}
        #: The fingerprints in each object that has been at hand, by key.
        self._in_objects: dict[str, list[str]] = {}
        sources_of.cache_clear()

    def plan(self, work: Iterable[tuple[Spec, Target]], *, compiles: bool = False) -> Contents:
        """It may take lowering kernels to tell whether a record is stale. With `compiles`, their objects are kept."""
        specs = [(spec.on(target, self.progress), target) for spec, target in work]
        self.choosers = {}

        def choose() -> Contents:
            planned: Contents = {}
            for spec, target in specs:
                ops = ops_of([spec])
                for request in spec.requests:
                    slot = ops[request.variant.op], target.name
                    planned.setdefault(slot, []).append(plan_request(spec.name, request, self._chooser(slot)))
            return planned

        return self._without_doubts(choose, compiles)

    def review(self, contents: Contents, replaced: set[tuple[str, str]], *, compiles: bool = False) -> Contents:
        """Say again which records are stale, for the specs that are not being built but share a library with one."""

        def choose() -> Contents:
            return {
                slot: [
                    item if (item.spec, slot[1]) in replaced else reviewed(item, self._chooser(slot)) for item in items
                ]
                for slot, items in contents.items()
            }

        return self._without_doubts(choose, compiles)

    def _chooser(self, slot: Slot) -> Chooser:
        if slot not in self.choosers:
            op, target = slot
            fingerprints = self._fingerprints.setdefault(op, {})
            self.choosers[slot] = Chooser(self.cache, op, TARGETS[target], self.models, fingerprints)
        return self.choosers[slot]

    def _without_doubts(self, choose: Callable[[], Contents], compiles: bool) -> Contents:
        """No config depends on a fingerprint, so the objects of the first choice are those of the final one."""
        contents = choose()
        if not any(chooser.doubts for chooser in self.choosers.values()):
            return contents
        released, unknown = self._released_fingerprints(), list[ObjectPlan]()
        for (op, target), served in contents.items():
            doubts = self._chooser((op, target)).doubts
            for item in plan_library(op, TARGETS[target], served).objects if doubts else ():
                if found := released.get(item.key) or _fingerprints_in(self.cache.read_object(item.key)):
                    self._fingerprints[op].update(zip(item.kernels, found, strict=True))
                elif not doubts.isdisjoint(item.kernels):
                    unknown.append(item)
        if compiles:
            made = self._objects(unknown)
            for item in unknown:
                self._fingerprints[item.op].update(zip(item.kernels, _fingerprints_in(made[item.key]), strict=True))
        self._lower_doubts()
        return choose()

    def _released_fingerprints(self) -> dict[str, Sequence[str]]:
        """Those of the current release's objects, by key."""
        try:
            release = NO_RELEASE if self.cache.is_absent() else self.cache.current()
        except CacheError:
            # A build repairs that later on, and says so.
            return {}
        return {key: each for library in release.libraries for key, each in library.fingerprints.items()}

    def _lower_doubts(self) -> None:
        plans = []
        for (op, _), chooser in self.choosers.items():
            if kernels := [kernel for kernel in chooser.doubts if kernel not in self._fingerprints[op]]:
                plans += plan_objects(op, [kernels])
            chooser.doubts.clear()
        if plans:
            for item, found in zip(plans, self.lower(plans), strict=True):
                self._fingerprints[item.op].update(zip(item.kernels, found, strict=True))

    def lower(self, plans: Sequence[ObjectPlan]) -> list[list[str]]:
        """The fingerprints of each plan's kernels, or NO_CODE for one that fails. Nothing is compiled or stored."""
        from kernelforge.compiler.compiling import open_compiler

        with (
            open_compiler(self.jobs, self.cluster, self.progress) as compiler,
            self.progress.task("lowering", sum(len(plan.kernels) for plan in plans)) as advance,
        ):
            results: list[list[str]] = []
            for waits in [compiler.lower(plan) for plan in plans]:
                results.append([])
                for wait in waits:
                    try:
                        results[-1].append(wait().entry["fingerprint"])
                    except KernelError:
                        results[-1].append(NO_CODE)
                    advance()
            return results

    def _objects(self, plans: Iterable[ObjectPlan]) -> dict[str, Object]:
        """By key. Those that the cache lacks are compiled."""
        wanted = {item.key: item for item in plans}
        # Each is held from when it is first seen, since `gc` may remove one that no release needs yet.
        held = {key: found for key in wanted if (found := self.cache.read_object(key))}
        missing = [item for key, item in wanted.items() if key not in held]
        if missing:
            from kernelforge.compiler.compiling import compile_objects, open_compiler

            with open_compiler(self.jobs, self.cluster, self.progress) as compiler:
                held |= compile_objects(self.cache, missing, compiler, self.progress)
        self._compiled.update(item.key for item in missing)
        self._in_objects.update((key, _fingerprints_in(item)) for key, item in held.items())
        return held

    def link(self, plans: Sequence[LinkPlan]) -> list[bytes]:
        """Compile the objects that the cache lacks, and link each library."""
        self.cache.prepare()
        held = self._objects(item for plan in plans for item in plan.objects)
        members = [[held[item.key] for item in plan.objects] for plan in plans]
        units = dict.fromkeys(chain(*map(host_units, (plan.target for plan in plans), members)))
        binaries, pool = [], ThreadPoolExecutor(self.jobs if self.jobs and not self.cluster else usable_cores())
        try:
            with self.progress.task("linking", len(plans)) as advance:
                # These are queued first, so a link never waits for one that has no thread.
                compiling = {unit: pool.submit(compile_unit, unit) for unit in units}
                for binary in pool.map(partial(link, compiled=lambda unit: compiling[unit].result()), plans, members):
                    binaries.append(binary)
                    advance()
        finally:
            pool.shutdown(cancel_futures=True)
        return binaries

    def libraries(self, contents: Mapping[Slot, Iterable[Served]], known: Iterable[Library] = ()) -> list[Library]:
        """Store a library for each slot. One of the known ones is reused if it has the same key and is whole."""
        drafts = [draft_library(slot, served) for slot, served in contents.items()]
        keys = {library.key for _, library in drafts}
        linked = {library.key: library for library in known if library.key in keys and self.cache.has_library(library)}
        for plan, _ in drafts:
            self._used.update((item.key, len(item.kernels)) for item in plan.objects)

        fresh = [(plan, library) for plan, library in drafts if library.key not in linked]
        for (_, library), binary in zip(fresh, self.link([plan for plan, _ in fresh]), strict=True):
            linked[library.key] = library._replace(
                checksum=checksum(binary),
                glibc=host.glibc_needed(binary),
                fingerprints={key: self._in_objects[key] for key in library.objects},
            )
            self.cache.write_library(linked[library.key], binary)
        pairs = [(draft, linked[draft.key]) for _, draft in drafts]
        return [
            draft._replace(checksum=made.checksum, glibc=made.glibc, fingerprints=made.fingerprints)
            for draft, made in pairs
        ]

    def recorded(self, work: Sequence[tuple[Spec, Target]], known: Iterable[Library]) -> list[Library]:
        """Store the libraries of the recordings among the specs."""
        groups = [group for spec, target in work if spec.recording for group in plan_groups(spec.recording, target)]
        by_key = {library.key: library for library in known}
        reused = [reuse(self.cache, group, by_key) for group in groups]
        made: list[Library] = []
        if missing := [group for group, library in zip(groups, reused, strict=True) if library is None]:
            from kernelforge.compiler.compiling import open_compiler

            self._compiled.update(group.key for group in missing if not self.cache.read_object(group.object_key))
            with open_compiler(self.jobs, self.cluster, self.progress) as compiler:
                made = make_libraries(self.cache, missing, compiler, self.progress)
        libraries = [*filter(None, reused), *made]
        self._used.update((each.key, len({listing.kernel for listing in each.programs} - {None})) for each in libraries)
        return libraries

    def build(
        self, work: Sequence[tuple[Spec, Target]], drop: Iterable[tuple[str, str]] = (), plugins: Sequence[Op] = ()
    ) -> Built:
        """`drop` has the name of a spec and of a target for each spec to remove. Other specs may need `plugins`."""
        self.cache.prepare()
        tuning.salvage(self.cache.tuning, self.progress)
        planned = self.plan(work, compiles=True)
        plugins = [*plugins, *ops_of(spec for spec, _ in work).values()]
        if work and not planned and not any(spec.recording for spec, _ in work):
            raise BuildError("there is nothing to build; name a target that these ops have kernels for with --target")
        replaced = {*drop, *((spec.name, target.name) for spec, target in work)}
        made: list[Library] = []
        recorded: list[Library] = []
        dropped: dict[tuple[str, Served], None] = {}
        vanished = 0
        while True:
            number, base, is_current = self._base()
            sound = [library for library in base.libraries if not self._discard_damaged_objects(library)]
            contents, kept, gone = merge(self.cache, base.libraries, planned, replaced, plugins)
            dropped |= dict.fromkeys(gone)
            made = self.libraries(self.review(contents, replaced, compiles=True), [*sound, *made])
            recorded = self.recorded(work, [*sound, *recorded])
            release = self.cache.write_release([*kept, *made, *recorded])
            try:
                if (is_current and release.id == base.id) or history.publish(self.cache, release, number + 1):
                    break
            except DamagedError:
                # `gc` has taken a file that was to be reused. If that goes on, the disk is at fault.
                if (vanished := vanished + 1) > _MOST_VANISHED:
                    raise
        compiled = sum(count for key, count in self._used.items() if key in self._compiled)
        return Built(release, planned, list(dropped), compiled, sum(self._used.values()) - compiled, recorded)

    def _base(self) -> tuple[int, Release, bool]:
        """The highest generation, the newest whole release, and whether that is the current one."""
        numbers = self.cache.generations()
        for number in numbers:
            try:
                if damage := history.mend(self.cache, number):
                    self.progress.notice(f"{damage.summary}; restored it from its spare copy")
                return numbers[0], self.cache.release_at(number), number == numbers[0]
            except DamagedError as lost:
                # Another build has moved on from this generation, and `gc` has removed it.
                if self.cache.highest() != numbers[0]:
                    return self._base()
                advice = "starting from the release before, so build again any spec that only it held"
                self.progress.notice(f"{lost.summary}, and it has no spare copy; {advice}")
        return max(numbers, default=0), NO_RELEASE, False

    def _discard_damaged_objects(self, library: Library) -> list[Path]:
        """Returns those that it discarded. A missing one is no fault, since `pull` brings none."""
        paths = {key: self.cache.object_path(key) for key in library.objects}
        damaged = [path for key, path in paths.items() if os.path.isfile(path) and not self.cache.read_object(key)]
        for path in damaged:
            self.progress.notice(f"{path} is damaged; discarding it")
            with contextlib.suppress(OSError):
                path.unlink()
        return damaged
