"""Checking every file that a cache's releases need, and whether it could take another release."""

import os
import shutil
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from kernelforge.errors import CacheError
from kernelforge.store import files, tuning
from kernelforge.store.cache import Cache
from kernelforge.store.release import Release

_Result = TypeVar("_Result")


class Findings(NamedTuple):
    release: Release | None
    #: Damage to the current release, to what builds on it, or to tuning records.
    problems: list[str]
    #: What harms neither serving nor building.
    notes: list[str]


def _attempt(found: list[str], read: Callable[..., _Result], *arguments: object) -> _Result | None:
    try:
        return read(*arguments)
    except CacheError as error:
        found.append(str(error))
        return None


def verify(cache: Cache) -> Findings:
    problems: list[str] = []
    notes: list[str] = []
    highest = cache.current_number()
    try:
        cache.check_format(required=True)
    except files.DamagedError as damage:
        problems.append(str(damage))

    release = _attempt(problems, cache.release_at, highest)
    libraries = release.libraries if release else ()
    for library in libraries:
        _attempt(problems, cache.read_library, library)
    objects = dict.fromkeys(cache.object_path(key) for library in libraries for key in library.objects)
    for path in (cache.generation_path(highest, "spare"), *objects):
        if os.path.lexists(path):
            _attempt(problems, files.read_sealed, path)
        elif os.path.isdir(cache.path / "objects"):
            notes.append(f"{path} is missing; no server needs it, and a build that does makes it again")
    for path in _attempt(problems, tuning.record_files, cache.tuning) or ():
        _attempt(problems, tuning.read_file, path)

    checked = {library.checksum for library in libraries}
    earlier = [number for number in cache.generations() if number < highest]
    for number in earlier:
        try:
            for library in cache.release_at(number).libraries:
                if library.checksum not in checked:
                    cache.read_library(library)
                    checked.add(library.checksum)
        except files.DamagedError as damage:
            notes.append(f"{damage.summary}, so `rollback` cannot return to generation {number}")
    return Findings(release, problems, notes)


def publishing_problem(cache: Cache) -> str | None:
    """Why a build could not publish to a cache, if it could not. This tries the same steps, and leaves nothing behind.

    A cache that does not exist yet is tried in the nearest folder above it.
    """
    nearest = next(path for path in (cache.path, *cache.path.parents) if os.path.lexists(path))
    trial = nearest / files.unique_name(files.STAGING_PREFIX)
    try:
        files.write(trial / "replaced", b"first")
        files.write(trial / "replaced", b"second")
        created = [files.create(trial / "created", data) for data in (b"first", b"second")]
        found = [files.read(trial / name) for name in ("replaced", "created")]
    except CacheError as error:
        # The trial's own file names would mean nothing to the reader.
        return f"cannot publish to {cache.path}: {str(error).rpartition(': ')[2]}"
    finally:
        shutil.rmtree(trial, ignore_errors=True)
    if (created, found) != ([True, False], [b"second", b"first"]):
        return f"cannot publish to {cache.path}: its volume does not show a file as soon as it is written"
    return None
