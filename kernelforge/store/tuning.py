"""Tuning records: one sorted JSON file for each GPU model and op, with a record on each line."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from kernelforge.errors import CacheError
from kernelforge.keys import Config, Json, Key
from kernelforge.progress import Progress
from kernelforge.store import files
from kernelforge.store.documents import check_format

#: Readers pass over keys that they do not know, so a new key needs no new format.
FORMAT = 1
#: An op's file, or one that a writer has claimed.
_FILE = re.compile(r"(\w+)\.json(\.[0-9a-f]{16})?")


class Timing(NamedTuple):
    config: Config
    microseconds: float
    #: The largest difference from the float64 reference, as a share of the tolerance.
    error: float


class Record(NamedTuple):
    gpu: str
    target: str
    key: Key
    #: The strategies that were tried.
    strategies: tuple[str, ...]
    #: The best config of each of those that had a correct one, winner first.
    timings: tuple[Timing, ...]
    #: A digest of the kernel source that was measured. It is empty where the strategies were of several sources.
    source: str
    versions: dict[str, str]
    #: Counts the times that this key was tuned.
    revision: int = 1
    #: In seconds since 1970. The later record wins a merge, and of two that do not say, the higher revision.
    measured_at: int = 0
    #: Why each config that was not timed was not.
    rejected: Mapping[Config, str] = MappingProxyType({})
    #: For each strategy, a digest of the configs that it had, and of a plugin's reference.
    searched: Mapping[str, str] = MappingProxyType({})
    #: The fingerprint of each config that is timed or rejected, by its name. Records of kernelforge 0.1 have none.
    fingerprints: Mapping[str, str] = MappingProxyType({})
    #: For each strategy, a digest of the fingerprints of all its configs.
    searched_code: Mapping[str, str] = MappingProxyType({})

    @property
    def point(self) -> Key:
        """What two records of the same measurement share, whatever the order of their dimensions.

        JSON gives the order of an object's keys no meaning, so a tool that saves a file again may change it.
        """
        return self.key._replace(dims=tuple(sorted(self.key.dims)))

    def in_order(self, dims: Sequence[str]) -> "Record | None":
        """With its dimensions in an op's order. None means that the op has other dimensions."""
        sizes = dict(self.key.dims)
        if sizes.keys() != set(dims):
            return None
        return self._replace(key=self.key._replace(dims=tuple((name, sizes[name]) for name in dims)))

    def to_json(self) -> Json:
        timings = [{**t.config.to_json(), "microseconds": t.microseconds, "error": t.error} for t in self.timings]
        rest = {"source": self.source, "versions": self.versions, "revision": self.revision}
        rejected = [{**config.to_json(), "reason": reason} for config, reason in sorted(self.rejected.items())]
        optional = {
            "measured_at": self.measured_at,
            "rejected": rejected,
            "searched": dict(sorted(self.searched.items())),
            "fingerprints": dict(sorted(self.fingerprints.items())),
            "searched_code": dict(sorted(self.searched_code.items())),
        }
        rest |= {name: value for name, value in optional.items() if value}
        return {**self.key.to_json(), "strategies": self.strategies, "timings": timings, **rest}

    @staticmethod
    def from_json(gpu: str, target: str, data: Json) -> "Record":
        timings = tuple(Timing(Config.from_json(t), float(t["microseconds"]), t["error"]) for t in data["timings"])
        key = Key.from_json(data)
        key = key._replace(options=tuple(sorted(key.options)))
        if not all(isinstance(size, int) for _, size in key.dims):
            raise ValueError("a dimension is not an integer")
        # These two name the record's file.
        if not (key.op.isidentifier() and slug(gpu)):
            raise ValueError("an op or a GPU has no plain name")
        return Record(
            gpu=gpu,
            target=target,
            key=key,
            strategies=tuple(data["strategies"]),
            timings=timings,
            source=data["source"],
            versions=dict(data["versions"]),
            revision=int(data["revision"]),
            measured_at=int(data.get("measured_at", 0)),
            rejected={Config.from_json(each): str(each["reason"]) for each in data.get("rejected", ())},
            searched=dict(data.get("searched", {})),
            fingerprints=dict(data.get("fingerprints", {})),
            searched_code=dict(data.get("searched_code", {})),
        )


