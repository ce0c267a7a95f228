"""A cache folder: compiled objects, libraries, releases, and the generations that say which release is current."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from kernelforge.errors import CacheError, quote
from kernelforge.keys import Json
from kernelforge.store import files
from kernelforge.store.release import Library, Release

FORMAT = 1
_ID_DIGITS = 16
_RELEASE_ID = re.compile(f"[0-9a-f]{{{_ID_DIGITS}}}")


def check_format(path: Path, document: Json, supported: int) -> None:
    found = document.get("format")
    if not isinstance(found, int) or found < 1:
        raise files.damaged(path, "it states no format version")
    if found > supported:
        raise CacheError(
            f"{path} has format {found}, and this kernelforge reads up to format {supported}; upgrade kernelforge"
        )


class Object(NamedTuple):
    """One compiled translation unit, with what the linker needs to know of its kernels."""

    binary: bytes
    kernels: list[Json]


class Cache:
    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        if path is None:
            path = os.environ.get("KERNELFORGE_CACHE") or _user_cache()
        self.path = Path(path).expanduser().absolute()
        self.tuning = self.path / "tuning"

    def check_format(self) -> None:
        path = self.path / "format.json"
        if os.path.exists(path):
            check_format(path, files.decode(path, files.read(path)), FORMAT)

    def prepare(self) -> None:
        """Make the folder ready for writing."""
        path = self.path / "format.json"
        try:
            check_format(path, files.decode(path, files.read(path)), FORMAT)
        except files.DamagedError:
            files.write(path, files.encode({"format": FORMAT}))

    # Objects. A damaged one counts as absent, so the next build replaces it.

    def read_object(self, key: str) -> Object | None:
        try:
            stated, _, body = files.read(self.path / "objects" / key).partition(b"\n")
        except CacheError:
            return None
        if stated != files.checksum(key.encode() + body).encode():
            return None
        header, _, binary = body.partition(b"\n")
        return Object(binary, files.decode(self.path, header)["kernels"])

    def write_object(self, key: str, item: Object) -> None:
        body = files.encode({"kernels": item.kernels}) + item.binary
        files.write(self.path / "objects" / key, files.checksum(key.encode() + body).encode() + b"\n" + body)

    # Libraries

    def library_path(self, library: Library) -> Path:
        return self.path / "libraries" / library.filename

    def read_library(self, library: Library) -> bytes:
        return files.read_checked(self.library_path(library), library.checksum)

    def write_library(self, library: Library, binary: bytes) -> None:
        files.write(self.library_path(library), binary)

    def has_library(self, library: Library) -> bool:
        with contextlib.suppress(CacheError):
            return bool(self.read_library(library))
        return False

    # Releases

    def generations(self) -> list[int]:
        """Their numbers, newest first."""
        try:
            names = os.listdir(self.path / "generations")
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise CacheError(f"cannot read {error.filename}: {error.strerror}") from None
        return sorted((int(name[:-5]) for name in names if re.fullmatch(r"[0-9]{8,}\.json", name)), reverse=True)

    def current(self) -> Release:
        self.check_format()
        if not (generations := self.generations()):
            state = "holds no release" if os.path.exists(self.path) else "does not exist"
            raise CacheError(
                f"the cache {self.path} {state}; run `kernelforge build`, or name another with KERNELFORGE_CACHE"
            )
        return self.release_at(generations[0])

    def release_at(self, generation: int) -> Release:
        path = self._generation_path(generation)
        document = files.decode(path, files.read(path))
        check_format(path, document, FORMAT)
        if not _RELEASE_ID.fullmatch(str(document.get("release"))):
            raise files.damaged(path, "it names no release")
        return self._read_release(document["release"])

    def release(self, release_id: str) -> Release:
        self.check_format()
        if not (_RELEASE_ID.fullmatch(release_id) and os.path.exists(self._release_path(release_id))):
            known = ", ".join(sorted(path.stem for path in (self.path / "releases").glob("*.json"))) or "none"
            raise CacheError(f"the cache {self.path} has no release {quote(release_id)}; it has {known}")
        return self._read_release(release_id)

    def write_release(self, libraries: Iterable[Library]) -> Release:
        """Store a manifest. Its id is the start of its checksum. This does not make it current."""
        ordered = tuple(sorted(libraries, key=lambda library: (library.op, library.target)))
        data = files.encode({"format": FORMAT, "libraries": [library.to_json() for library in ordered]})
        release = Release(files.checksum(data)[:_ID_DIGITS], ordered)
        try:
            files.read_checked(self._release_path(release.id), release.id)
        except CacheError:
            files.write(self._release_path(release.id), data)
        return release

    def publish(self, release: Release, generation: int) -> bool:
        """Make a release current as that generation. False means that another writer took the number first."""
        return files.create(self._generation_path(generation), files.encode({"format": FORMAT, "release": release.id}))

    def _read_release(self, release_id: str) -> Release:
        path = self._release_path(release_id)
        document = files.decode(path, files.read_checked(path, release_id))
        check_format(path, document, FORMAT)
        try:
            return Release(release_id, tuple(map(Library.from_json, document["libraries"])))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise files.damaged(path, f"it is not a manifest ({error})") from None

    def _release_path(self, release_id: str) -> Path:
        return self.path / "releases" / f"{release_id}.json"

    def _generation_path(self, generation: int) -> Path:
        return self.path / "generations" / f"{generation:08}.json"


def _user_cache() -> str:
    import platformdirs

    return platformdirs.user_cache_dir("kernelforge")
