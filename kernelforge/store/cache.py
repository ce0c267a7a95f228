"""A cache folder: compiled objects, libraries, releases, and the generations that say which release is current."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from kernelforge.errors import CacheError, printable, quote
from kernelforge.keys import Json
from kernelforge.store import documents, files
from kernelforge.store.documents import Generation
from kernelforge.store.release import Library, Release
from kernelforge.store.trust import Trust

_Read = TypeVar("_Read")
_READING_THREADS = 4


class Object(NamedTuple):
    """One compiled translation unit, with what the linker needs to know of its kernels."""

    binary: bytes
    kernels: list[Json]


def joined(objects: Iterable[Object]) -> Object:
    """One that holds the images of them all."""
    binary, kernels = b"", []
    for item in objects:
        kernels += [{**entry, "image": [len(binary) + end for end in entry["image"]]} for entry in item.kernels]
        binary += item.binary
    return Object(binary, kernels)


class Cache:
    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._path: Path | None = None
        #: Why it has no path, if it has none. That is an error only for whoever goes on to use it.
        self.unlocated: str | None = None
        if path is None:
            path = os.environ.get("KERNELFORGE_CACHE") or None
        named = "the default cache" if path is None else f"the cache {printable(os.fspath(path))}"
        try:
            self._path = Path(_user_cache() if path is None else path).expanduser().absolute()
        except RuntimeError:
            self.unlocated = f"{named} would be in a home directory, and there is none"
        except FileNotFoundError:
            self.unlocated = f"{named} would be in the working directory, which has been deleted"

    @property
    def path(self) -> Path:
        if self._path is None:
            raise CacheError(f"{self.unlocated}; name a folder with --cache, KERNELFORGE_CACHE or load(path)")
        return self._path

    def __str__(self) -> str:
        return printable(str(self.path))

    # These three let signatures be read from a cache as from a remote.

    def where(self, name: str) -> str:
        return f"{self}/{name}"

    def names_in(self, folder: str) -> list[str]:
        return files.names_in(self.path / folder)

    def require(self, name: str) -> bytes:
        return files.read(self.path / name)

    @property
    def tuning(self) -> Path:
        return self.path / "tuning"

    @property
    def format_path(self) -> Path:
        return self.path / documents.FORMAT_FILE

    def _stated_format(self) -> int:
        return documents.read_format(self.format_path, files.read(self.format_path))

    def check_format(self, *, required: bool = False) -> None:
        if required or os.path.exists(self.format_path):
            self._stated_format()

    def prepare(self, coming: Release | None = None) -> None:
        """Make the folder ready for writing, or for publishing a release."""
        stated = None
        with contextlib.suppress(files.DamagedError):
            stated = self._stated_format()
        if stated is None or (coming and coming.format != stated):
            wanted = documents.folder_format(self.generations(), self.generation, coming)
            if wanted != stated:
                files.write(self.format_path, documents.format_document(wanted))

    # Objects. A damaged one counts as absent, so the next build that needs it replaces it.

    def object_path(self, key: str) -> Path:
        return self.path / "objects" / key

    def read_object(self, key: str) -> Object | None:
        try:
            header, _, binary = files.read_sealed(self.object_path(key)).partition(b"\n")
        except CacheError:
            return None
        return Object(binary, files.decode(self.path, header)["kernels"])

    def write_object(self, key: str, item: Object) -> None:
        files.write_sealed(self.object_path(key), files.encode({"kernels": item.kernels}) + item.binary)

    def candidates_path(self, name: str) -> Path:
        return self.path / "candidates" / name

    # Libraries

    def library_path(self, library: Library) -> Path:
        return self.path / documents.library_file(library)

    def read_library(self, library: Library) -> bytes:
        return files.read_checked(self.library_path(library), library.checksum)

    def read_libraries(self, libraries: Sequence[Library]) -> dict[str, bytes]:
        """By checksum. This is much of a server's start, so threads share the reading and the hashing."""
        found: dict[str, bytes] = {}
        pending = iter(libraries)

        def read_some() -> None:
            with contextlib.suppress(CacheError):
                for library in pending:
                    found[library.checksum] = self.read_library(library)

        # An executor would refuse work once the main thread has ended, and a container may allow no more threads.
        threads = [threading.Thread(target=read_some) for _ in range(min(len(libraries), _READING_THREADS))]
        with contextlib.suppress(RuntimeError):
            for thread in threads:
                thread.start()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()
        # What they did not read is read here, where its error can be raised.
        return {each.checksum: found.get(each.checksum) or self.read_library(each) for each in libraries}

    def write_library(self, library: Library, binary: bytes) -> None:
        files.write(self.library_path(library), binary)

    def has_library(self, library: Library) -> bool:
        with contextlib.suppress(CacheError):
            return bool(self.read_library(library))
        return False

    # Releases

    def manifest_path(self, release_id: str) -> Path:
        return self.path / documents.manifest_file(release_id)

    def read_manifest(self, release_id: str) -> bytes:
        return files.read_checked(self.manifest_path(release_id), release_id)

    def read_release(self, release_id: str, trust: Trust | None = None) -> Release:
        """The manifest is read once, so the bytes whose signature is checked are the bytes that are parsed."""
        path = self.manifest_path(release_id)
        manifest = files.read(path)
        if trust:
            trust.check(self, files.checked(path, manifest, release_id))
        return documents.read_manifest(path, release_id, manifest)

    def release(self, release_id: str | None, trust: Trust | None = None) -> Release:
        """The one that a user names, or else the current one."""
        if release_id is None:
            return self.current(trust)
        self.check_format()
        if not (documents.RELEASE_ID.fullmatch(release_id) and os.path.exists(self.manifest_path(release_id))):
            known = ", ".join(sorted(path.stem for path in (self.path / "releases").glob("*.json"))) or "none"
            raise CacheError(f"the cache {self.path} has no release {quote(release_id)}; it has {known}")
        return self.read_release(release_id, trust)

    def write_release(self, libraries: Iterable[Library]) -> Release:
        """Store a manifest. This does not make it current."""
        release, data = documents.write_manifest(libraries)
        try:
            self.read_manifest(release.id)
        except CacheError:
            files.write(self.manifest_path(release.id), data)
        return release

    # Generations

    def generation_path(self, number: int, suffix: str = "json") -> Path:
        return self.path / documents.generation_file(number, suffix)

    def generations(self) -> list[int]:
        """Their numbers, newest first."""
        return documents.generation_numbers(self.names_in("generations"))

    def highest(self) -> int:
        return max(self.generations(), default=0)

    def generation(self, number: int) -> Generation:
        path = self.generation_path(number)
        return Generation.from_bytes(path, files.read(path))

    def release_at(self, number: int, trust: Trust | None = None) -> Release:
        return self.read_release(self.generation(number).release, trust)

    def is_absent(self) -> bool:
        """Whether nothing has been published here yet."""
        self.check_format()
        return not (self.generations() or os.path.isfile(self.path))

    def current_number(self) -> int:
        if not (highest := self.highest()):
            state = "holds no release" if os.path.exists(self.path) else "does not exist"
            raise CacheError(
                f"the cache {self.path} {state}; run `kernelforge build`, or name another with KERNELFORGE_CACHE"
            )
        return highest

    def current(self, trust: Trust | None = None) -> Release:
        self.check_format()
        return self.settled(lambda: self.release_at(self.current_number(), trust))

    def settled(self, read: Callable[[], _Read]) -> _Read:
        """Read the current release. If another takes its place meanwhile, and `gc` removes it, read again."""
        while True:
            highest = self.highest()
            try:
                return read()
            except CacheError:
                if self.highest() == highest:
                    raise

    def snapshot(self, release_id: str | None = None, trust: Trust | None = None) -> tuple[Release, dict[str, bytes]]:
        """A release with its libraries, by checksum."""

        def read() -> tuple[Release, dict[str, bytes]]:
            release = self.release(release_id, trust)
            return release, self.read_libraries(release.libraries)

        return self.settled(read)


def _user_cache() -> str:
    import platformdirs

    return platformdirs.user_cache_dir("kernelforge")
