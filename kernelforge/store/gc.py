"""Removing what no kept release needs, beside running builds and servers, without a lock."""

import contextlib
import functools
import os
import re
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from kernelforge.errors import CacheError
from kernelforge.store import documents, files, gc_protection, history, release_signatures
from kernelforge.store.cache import Cache

#: No writer takes this long over one file, so an older staged one, claim or bin is a dead writer's.
_STAGING_SECONDS = 3600
#: Anything else in a cache's folders is not ours to remove. Generations go first, so that none outlives its files.
_OURS = {
    "generations": documents.GENERATION_FILE.pattern,
    "releases": rf"{documents.RELEASE_ID.pattern}\.json",
    release_signatures.FOLDER: release_signatures.FILE.pattern,
    "libraries": r"\w+-\w+-[0-9a-f]{16}\.so",
    "objects": r"[0-9a-f]{64}",
    "candidates": r"[0-9a-f]{64}",
}


class Collected(NamedTuple):
    #: The ids of the releases that stay, newest first.
    kept: list[str]
    #: With their sizes.
    removed: dict[Path, int]
    #: How many more files would go if they were older.
    spared: int


def _changed_since(path: Path, moment: float) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return path.lstat().st_mtime > moment
    return False


def _files_of(cache: Cache, release_id: str) -> set[Path]:
    paths = {cache.manifest_path(release_id)}
    with contextlib.suppress(files.DamagedError):
        for library in cache.read_release(release_id).libraries:
            paths |= {cache.library_path(library), *map(cache.object_path, library.objects)}
    return paths


def _needed(cache: Cache, keep: int, since: float, files_of: Callable[[str], set[Path]]) -> tuple[list[str], set[Path]]:
    """The releases to keep, and their files. One that was current after `since` may have a reader, and so stays."""
    # A publisher drops its claim once it has made its generation, so the claims are read first.
    needed, highest = gc_protection.claimed(cache.path), cache.highest()
    kept = dict.fromkeys([cache.current().id] if highest else [])
    was_current = True
    for number, generation in history.readable_generations(cache):
        if was_current or generation.release in kept or len(kept) < keep:
            kept[generation.release] = None
            needed |= {cache.generation_path(number, suffix) for suffix in ("json", "spare")}
        was_current = number > highest or _changed_since(cache.generation_path(number), since)
    # A recent manifest may be about to be published.
    recent = [path.stem for path in (cache.path / "releases").glob("*.json") if _changed_since(path, since)]
    return list(kept), needed.union(*map(files_of, (*kept, *recent)))


def _unneeded(cache: Cache, needed: Collection[Path], highest: int) -> Iterator[Path]:
    for folder, pattern in _OURS.items():
        # A spare goes before its generation, which would otherwise seem to be lost.
        for name in sorted(files.names_in(cache.path / folder), reverse=True):
            if not (named := re.fullmatch(pattern, name)):
                continue
            # A signature stays for as long as its manifest does.
            if folder == release_signatures.FOLDER and cache.manifest_path(named[1]) in needed:
                continue
            is_new = folder == "generations" and int(name.partition(".")[0]) >= highest
            if cache.path / folder / name not in needed and not is_new:
                yield cache.path / folder / name


def _leftovers(cache: Cache) -> Iterator[Path]:
    prefixes = files.STAGING_PREFIX, gc_protection.CLAIM_PREFIX, gc_protection.BIN_PREFIX
    for folder in (cache.path, *(cache.path / name for name in _OURS), *cache.tuning.glob("*/")):
        for name in files.names_in(folder):
            is_ours = any(files.is_unique_name(name, prefix) for prefix in prefixes)
            if is_ours and not _changed_since(folder / name, time.time() - _STAGING_SECONDS):
                yield folder / name


def _remove(path: Path, into: Path) -> None:
    if path.name.startswith(gc_protection.BIN_PREFIX):
        gc_protection.delete_bin(path)
    elif path.name.startswith(files.STAGING_PREFIX) and path.is_dir():
        shutil.rmtree(path)
    else:
        path.rename(into / "file").unlink(missing_ok=True)


def collect(cache: Cache, *, keep: int, min_age: float, dry_run: bool) -> Collected:
    """Keep the newest `keep` releases, and any file that changed in the last `min_age` seconds."""
    if cache.is_absent() and not os.path.exists(cache.format_path):
        raise CacheError(f"{cache.path} is not a cache")
    since = time.time() - min_age
    removed: dict[Path, int] = {}
    while True:
        with contextlib.nullcontext() if dry_run else gc_protection.new_bin(cache.path) as into:
            highest, files_of = cache.highest(), functools.cache(functools.partial(_files_of, cache))
            kept, needed = _needed(cache, keep, since, files_of)
            old = [path for path in _unneeded(cache, needed, highest) if not _changed_since(path, since)]
            _, needed_at_any_age = _needed(cache, keep, float("inf"), files_of)
            spared = len(set(_unneeded(cache, needed_at_any_age, highest)).difference(old))
            for path in (*old, *_leftovers(cache)):
                try:
                    size = path.lstat().st_size
                    if into:
                        _remove(path, into)
                    removed[path] = size
                except FileNotFoundError:
                    continue
                except OSError as error:
                    raise CacheError(f"cannot remove {path}: {error.strerror}") from None
            if not into or into.exists():
                return Collected(kept, removed, spared)
