"""A build: merge specs into the current release, make the libraries that changed, and publish."""

import platform
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from kernelforge.compiler.choose import Chooser
from kernelforge.compiler.link import LinkPlan, link
from kernelforge.compiler.objects import compile_objects
from kernelforge.compiler.plan import by_priority, carry_over, plan_library, plan_request
from kernelforge.errors import BuildError
from kernelforge.ops import known_ops
from kernelforge.progress import SILENT, Progress
from kernelforge.spec import Spec
from kernelforge.store.cache import Cache
from kernelforge.store.files import DamagedError, checksum
from kernelforge.store.release import Library, Release, Served
from kernelforge.targets import TARGETS, Target

#: An op's name and a target's: each has one library in a release.
Slot = tuple[str, str]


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
        self, cache: Cache, *, models: Sequence[str] = (), jobs: int | None = None, progress: Progress = SILENT
    ) -> None:
        self.cache, self.models, self.progress = cache, models, progress
        self._jobs = jobs
        self._compiled: set[str] = set()
        self._used: dict[str, int] = {}

    def plan(self, work: Iterable[tuple[Spec, Target]]) -> dict[Slot, list[Served]]:
        planned: dict[Slot, list[Served]] = {}
        choosers: dict[Slot, Chooser] = {}
        for spec, target in work:
            for request in spec.requests:
                slot = request.variant.op, target.name
                if slot not in choosers:
                    choosers[slot] = Chooser(self.cache, known_ops()[slot[0]], target, self.models)
                planned.setdefault(slot, []).append(plan_request(spec.name, request, choosers[slot]))
        return planned

    def link(self, plans: Sequence[LinkPlan]) -> list[bytes]:
        """Compile the objects that the cache lacks, and link each library."""
        self.cache.prepare()
        wanted = {item.key: item for plan in plans for item in plan.objects}
        missing = [item for key, item in wanted.items() if self.cache.read_object(key) is None]
        compile_objects(self.cache, missing, self._jobs, self.progress)
        self._compiled.update(item.key for item in missing)
        binaries = []
        with self.progress.task("linking", len(plans)) as advance:
            for plan in plans:
                objects = [item for wanted in plan.objects if (item := self.cache.read_object(wanted.key))]
                if len(objects) != len(plan.objects):
                    raise BuildError(f"objects vanished from {self.cache.path} during the build; run it again")
                binaries.append(link(plan, objects))
                advance()
        return binaries

    def libraries(self, contents: Mapping[Slot, Iterable[Served]], known: Iterable[Library] = ()) -> list[Library]:
        """Store a library for each slot. One of the known ones is reused if it has the same key and is whole."""
        checksums = {library.key: library.checksum for library in known if self.cache.has_library(library)}
        plans = []
        for (name, target), items in contents.items():
            op, served = known_ops()[name], by_priority(items)
            plan = plan_library(op, TARGETS[target], served)
            plans.append((plan, Library(target, platform.machine(), plan.key(), "", op.signature, served)))
            self._used.update((item.key, len(item.kernels)) for item in plan.objects)

        fresh = [(plan, library) for plan, library in plans if library.key not in checksums]
        for (_, library), binary in zip(fresh, self.link([plan for plan, _ in fresh]), strict=True):
            checksums[library.key] = checksum(binary)
            self.cache.write_library(library._replace(checksum=checksums[library.key]), binary)
        return [library._replace(checksum=checksums[library.key]) for _, library in plans]

    def build(self, work: Sequence[tuple[Spec, Target]]) -> Built:
        self.cache.prepare()
        planned = self.plan(work)
        replaced = {(spec.name, target.name) for spec, target in work}
        made: list[Library] = []
        while True:
            generation, base, is_current = self._base()
            contents, kept, dropped = self._merge(base, planned, replaced)
            made = self.libraries(contents, [*base, *made])
            release = self.cache.write_release([*kept, *made])
            if (is_current and release.libraries == base) or self.cache.publish(release, generation + 1):
                compiled = sum(count for key, count in self._used.items() if key in self._compiled)
                return Built(release, planned, dropped, compiled, sum(self._used.values()) - compiled)

    def _base(self) -> tuple[int, tuple[Library, ...], bool]:
        """The highest generation, the libraries of the newest whole release, and whether that is the current one."""
        generations = self.cache.generations()
        highest = max(generations, default=0)
        for generation in generations:
            try:
                return highest, self.cache.release_at(generation).libraries, generation == highest
            except DamagedError as error:
                self.progress.notice(f"{error}, from the release before; build again any spec that only it held")
        return highest, (), False

    def _merge(
        self, base: Iterable[Library], planned: Mapping[Slot, Sequence[Served]], replaced: set[tuple[str, str]]
    ) -> tuple[dict[Slot, list[Served]], list[Library], list[tuple[str, Served]]]:
        """The contents of the libraries to make, the libraries that stay as they are, and the dropped variants."""
        contents = {slot: list(served) for slot, served in planned.items()}
        kept, dropped = [], []
        for library in base:
            slot = library.op, library.target
            others = [item for item in library.served if (item.spec, library.target) not in replaced]
            given = {(item.spec, item.variant) for item in (*others, *planned.get(slot, ()))}
            dropped += [(library.target, item) for item in library.served if (item.spec, item.variant) not in given]
            if slot not in planned and len(others) == len(library.served) and self.cache.has_library(library):
                kept.append(library)
            elif others:
                if library.op not in known_ops() or library.target not in TARGETS:
                    raise BuildError(f"cannot rebuild {library.filename}: this kernelforge lacks its op or its target")
                op, target = known_ops()[library.op], TARGETS[library.target]
                contents.setdefault(slot, []).extend(carry_over(op, target, item) for item in others)
        return contents, kept, dropped
