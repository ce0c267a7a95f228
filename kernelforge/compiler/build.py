"""A build: merge specs into the current release, make the libraries that changed, and publish."""

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kernelforge.compiler.buckets import plan_request
from kernelforge.compiler.choose import Chooser
from kernelforge.compiler.link import LinkPlan, host_units, link
from kernelforge.compiler.merge import Slot, draft_library, merge
from kernelforge.compiler.toolchain import compile_unit
from kernelforge.errors import BuildError
from kernelforge.frontend.declaration import Op
from kernelforge.progress import SILENT, Progress
from kernelforge.spec import Spec, ops_of
from kernelforge.store import history, host, tuning
from kernelforge.store.cache import Cache
from kernelforge.store.files import DamagedError, checksum
from kernelforge.store.release import NO_RELEASE, Library, Release, Served
from kernelforge.targets import Target
from kernelforge.workers.limits import usable_cores

if TYPE_CHECKING:
    from kernelforge.workers.cluster import Cluster

_MOST_VANISHED = 20


class Built(NamedTuple):
    release: Release
    #: What the specs gave.
    planned: Mapping[Slot, Sequence[Served]]
    #: What specs of the same names gave before, and no longer do, by target.
    dropped: list[tuple[str, Served]]
    #: Counts of kernels.
    compiled: int
    reused: int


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

    def plan(self, work: Iterable[tuple[Spec, Target]]) -> dict[Slot, list[Served]]:
        planned: dict[Slot, list[Served]] = {}
        choosers: dict[Slot, Chooser] = {}
        for spec, target in work:
            ops = ops_of([spec])
            for request in spec.on(target, self.progress).requests:
                slot = ops[request.variant.op], target.name
                if slot not in choosers:
                    choosers[slot] = Chooser(self.cache, slot[0], target, self.models)
                planned.setdefault(slot, []).append(plan_request(spec.name, request, choosers[slot]))
        return planned

    def link(self, plans: Sequence[LinkPlan]) -> list[bytes]:
        """Compile the objects that the cache lacks, and link each library."""
        self.cache.prepare()
        wanted = {item.key: item for plan in plans for item in plan.objects}
        # Each is held from when it is first seen, since `gc` may remove one that no release needs yet.
        held = {key: found for key in wanted if (found := self.cache.read_object(key))}
        missing = [item for key, item in wanted.items() if key not in held]
        if missing:
            from kernelforge.compiler.compiling import compile_objects, open_compiler

            with open_compiler(self.jobs, self.cluster, self.progress) as compiler:
                held |= compile_objects(self.cache, missing, compiler, self.progress)
        self._compiled.update(item.key for item in missing)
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
            linked[library.key] = library._replace(checksum=checksum(binary), glibc=host.glibc_needed(binary))
            self.cache.write_library(linked[library.key], binary)
        return [each._replace(checksum=linked[each.key].checksum, glibc=linked[each.key].glibc) for _, each in drafts]

    def build(
        self, work: Sequence[tuple[Spec, Target]], drop: Iterable[tuple[str, str]] = (), plugins: Sequence[Op] = ()
    ) -> Built:
        """`drop` has the name of a spec and of a target for each spec to remove. Other specs may need `plugins`."""
        self.cache.prepare()
        tuning.salvage(self.cache.tuning, self.progress)
        planned, plugins = self.plan(work), [*plugins, *ops_of(spec for spec, _ in work).values()]
        if work and not planned:
            raise BuildError("there is nothing to build; name a target that these ops have kernels for with --target")
        replaced = {*drop, *((spec.name, target.name) for spec, target in work)}
        made: list[Library] = []
        dropped: dict[tuple[str, Served], None] = {}
        vanished = 0
        while True:
            number, base, is_current = self._base()
            sound = [library for library in base.libraries if not self._discard_damaged_objects(library)]
            contents, kept, gone = merge(self.cache, base.libraries, planned, replaced, plugins)
            dropped |= dict.fromkeys(gone)
            made = self.libraries(contents, [*sound, *made])
            release = self.cache.write_release([*kept, *made])
            try:
                if (is_current and release.id == base.id) or history.publish(self.cache, release, number + 1):
                    break
            except DamagedError:
                # `gc` has taken a file that was to be reused. If that goes on, the disk is at fault.
                if (vanished := vanished + 1) > _MOST_VANISHED:
                    raise
        compiled = sum(count for key, count in self._used.items() if key in self._compiled)
        return Built(release, planned, list(dropped), compiled, sum(self._used.values()) - compiled)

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
