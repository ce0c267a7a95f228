"""Adding the tuning records of other machines' folders to a cache."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from kernelforge.errors import CacheError, printable
from kernelforge.progress import Progress
from kernelforge.store import documents, tuning
from kernelforge.store.cache import Cache


class Imported(NamedTuple):
    """Counts of records."""

    read: int
    taken: int


def import_records(cache: Cache, sources: Iterable[Path], progress: Progress) -> Imported:
    """Every source is read first, so a bad one changes nothing."""
    found = [records for source in sources for records in _records_in(source)]
    cache.prepare()
    tuning.salvage(cache.tuning, progress)
    taken = sum(tuning.merge_records(cache.tuning, records) for records in found)
    return Imported(sum(map(len, found)), taken)


def _records_in(source: Path) -> list[list[tuning.Record]]:
    """Those of each file of a cache, of its tuning folder, or of one GPU's folder in that."""
    paths = tuning.record_files(source / "tuning")
    if not (paths or (source / documents.FORMAT_FILE).exists()):
        paths = tuning.record_files(source) or tuning.record_files(source, depth=1)
    if not paths:
        raise CacheError(f"{printable(str(source))} holds no tuning records")
    return [records for path in paths if (records := tuning.read_file(path))]
