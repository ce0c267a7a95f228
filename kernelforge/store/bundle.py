"""A bundle: one release, with only the files that a server reads."""

import contextlib
import os
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kernelforge.errors import CacheError, printable
from kernelforge.progress import SILENT, Progress
from kernelforge.store import documents, files, release_signatures
from kernelforge.store.cache import Cache
from kernelforge.store.documents import Generation
from kernelforge.store.release import Release

if TYPE_CHECKING:
    from kernelforge.store.key_files import PrivateKey


class Bundle(NamedTuple):
    release: Release
    #: Its libraries, its manifest and its signatures, by their paths within a cache.
    parts: Mapping[str, bytes]

    @property
    def signers(self) -> list[str]:
        """The ids of their keys."""
        names = (release_signatures.FILE.fullmatch(path.rpartition("/")[2]) for path in self.parts)
        return [named[2] for named in names if named]

    @property
    def contents(self) -> dict[str, bytes]:
        """Those, and the files that make a cache of them."""
        return {
            **self.parts,
            documents.generation_file(1): Generation.of(self.release).to_bytes(),
            documents.FORMAT_FILE: documents.format_document(self.release.format),
        }


def make_bundle(
    cache: Cache,
    release_id: str | None,
    targets: Collection[str] = (),
    keys: Collection["PrivateKey"] = (),
    progress: Progress = SILENT,
) -> Bundle:
    """It has the signatures that the release has in the cache, and one by each of `keys`.

    With `targets`, it has only those, and so may be a release of its own, which the earlier signatures do not cover.
    """
    release, binaries = cache.snapshot(release_id)
    built = release.targets
    if absent := sorted(set(targets).difference(built)):
        raise CacheError(f"release {release.id} was built for {', '.join(built) or 'nothing'}, not for {absent[0]}")
    manifest = cache.read_manifest(release.id)
    signatures, faults = release_signatures.find(cache, manifest)
    for fault in faults:
        progress.notice(f"{fault}; leaving it behind")
    if targets and set(built) != set(targets):
        if signatures and not keys:
            progress.notice(f"release {release.id} is signed, but a part of it is a new release; sign that with --sign")
        release, manifest = documents.write_manifest(each for each in release.libraries if each.target in targets)
        signatures = []
    signatures += [key.sign(manifest) for key in keys]
    parts = {documents.library_file(library): binaries[library.checksum] for library in release.libraries}
    parts[documents.manifest_file(release.id)] = manifest
    parts |= {each.file: each.to_bytes() for each in sorted(signatures, key=lambda each: each.signer)}
    return Bundle(release, parts)


def _is_staged(path: Path) -> bool:
    return files.is_unique_name(path.name, files.STAGING_PREFIX)


def _files_in(folder: Path) -> set[str]:
    """Without those that a killed export had staged."""
    tops = [folder / name for name in files.names_in(folder)]
    paths = [path for top in tops if not _is_staged(top) for path in (top, *top.rglob("*"))]
    return {path.relative_to(folder).as_posix() for path in paths if not (path.is_dir() or _is_staged(path))}


def _is_start_of(folder: Path, contents: Mapping[str, bytes]) -> bool:
    """Whether a folder holds nothing but some or all of a bundle's files."""
    tops = {name.partition("/")[0] for name in contents}
    return (
        folder.is_dir()
        and all(name in tops or _is_staged(folder / name) for name in files.names_in(folder))
        and all(name in contents and files.read(folder / name) == contents[name] for name in _files_in(folder))
    )


def _not_empty(folder: Path) -> CacheError:
    return CacheError(f"{printable(str(folder))} exists and is not empty; export to a new folder")


def _move_files(staged: Path, folder: Path, contents: Mapping[str, bytes]) -> None:
    """The generation goes in last, so the folder holds no release until it is whole."""
    generation = documents.generation_file(1)
    for name in sorted(contents.keys() - {generation}):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (staged / name).replace(folder / name)
    for path in filter(_is_staged, [*folder.glob("*"), *folder.glob("generations/*")]):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
    is_created = files.create(folder / generation, contents[generation])
    if not is_created and files.read(folder / generation) != contents[generation]:
        raise _not_empty(folder)


def _make_read_only(folder: Path) -> bool:
    """Returns whether that took effect. A volume that keeps no permissions either refuses or ignores it."""
    with contextlib.suppress(OSError):
        for path in (*folder.rglob("*"), folder):
            path.chmod(0o555 if path.is_dir() else 0o444)
    return not folder.stat().st_mode & 0o222


def write_folder(bundle: Bundle, folder: Path, progress: Progress = SILENT) -> None:
    """The release appears whole or not at all. Anyone may read it, and nobody write to it."""
    folder, contents = folder.resolve(), bundle.contents
    if os.path.exists(folder) and not _is_start_of(folder, contents):
        raise _not_empty(folder)
    if _files_in(folder) == contents.keys():
        return
    # An existing folder may be a mount point or a shell's own, which cannot be replaced.
    is_new = not folder.is_dir()
    staged = (folder.parent if is_new else folder) / files.unique_name(files.STAGING_PREFIX)
    try:
        for name, data in contents.items():
            files.write(staged / name, data)
        if is_new:
            # A volume over an object store may be unable to rename a folder.
            with contextlib.suppress(OSError):
                staged.rename(folder)
        if staged.exists():
            if os.path.exists(folder) and not _is_start_of(folder, contents):
                raise _not_empty(folder)
            _move_files(staged, folder, contents)
        if not _make_read_only(folder):
            progress.notice(f"{folder} is still writable, since permissions cannot be set there")
    except OSError as error:
        raise CacheError(f"cannot write {printable(str(folder))}: {error.strerror}") from None
    finally:
        shutil.rmtree(staged, ignore_errors=True)
