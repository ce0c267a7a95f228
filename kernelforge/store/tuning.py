"""Tuning records: one sorted JSON file for each GPU model and op, with a record on each line."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from kernelforge.errors import CacheError
from kernelforge.keys import Config, Json, Key
from kernelforge.store import files
from kernelforge.store.cache import check_format

FORMAT = 1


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
    #: A digest of the kernel source that was measured.
    source: str
    versions: dict[str, str]
    #: Counts the times that this key was tuned, so that the later record wins a merge.
    revision: int = 1

    def to_json(self) -> Json:
        timings = [{**t.config.to_json(), "microseconds": t.microseconds, "error": t.error} for t in self.timings]
        rest = {"source": self.source, "versions": self.versions, "revision": self.revision}
        return {**self.key.to_json(), "strategies": self.strategies, "timings": timings, **rest}

    @staticmethod
    def from_json(gpu: str, target: str, data: Json) -> "Record":
        timings = tuple(Timing(Config.from_json(t), float(t["microseconds"]), t["error"]) for t in data["timings"])
        key = Key.from_json(data)
        if not all(isinstance(size, int) for _, size in key.dims):
            raise ValueError("a dimension is not an integer")
        tried = tuple(data["strategies"])
        return Record(gpu, target, key, tried, timings, data["source"], data["versions"], int(data["revision"]))


def slug(gpu: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", gpu.lower()).strip("-")


def read_records(root: Path, op: str) -> list[Record]:
    """An op's records on every GPU model."""
    folders = sorted(path for path in root.glob("*") if path.is_dir())
    return [record for folder in folders for record in _read_folder(folder, op)]


def write_records(root: Path, records: Iterable[Record]) -> None:
    """Add records of one op and GPU model, keeping all others, also those that another process adds meanwhile.

    A writer claims the file by renaming it, merges, and creates it again exclusively. Readers also read
    claimed files, so nothing is hidden while that goes on, or lost if the writer dies.
    """
    records = list(records)
    folder, op = root / slug(records[0].gpu), records[0].key.op
    known = {record.key: record.revision for record in _read_folder(folder, op)}
    records = [record._replace(revision=known.get(record.key, 0) + 1) for record in records]
    path, done = folder / f"{op}.json", False
    while not done:
        try:
            path.rename(folder / f"{op}.json.{os.urandom(8).hex()}")
        except FileNotFoundError:
            pass
        except OSError as error:
            raise CacheError(f"cannot write {path}: {error.strerror}") from None
        claimed = [other for other in _files(folder, op) if other != path]
        records = _latest([*records, *(record for other in claimed for record in _read_file(other) or ())])
        done = files.create(path, _encode(records))
    for other in claimed:
        other.unlink(missing_ok=True)


def _latest(records: Iterable[Record]) -> list[Record]:
    by_key = {record.key: record for record in sorted(records, key=lambda record: (record.revision, record.timings))}
    return [by_key[key] for key in sorted(by_key)]


def _encode(records: list[Record]) -> bytes:
    head = json.dumps({"format": FORMAT, "gpu": records[0].gpu, "target": records[0].target})[:-1]
    lines = ",\n".join(json.dumps(record.to_json()) for record in records)
    return f'{head}, "records": [\n{lines}\n]}}\n'.encode()


def _files(folder: Path, op: str) -> list[Path]:
    """An op's file, and those that writers have claimed."""
    return sorted(path for path in folder.glob("*") if re.fullmatch(rf"{op}\.json(\.[0-9a-f]{{16}})?", path.name))


def _read_folder(folder: Path, op: str) -> list[Record]:
    while True:
        found = [_read_file(path) for path in _files(folder, op)]
        if None not in found:
            return _latest(record for records in found for record in records or ())


def _read_file(path: Path) -> list[Record] | None:
    """None means that a writer has just moved the file."""
    try:
        document = json.loads(path.read_bytes())
        check_format(path, document, FORMAT)
        return [Record.from_json(document["gpu"], document["target"], data) for data in document["records"]]
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not path.is_symlink():
            return None
        raise CacheError(f"cannot read {path}: {error.strerror}") from None
    except (files.DamagedError, AttributeError, KeyError, TypeError, ValueError):
        raise CacheError(f"{path} is damaged: it is not a file of tuning records; restore it, or delete it") from None
