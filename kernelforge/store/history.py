"""Adding to a cache's generations, reading them back, and mending one from its spare copy."""

import contextlib
from collections.abc import Iterator

from kernelforge.errors import CacheError
from kernelforge.progress import Progress
from kernelforge.store import files, gc_protection
from kernelforge.store.cache import Cache
from kernelforge.store.documents import Generation
from kernelforge.store.release import Release


def publish(cache: Cache, release: Release, number: int, restores: int | None = None) -> bool:
    """Make a stored release current as that generation, once all its checksums hold.

    False means that another writer came first, so the caller must look at the cache again.
    """
    generation = Generation.of(release, restores)
    needed = [cache.manifest_path(release.id), *map(cache.library_path, release.libraries)]
    with gc_protection.claim(cache.path, needed):
        manifest = _check(cache, release)
        cache.prepare(release)
        if cache.highest() >= number or not _create(cache, number, generation):
            return False
    # Where machines share a volume that is slow to show one another's changes, two may have created it.
    with contextlib.suppress(CacheError):
        if cache.generation(number) != generation:
            return False
    # The release is current by now, so a full disk must not make this seem to have failed.
    with contextlib.suppress(CacheError):
        _write_spare(cache, number, generation, manifest)
    # `gc` frees old numbers, so creating one does not prove that it is the highest.
    return cache.highest() == number


def _create(cache: Cache, number: int, generation: Generation) -> bool:
    try:
        return files.create(cache.generation_path(number), generation.to_bytes())
    except CacheError:
        # Syncing the folder comes last. Where only that failed, the release is being served.
        with contextlib.suppress(CacheError):
            if cache.generation(number) == generation:
                return True
        raise


def make_current(cache: Cache, release: Release, restores: int | None = None) -> None:
    """Publish a release whatever the current one holds, unless that is the same."""
    while True:
        highest = cache.highest()
        with contextlib.suppress(files.DamagedError):
            if cache.generation(highest).release == release.id:
                _check(cache, release)
                return
        if publish(cache, release, highest + 1, restores):
            return


def _check(cache: Cache, release: Release) -> bytes:
    """Raise for any damaged file of a release. Returns its manifest."""
    for library in release.libraries:
        cache.read_library(library)
    return cache.read_manifest(release.id)


def _write_spare(cache: Cache, number: int, generation: Generation, manifest: bytes) -> None:
    files.write_sealed(cache.generation_path(number, "spare"), generation.to_bytes() + manifest)


def mend(cache: Cache, number: int) -> files.DamagedError | None:
    """Make a generation, its manifest and their spare whole from one another. Returns the damage to the first two.

    Where both copies are damaged, that is raised.
    """
    path, spare = cache.generation_path(number, "spare"), None
    with contextlib.suppress(files.DamagedError):
        spare = files.read_sealed(path)
    try:
        generation = cache.generation(number)
        manifest = cache.read_manifest(generation.release)
    except files.DamagedError as damage:
        if spare is None:
            raise
        line, newline, manifest = spare.partition(b"\n")
        files.write(cache.manifest_path(Generation.from_bytes(path, line).release), manifest)
        files.write(cache.generation_path(number), line + newline)
        return damage
    if spare is None:
        # A read-only bundle has none, and needs none.
        with contextlib.suppress(CacheError):
            _write_spare(cache, number, generation, manifest)
    return None


def readable_generations(cache: Cache) -> Iterator[tuple[int, Generation]]:
    """Newest first."""
    for number in cache.generations():
        try:
            generation = cache.generation(number)
        except files.DamagedError:
            continue
        yield number, generation


def past_releases(cache: Cache, progress: Progress) -> Iterator[tuple[int, Release, float]]:
    """Each generation's number and release, and when it was written, newest first. A damaged one is a notice."""
    for number, generation in readable_generations(cache):
        try:
            release = cache.read_release(generation.release)
            written = cache.generation_path(number).stat().st_mtime
        except (files.DamagedError, FileNotFoundError) as damage:
            progress.notice(f"generation {number}: {damage}")
            continue
        yield number, release, written


def roll_back(cache: Cache, release_id: str | None) -> Release:
    """Make a release current again: by default, the one before. A second rollback goes on from the first."""
    cache.check_format()
    highest, history = cache.current_number(), dict(readable_generations(cache))
    places = {number: each.restores or number for number, each in history.items()}
    if release_id is None:
        current = history[highest].release if highest in history else None
        earlier = (n for n, each in history.items() if n < places.get(highest, highest) and each.release != current)
        if (number := next(earlier, None)) is None:
            raise CacheError(f"{cache.path} has no earlier release; `kernelforge ls --releases` lists those it has")
    else:
        number = next((number for number, each in history.items() if each.release == release_id), 0)
    try:
        if number:
            mend(cache, number)
        release = cache.release(release_id or history[number].release)
        make_current(cache, release, places.get(number))
    except files.DamagedError as damage:
        raise CacheError(f"cannot roll back, since {damage.summary}; the current release is unchanged") from None
    return release