def slug(gpu: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", gpu.lower()).strip("-")


def read_records(root: Path, op: str) -> list[Record]:
    """An op's records on every GPU model."""
    return [record for folder in _entries(root) for record in read_folder(folder, op)]


def write_records(root: Path, records: Iterable[Record]) -> list[Record]:
    """Add new measurements of one op on one GPU model. They replace those of the same keys, whatever the clock says."""
    records = list(records)
    known = {record.point: record for record in read_folder(root / slug(records[0].gpu), records[0].key.op)}

    def stamped(record: Record) -> Record:
        earlier = known.get(record.point, record._replace(revision=0))
        return record._replace(revision=earlier.revision + 1, measured_at=max(record.measured_at, earlier.measured_at))

    merge_records(root, written := list(map(stamped, records)))
    return written


def merge_records(root: Path, records: list[Record]) -> int:
    """Add records of one op and GPU model, keeping all others, also those that another process adds meanwhile.

    A writer claims the file by renaming it, merges, and creates it again exclusively. Readers also read
    claimed files, so nothing is hidden while that goes on, or lost if the writer dies. Returns how many were new.
    """
    folder, op = root / slug(records[0].gpu), records[0].key.op
    known = {record.point: record for record in read_folder(folder, op)}
    if not (new := sum(record != known.get(record.point) for record in latest([*records, *known.values()]))):
        return 0
    path, done = folder / f"{op}.json", False
    while not done:
        try:
            path.rename(folder / f"{op}.json.{os.urandom(8).hex()}")
        except FileNotFoundError:
            pass
        except OSError as error:
            raise CacheError(f"cannot write {path}: {error.strerror}") from None
        claimed = [other for other in _files(folder, op) if other != path]
        records = latest([*records, *(record for other in claimed for record in read_file(other) or ())])
        done = files.create(path, encode(records))
    for other in claimed:
        other.unlink(missing_ok=True)
    return new


def salvage(root: Path, progress: Progress) -> None:
    """Set each damaged file aside, keep the records on its whole lines, and say so."""
    for path in record_files(root):
        try:
            read_file(path)
        except files.DamagedError as damage:
            data, records = files.read(path), []
            head, *lines = data.splitlines() or [b""]
            for line in lines:
                with contextlib.suppress(files.DamagedError):
                    records += decode(path, head + line.rstrip(b", ") + b"]}")
            aside = path.with_name(f"{path.name}.damaged-{files.checksum(data)[:8]}")
            files.write(aside, data)
            if records:
                files.write(path, encode(latest(records)))
            else:
                path.unlink(missing_ok=True)
            progress.notice(f"{damage.summary}; kept {len(records):,} of its records, and a copy of it as {aside.name}")


def latest(records: Iterable[Record]) -> list[Record]:
    """One for each point, whatever their order. Of copies of one measurement, the last is kept."""

    def rank(record: Record) -> tuple[object, ...]:
        measurement = record.measured_at, record.revision, record.timings
        # An earlier kernelforge drops the fingerprints of a record that it copies.
        return measurement, sorted(record.fingerprints.items()), record.source, sorted(record.rejected.items())

    by_point = {record.point: record for record in sorted(records, key=rank)}
    return sorted(by_point.values(), key=lambda record: record.key)


def encode(records: list[Record]) -> bytes:
    head = json.dumps({"format": FORMAT, "gpu": records[0].gpu, "target": records[0].target}).removesuffix("}")
    lines = ",\n".join(json.dumps(record.to_json()) for record in records)
    return f'{head}, "records": [\n{lines}\n]}}\n'.encode()


def decode(where: object, data: bytes) -> list[Record]:
    document = files.decode(where, data)
    check_format(where, document, FORMAT)
    try:
        return [Record.from_json(document["gpu"], document["target"], each) for each in document["records"]]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise files.damaged(where, "it is not a file of tuning records") from None


def _entries(folder: Path) -> list[Path]:
    """Unlike a glob, this fails on a folder that cannot be read, so that its records are not silently left out."""
    # Only root may read the lost+found at the top of a volume.
    return sorted(folder / name for name in files.names_in(folder) if name != "lost+found")


def record_files(root: Path, depth: int = 2) -> list[Path]:
    paths = [root]
    for _ in range(depth):
        paths = [entry for folder in paths for entry in _entries(folder)]
    return [path for path in paths if _FILE.fullmatch(path.name)]


def _files(folder: Path, op: str) -> list[Path]:
    return [path for path in _entries(folder) if (found := _FILE.fullmatch(path.name)) and found[1] == op]


def read_folder(folder: Path, op: str) -> list[Record]:
    while True:
        found = [read_file(path) for path in _files(folder, op)]
        if None not in found:
            return latest(record for records in found for record in records or ())


def read_file(path: Path) -> list[Record] | None:
    """None means that a writer has just moved the file."""
    try:
        return decode(path, path.read_bytes())
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not path.is_symlink():
            return None
        raise CacheError(f"cannot read {path}: {error.strerror}") from None
