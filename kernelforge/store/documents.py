"""The bytes of a manifest, a generation and `format.json`, wherever they are kept. `where` names a file in errors.

Each states the oldest format that can read it. A manifest has that of its newest library, and a generation that of its
release. `format.json` shuts an earlier kernelforge out of the whole folder, so it has that of the oldest release.
"""

import contextlib
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from kernelforge import garbage_collector
from kernelforge.errors import CacheError
from kernelforge.keys import Json
from kernelforge.store import files
from kernelforge.store.release import FIRST_FORMAT, FORMAT, Library, Release

FORMAT_FILE = "format.json"
_ID_DIGITS = 16
RELEASE_ID = re.compile(f"[0-9a-f]{{{_ID_DIGITS}}}")
GENERATION_FILE = re.compile(r"([0-9]{8,18})\.(json|spare)")


def check_format(where: object, document: Json, supported: int = FORMAT) -> int:
    """Returns the format that the document states."""
    found = document.get("format")
    if not isinstance(found, int) or found < 1:
        raise files.damaged(where, "it states no format version")
    if found > supported:
        raise CacheError(
            f"{where} has format {found}, and this kernelforge reads up to format {supported}; upgrade kernelforge"
        )
    return found


def read_format(where: object, data: bytes) -> int:
    """What a `format.json` states."""
    return check_format(where, files.decode(where, data))


def format_document(version: int) -> bytes:
    return files.encode({"format": version})


# The paths are relative to a cache.


def library_file(library: Library) -> str:
    return f"libraries/{library.filename}"


def manifest_file(release_id: str) -> str:
    return f"releases/{release_id}.json"


def generation_file(number: int, suffix: str = "json") -> str:
    return f"generations/{number:08}.{suffix}"


def generation_numbers(names: Iterable[str]) -> list[int]:
    """Those that the names of files stand for, newest first. A spare shows a generation whose own file is lost."""
    return sorted({int(found[1]) for found in map(GENERATION_FILE.fullmatch, names) if found}, reverse=True)


def release_id(manifest_checksum: str) -> str:
    return manifest_checksum[:_ID_DIGITS]


def write_manifest(libraries: Iterable[Library]) -> tuple[Release, bytes]:
    ordered = tuple(sorted(libraries, key=lambda library: (library.op, library.target, library.recording, library.key)))
    release = Release("", ordered)
    data = files.encode({"format": release.format, "libraries": [library.to_json() for library in ordered]})
    return release._replace(id=release_id(files.checksum(data))), data


@garbage_collector.paused()
def read_manifest(where: object, release_id: str, data: bytes) -> Release:
    document = files.decode(where, files.checked(where, data, release_id))
    check_format(where, document)
    try:
        return Release(release_id, Library.all_from_json(document["libraries"]))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise files.damaged(where, f"it is not a manifest ({error!r:.200})") from None


class Generation(NamedTuple):
    """One step of a cache's history."""

    release: str
    #: For a rollback: the generation that it went back to, from where the next rollback goes on.
    restores: int | None = None
    #: That of its release.
    format: int = FORMAT

    @staticmethod
    def of(release: Release, restores: int | None = None) -> "Generation":
        return Generation(release.id, restores, release.format)

    def to_bytes(self) -> bytes:
        return files.encode(
            {"format": self.format, "release": self.release, "restores": self.restores, "check": self._check()}
        )

    def _check(self) -> str:
        return files.checksum(files.encode([self.release, self.restores]))[:_ID_DIGITS]

    @staticmethod
    def from_bytes(where: object, data: bytes) -> "Generation":
        document = files.decode(where, data)
        version = check_format(where, document)
        generation = Generation(str(document.get("release")), document.get("restores", "absent"), version)
        if not (RELEASE_ID.fullmatch(generation.release) and isinstance(generation.restores, int | None)):
            raise files.damaged(where, "it names no release")
        if document.get("check") != generation._check():
            raise files.damaged(where, "its checksum does not match")
        return generation


def folder_format(numbers: Iterable[int], read: Callable[[int], Generation], coming: Release | None = None) -> int:
    """What `format.json` should state in a folder of these generations, to which a release may be coming."""
    formats = [coming.format] if coming else []
    for number in sorted(numbers):
        if FIRST_FORMAT in formats:
            break
        with contextlib.suppress(files.DamagedError):
            formats.append(read(number).format)
    return min(formats, default=FIRST_FORMAT)
