"""A tuning run. Stations measure the families that are ready while others compile. Each record is saved at once."""

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple, cast

from kernelforge.compiler.build import Builder
from kernelforge.compiler.candidates import Candidates, families, find_candidates, make_candidates, missing_tool
from kernelforge.compiler.choose import Chooser
from kernelforge.compiler.compiling import Compiler, open_compiler
from kernelforge.compiler.digest import digest
from kernelforge.errors import BuildError, KernelForgeError
from kernelforge.frontend.loader import Parcel
from kernelforge.keys import Config, Key
from kernelforge.spec import Spec, ops_of
from kernelforge.store import files
from kernelforge.store.tuning import Record, salvage, write_records
from kernelforge.tuner.jobs import Job, Machine
from kernelforge.tuner.points import Point, find_points, with_earlier
from kernelforge.tuner.worker_devices import Site, Station
from kernelforge.workers.process import WorkerGoneError


class Outcome(NamedTuple):
    record: Record
    #: False where the cache already had a record of this kernel source on this model.
    measured: bool


class Tuned(NamedTuple):
    outcomes: list[Outcome]
    #: How many points the time ran out for.
    left: int
    #: Why each point that has no right config has none.
    failures: list[str]


class Search:
    """It uses the site's stations up."""

    def __init__(self, builder: Builder, specs: Sequence[Spec], site: Site, *, timeout: float | None = None) -> None:
        self._builder, self._cache, self._site, self._timeout = builder, builder.cache, site, timeout
        self._model, self._target, _ = site.machine
        self._cache.prepare()
        salvage(self._cache.tuning, builder.progress)
        self._points, self._families = find_points(specs, self._target), families(specs, self._target)
        self._choosers = {
            name: Chooser(self._cache, op, self._target, [self._model]) for name, op in ops_of(specs).items()
        }
        #: For each family, the configs that took a worker down. They are not run again at its other points.
        self._fatal: dict[Key, dict[Config, str]] = {key: {} for key in self._families}
        self._ready: queue.SimpleQueue[tuple[Point, Candidates] | None] = queue.SimpleQueue()
        #: A point with its record or its error, or else an error that ends the run, or a station's last words.
        self._done: queue.SimpleQueue[tuple[Point | None, Record | BaseException]] = queue.SimpleQueue()

    def run(self, *, force: bool = False, deadline: float | None = None) -> Tuned:
        """`deadline` is a time of `time.monotonic`."""
        marker = self._cache.candidates_path(digest("forced", self._model, [point.key for point in self._points]))
        outdone = self._outdone(marker) if force else {}
        outcomes, pending, failures = {}, [], []
        for point in self._points:
            record = self._earlier(point)
            is_outdone = record and outdone.get(digest(point.key)) == record.revision
            if record and not is_outdone and point.is_answered_by(record, self._choosers[point.key.op].source):
                outcomes[point.key] = Outcome(record, False)
            else:
                pending.append(point)
        with contextlib.closing(self._measure(pending, force, deadline)) as results:
            for point, result in results:
                if isinstance(result, Record):
                    outcomes[point.key] = Outcome(write_records(self._cache.tuning, [result])[0], True)
                else:
                    failures.append(str(result))
        left = len(self._points) - len(outcomes) - len(failures)
        if force and not left:
            marker.unlink(missing_ok=True)
        for point in (point for point in self._points if point.key in outcomes):
            if unserved := point.unserved(record := outcomes[point.key].record):
                reasons = "".join(f"\n  {config}: {record.rejected.get(config)}" for config in unserved)
                failures.append(f"no config computes {point.key.op} {point.key} correctly:{reasons}")
        return Tuned([outcomes[key] for key in sorted(outcomes)], left, failures)

    def _outdone(self, marker: Path) -> dict[str, int]:
        """The revisions that a forced run is to replace. It notes them when it begins, so that it too can resume."""
        try:
            revisions = files.decode(marker, files.read_sealed(marker))
            self._builder.progress.notice("going on with an unfinished --force run")
        except files.DamagedError:
            revisions = {digest(each.key): each.revision for each in filter(None, map(self._earlier, self._points))}
            files.write_sealed(marker, files.encode(revisions))
        return revisions

    def _earlier(self, point: Point) -> Record | None:
        return self._choosers[point.key.op].own.get((self._model, point.key))

    def _measure(
        self, points: Sequence[Point], force: bool, deadline: float | None
    ) -> Generator[tuple[Point, Record | BaseException], None, None]:
        builder, stations = self._builder, self._site.stations
        threads = [threading.Thread(target=self._serve, args=(station,), daemon=True) for station in stations]
        with (
            open_compiler(builder.jobs, builder.cluster, builder.progress, in_background=True) as compiler,
            builder.progress.task("tuning", len(points)) as advance,
        ):
            self._supply(points, compiler, force)
            for thread in threads:
                thread.start()
            try:
                left, serving = len(points), len(stations)
                while left:
                    try:
                        point, result = self._done.get(timeout=deadline and max(deadline - time.monotonic(), 0))
                    except queue.Empty:
                        return
                    if point:
                        yield point, result
                        advance()
                        left -= 1
                    elif not isinstance(result, _StationLostError) or not (serving := serving - 1):
                        raise cast(BaseException, result)
                    else:
                        builder.progress.notice(f"{result}; going on with the other devices")
            finally:
                for station in stations:
                    station.close()
                    self._ready.put(None)
                for thread in threads:
                    thread.join()

    def _supply(self, points: Sequence[Point], compiler: Compiler, force: bool) -> None:
        """Queue each point once its family's candidates are there."""
        waiting: dict[Key, list[Point]] = {}
        for point in points:
            waiting.setdefault(point.op.signature.family(point.key), []).append(point)

        def deliver(key: Key, made: Future[Candidates]) -> None:
            if made.cancelled():
                return
            if error := made.exception():
                self._done.put((None, error))
            else:
                for point in waiting[key]:
                    self._ready.put((point, made.result()))

        lack = missing_tool(self._target) if waiting else None
        for key, members in waiting.items():
            found = find_candidates(self._cache, self._families[key], any_tools=bool(lack))
            if found and (lack or not (force and found.failures)):
                for point in members:
                    self._ready.put((point, found))
            elif lack:
                raise BuildError(
                    f"the cache has no candidates for {key.op} {key}; make them with `kernelforge build --candidates"
                    f" --target {self._target.name}` on a machine with the compiler. Here, {lack}"
                )
            else:
                making = compiler.start(make_candidates, self._cache, self._families[key], compiler)
                making.add_done_callback(functools.partial(deliver, key))

    def _serve(self, station: Station) -> None:
        item = None
        try:
            if (machine := station.describe(self._target)).model != self._model:
                station.close()
                raise WorkerGoneError(f"a device is {machine.model}, not {self._model}")
            while item := self._ready.get():
                try:
                    self._done.put((item[0], self._record(station, machine, *item)))
                except WorkerGoneError:
                    raise
                except KernelForgeError as error:
                    self._done.put((item[0], error))
        except KernelForgeError as error:
            if item:
                self._ready.put(item)
            self._done.put((None, _StationLostError(str(error))))
        except BaseException as error:
            self._done.put((None, error))

    def _record(self, station: Station, machine: Machine, point: Point, library: Candidates) -> Record:
        op, key, chooser = point.op, point.key, self._choosers[point.key.op]
        uncompiled = {config: library.failures[config] for config in point.configs if config in library.failures}
        job = Job(
            op=Parcel.of(op),
            target=self._target,
            key=key,
            ends=tuple(sorted({key, *point.low_ends})),
            library=library,
            configs=tuple(config for config in point.configs if config not in uncompiled),
            classes=tuple(sorted(point.allowed)),
            holder=chooser.holder(key),
            timeout=self._timeout,
        )
        timings, rejected = station.measure(job, self._fatal[op.signature.family(key)])
        record = Record(
            gpu=self._model,
            target=self._target.name,
            key=key,
            strategies=tuple(sorted(point.searched)),
            timings=timings,
            source=chooser.source,
            versions={**library.versions, "torch": machine.torch},
            measured_at=int(time.time()),
            rejected=uncompiled | rejected,
            searched=point.searched,
        )
        return with_earlier(record, self._earlier(point))


class _StationLostError(BuildError):
    pass
