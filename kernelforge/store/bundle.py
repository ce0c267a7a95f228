"""A bundle: one release, with only the files that a server reads."""

import os
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from kernelforge.errors import CacheError, printable
from kernelforge.store import documents, files
from kernelforge.store.cache import Cache
from kernelforge.store.documents import Generation
from kernelforge.store.release import Release


class Bundle(NamedTuple):
    release: Release
    #: Its libraries and its manifest, by their paths within a cache.
    parts: Mapping[str, bytes]

    @property
    def contents(self) -> dict[str, bytes]:
        """Those, and the files that make a cache of them."""
        generation = {documents.generation_file(1): Generation(self.release.id).to_bytes()}
        return {**self.parts, **generation, documents.FORMAT_FILE: documents.format_document()}


def make_bundle(cache: Cache, release_id: str | None, targets: Collection[str] = ()) -> Bundle:
    """With `targets`, it has only those, and so may be a release of its own."""
    release, binaries = cache.snapshot(release_id)
    built = release.targets
    if absent := sorted(set(targets).difference(built)):
        raise CacheError(f"release {release.id} was built for {', '.join(built) or 'nothing'}, not for {absent[0]}")
    if targets and set(built) != set(targets):
        release, manifest = documents.write_manifest(each for each in release.libraries if each.target in targets)
    else:
        manifest = cache.read_manifest(release.id)
    parts = {documents.library_file(library): binaries[library.checksum] for library in release.libraries}
    return Bundle(release, parts | {documents.manifest_file(release.id): manifest})


def _holds(folder: Path, contents: Mapping[str, bytes]) -> bool:
    found = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()}
    return found == contents.keys() and all(files.read(folder / name) == data for name, data in contents.items())


def write_folder(bundle: Bundle, folder: Path) -> None:
    """The folder appears whole or not at all. Anyone may read it, and nobody write to it."""
    folder = folder.resolve()
    if os.path.exists(folder) and (not folder.is_dir() or files.names_in(folder)):
        if folder.is_dir() and _holds(folder, bundle.contents):
            return
        raise CacheError(f"{printable(str(folder))} exists and is not empty; export to a new folder")
    # An existing folder may be a mount point or a shell's own, which cannot be replaced. Its generation goes in last.
    staged = (folder if folder.is_dir() else folder.parent) / files.unique_name(files.STAGING_PREFIX)
    try:
        for name, data in bundle.contents.items():
            files.write(staged / name, data)
        if staged.parent == folder:
            for name in sorted(files.names_in(staged), key=lambda name: name == "generations"):
                (staged / name).rename(folder / name)
            staged.rmdir()
        else:
            staged.rename(folder)
        for path in (*folder.rglob("*"), folder):
            path.chmod(0o555 if path.is_dir() else 0o444)
    except OSError as error:
        raise CacheError(f"cannot write {printable(str(folder))}: {error.strerror}") from None
    finally:
        shutil.rmtree(staged, ignore_errors=True)
