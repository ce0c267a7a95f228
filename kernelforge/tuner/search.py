"""A tuning run. Devices measure the families that are ready while others compile. Each record is saved at once."""

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple, cast

from kernelforge.compiler.build import Builder
from kernelforge.compiler.candidates import Candidates, families, find_candidates, make_candidates, missing_tool
from kernelforge.compiler.choose import Chooser
from kernelforge.compiler.compiling import Compiler, open_compiler
from kernelforge.compiler.digest import digest
from kernelforge.compiler.objects import kernel_source
from kernelforge.errors import BuildError, KernelForgeError
from kernelforge.frontend.loader import Parcel
from kernelforge.keys import Config, Key
from kernelforge.spec import Spec, ops_of
from kernelforge.store import files
from kernelforge.store.tuning import Record, merge_records, salvage, write_records
from kernelforge.tuner.jobs import Job, Machine
from kernelforge.tuner.points import Point, find_points, with_earlier
from kernelforge.tuner.worker_devices import Devices, DeviceWorker
from kernelforge.workers.process import WorkerGoneError


class Outcome(NamedTuple):
    record: Record
    #: False where the cache already had a record of these kernels on this model.
    measured: bool


class Tuned(NamedTuple):
    outcomes: list[Outcome]
    #: How many points the time ran out for.
    left: int
    #: Why each point that has no right config has none.
    failures: list[str]


