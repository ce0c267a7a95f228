"""Checking every file that a cache's releases need, and whether it could take another release."""

import os
import shutil
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from kernelforge.errors import CacheError
from kernelforge.store import files, release_signatures, tuning
from kernelforge.store.cache import Cache
from kernelforge.store.release import Release
from kernelforge.store.trust import Trust

_Result = TypeVar("_Result")


class Findings(NamedTuple):
    release: Release | None
    #: Damage to the current release, to what builds on it, or to tuning records.
    problems: list[str]
    #: What harms neither serving nor building.
    notes: list[str]
    #: For the id of each key that is said to have signed the release, the trusted key's file if that proves it.
    signers: dict[str, str | None]


def _attempt(found: list[str], read: Callable[..., _Result], *arguments: object) -> _Result | None:
    try:
        return read(*arguments)
    except CacheError as error:
        found.append(str(error))
        return None


def _signers(cache: Cache, release: Release, trust: Trust | None, notes: list[str]) -> dict[str, str | None]:
    manifest = cache.read_manifest(release.id)
    found = release_signatures.find(cache, manifest)
    notes += found.faults
    proven = {key.id: key.path for key in trust.check(cache, manifest, found)} if trust else {}
    return {each.signer: proven.get(each.signer) for each in found.signatures}


def verify(cache: Cache, trust: Trust | None = None) -> Findings:
    """A release that is not trusted is a problem, and is not returned."""
    problems: list[str] = []
    notes: list[str] = []
    highest = cache.current_number()
    try:
        cache.check_format(required=True)
    except files.DamagedError as damage:
        problems.append(str(damage))

    release = _attempt(problems, cache.release_at, highest, trust)
    signers = _attempt(problems, _signers, cache, release, trust, notes) if release else None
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
    return Findings(release, problems, notes, signers or {})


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