class Search:
    """It uses the devices' workers up."""

    def __init__(
        self, builder: Builder, specs: Sequence[Spec], devices: Devices, *, timeout: float | None = None
    ) -> None:
        self._builder, self._cache, self._devices, self._timeout = builder, builder.cache, devices, timeout
        self._model, self._target, _ = devices.machine
        self._cache.prepare()
        salvage(self._cache.tuning, builder.progress)
        self._points, self._families = find_points(specs, self._target), families(specs, self._target)
        self._choosers = {
            name: Chooser(self._cache, op, self._target, [self._model]) for name, op in ops_of(specs).items()
        }
        #: For each family, the configs that took a worker down. They are not run again at its other points.
        self._fatal: dict[Key, dict[Config, str]] = {key: {} for key in self._families}
        #: The records that would spare their points a measurement, if they turn out to be of today's kernels.
        self._standing: dict[Key, Record] = {}
        self._ready: queue.SimpleQueue[tuple[Point, Candidates] | None] = queue.SimpleQueue()
        #: A point with its outcome or its error, or else an error that ends the run, or a device's last words.
        self._done: queue.SimpleQueue[tuple[Point | None, Outcome | BaseException]] = queue.SimpleQueue()

    def run(self, *, force: bool = False, deadline: float | None = None) -> Tuned:
        """`deadline` is a time of `time.monotonic`."""
        marker = self._cache.candidates_path(digest("forced", self._model, [point.key for point in self._points]))
        outdone = self._outdone(marker) if force else {}
        outcomes, pending, failures = {}, [], []
        for point in self._points:
            record = self._earlier(point)
            if record and outdone.get(digest(point.key)) != record.revision:
                self._standing[point.key] = record
            if point.key in self._standing and point.is_answered_by(self._standing[point.key]):
                outcomes[point.key] = Outcome(self._standing[point.key], False)
            else:
                pending.append(point)
        with contextlib.closing(self._measure(pending, force, deadline)) as results:
            for point, result in results:
                if not isinstance(result, Outcome):
                    failures.append(str(result))
                elif result.measured:
                    outcomes[point.key] = Outcome(write_records(self._cache.tuning, [result.record])[0], True)
                else:
                    outcomes[point.key] = result
        outcomes |= self._add_fingerprints(outcomes)
        left = len(self._points) - len(outcomes) - len(failures)
        if force and not left:
            marker.unlink(missing_ok=True)
        for point in (point for point in self._points if point.key in outcomes):
            if unserved := point.unserved(record := outcomes[point.key].record):
                reasons = "".join(f"\n  {config}: {record.rejected.get(config)}" for config in unserved)
                failures.append(f"no config computes {point.key.op} {point.key} correctly:{reasons}")
        return Tuned([outcomes[key] for key in sorted(outcomes)], left, failures)

    def _add_fingerprints(self, outcomes: Mapping[Key, Outcome]) -> dict[Key, Outcome]:
        """Give them to current records that have none, where their candidates are at hand. Returns those."""
        stamped, found = {}, functools.cache(lambda family: find_candidates(self._cache, family, any_tools=True))
        for point in (point for point in self._points if point.key in outcomes):
            record = outcomes[point.key].record
            if record.fingerprints or set(record.strategies) != point.searched.keys():
                continue
            library = found(self._families[point.op.signature.family(point.key)])
            if library and library.versions["tilelang"] == record.versions.get("tilelang"):
                stamped[point.key] = Outcome(point.stamped(record, library.fingerprints), False)
                merge_records(self._cache.tuning, [stamped[point.key].record])
        return stamped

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
    ) -> Generator[tuple[Point, Outcome | BaseException], None, None]:
        builder, workers = self._builder, self._devices.workers
        threads = [threading.Thread(target=self._serve, args=(worker,), daemon=True) for worker in workers]
        with (
            open_compiler(builder.jobs, builder.cluster, builder.progress, in_background=True) as compiler,
            builder.progress.task("tuning", len(points)) as advance,
        ):
            self._supply(points, compiler, force)
            for thread in threads:
                thread.start()
            try:
                left, serving = len(points), len(workers)
                while left:
                    seconds = None if deadline is None else max(deadline - time.monotonic(), 0)
                    try:
                        point, result = self._done.get(timeout=seconds)
                    except queue.Empty:
                        return
                    if point:
                        yield point, result
                        advance()
                        left -= 1
                    elif isinstance(result, _DeviceLostError) and serving > 1:
                        serving -= 1
                        builder.progress.notice(f"{result}; going on with the other devices")
                    else:
                        raise cast(BaseException, result)
            finally:
                for worker in workers:
                    worker.close()
                    self._ready.put(None)
                for thread in threads:
                    thread.join()

    def _supply(self, points: Sequence[Point], compiler: Compiler, force: bool) -> None:
        """Queue each point once its family's candidates are there, unless those show that its record holds."""
        waiting: dict[Key, list[Point]] = {}
        for point in points:
            waiting.setdefault(point.op.signature.family(point.key), []).append(point)

        def offer(key: Key, library: Candidates) -> None:
            for point in waiting[key]:
                record = self._standing.get(point.key)
                if record and point.is_answered_by(record, library.fingerprints):
                    self._done.put((point, Outcome(record, False)))
                else:
                    self._ready.put((point, library))

        def deliver(key: Key, made: Future[Candidates]) -> None:
            if made.cancelled():
                return
            if error := made.exception():
                self._done.put((None, error))
            else:
                offer(key, made.result())

        lack = missing_tool(self._target) if waiting else None
        for key in waiting:
            found = find_candidates(self._cache, self._families[key], any_tools=bool(lack))
            if found and (lack or not (force and found.failures)):
                offer(key, found)
            elif lack:
                raise BuildError(
                    f"the cache has no candidates for {key.op} {key}; make them with `kernelforge build --candidates"
                    f" --target {self._target.name}` on a machine with the compiler. Here, {lack}"
                )
            else:
                making = compiler.start(make_candidates, self._cache, self._families[key], compiler)
                making.add_done_callback(functools.partial(deliver, key))

    def _serve(self, worker: DeviceWorker) -> None:
        item = None
        try:
            if (machine := worker.describe(self._target)).model != self._model:
                worker.close()
                raise WorkerGoneError(f"a device is {machine.model}, not {self._model}")
            while item := self._ready.get():
                point, library = item
                try:
                    self._done.put((point, Outcome(self._record(worker, machine, point, library), True)))
                except WorkerGoneError:
                    raise
                except KernelForgeError as error:
                    self._done.put((point, error))
        except KernelForgeError as error:
            if item:
                self._ready.put(item)
            self._done.put((None, _DeviceLostError(str(error))))
        except BaseException as error:
            self._done.put((None, error))

    def _record(self, worker: DeviceWorker, machine: Machine, point: Point, library: Candidates) -> Record:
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
        timings, rejected = worker.measure(job, self._fatal[op.signature.family(key)])
        record = Record(
            gpu=self._model,
            target=self._target.name,
            key=key,
            strategies=tuple(sorted(point.searched)),
            timings=timings,
            source=kernel_source(op),
            versions={**library.versions, "torch": machine.torch},
            measured_at=int(time.time()),
            rejected=uncompiled | rejected,
        )
        return with_earlier(op, point.stamped(record, library.fingerprints), self._earlier(point))


class _DeviceLostError(BuildError):
    pass
