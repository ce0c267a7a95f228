"""A recording: a folder of the programs that some command has traced.

    recording.json                  says what the folder is
    index/FUNCTION-DIGEST.json      one for each kernel: its function, arguments and tensors
    programs/DIGEST-CHECKSUM.gz     the program, as JSON

Each file appears whole or not at all, and a program before its entry in the index. So writers need no lock, and two
recordings merge by copying one's files into the other.
"""

import gzip
import json
import os
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from kernelforge.errors import CacheError, SpecError, printable
from kernelforge.frontend.saved import SavedProgram
from kernelforge.keys import Json
from kernelforge.store import files
from kernelforge.store.programs import Listing

FORMAT = 1
_MARKER, _KIND = "recording.json", "kernelforge recording"
_PROGRAM_FILE = re.compile(r"[0-9a-f]{32}-([0-9a-f]{16})\.gz")
_ADVICE = "delete it and record again"


class Entry(NamedTuple):
    """One file of the index."""

    path: Path
    listing: Listing
    tilelang: str
    program_file: str
    #: A digest of its flags and headers. Only kernels that agree in those can be compiled together.
    setting: str
    #: A digest of its `rewritten`.
    rewriting: str

    def read_bytes(self) -> bytes:
        path = self.path.parent.parent / "programs" / self.program_file
        if not files.checksum(data := _read(path)).startswith(self.program_file[33:-3]):
            raise _bad(path, f"it is cut short or changed; delete it and {printable(str(self.path))}, and record again")
        return data

    def program(self) -> SavedProgram:
        try:
            saved = SavedProgram.from_json(json.loads(gzip.decompress(self.read_bytes())))
        except (OSError, EOFError, zlib.error, KeyError, TypeError, ValueError) as error:
            raise _bad(self.path, f"its program is not one that kernelforge saved ({error!r:.200})") from None
        if saved.digest != self.listing.digest:
            raise _bad(self.path, f"it names another kernel's program; {_ADVICE}")
        return saved


class Recording(NamedTuple):
    path: Path
    entries: tuple[Entry, ...]

    @property
    def name(self) -> str:
        """What a cache knows it by."""
        return os.path.basename(os.path.abspath(self.path))


def _bad(path: Path, problem: str) -> SpecError:
    return SpecError(f"{printable(str(path))}: {problem}")


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise _bad(path, f"cannot read this part of the recording: {error.strerror}") from None


def _read_json(path: Path) -> Json:
    try:
        document = json.loads(_read(path))
    except (RecursionError, ValueError) as error:
        raise _bad(path, f"it is cut short, or is not JSON ({error}); {_ADVICE}") from None
    if not isinstance(document, dict):
        raise _bad(path, "it is not a JSON object, so kernelforge did not write it")
    return document


def is_recording(folder: Path) -> bool:
    return os.path.exists(folder / _MARKER) or all(os.path.isdir(folder / name) for name in ("index", "programs"))


def _check_marker(folder: Path) -> None:
    marker = _read_json(path := folder / _MARKER)
    if marker.get("kind") != _KIND or not isinstance(marker.get("format"), int):
        raise _bad(path, "it is not the mark of a kernelforge recording")
    if marker["format"] > FORMAT:
        raise _bad(path, f"it has format {marker['format']}, and this kernelforge reads up to {FORMAT}; upgrade it")


def _index_files(folder: Path) -> list[Path]:
    names = files.names_in(folder / "index")
    return [folder / "index" / name for name in sorted(names) if name.endswith(".json") and not name.startswith(".")]


def _read_entry(path: Path) -> Entry:
    data = _read_json(path)
    try:
        stated = [str(data.pop(name)) for name in Entry._fields[2:]]
        entry = Entry(path, Listing.from_json(data), *stated)
    except (KeyError, TypeError, ValueError) as error:
        raise _bad(path, f"it is not an entry of a recording ({error!r:.200})") from None
    if not (_PROGRAM_FILE.fullmatch(entry.program_file) and entry.program_file[:32] == entry.listing.digest):
        raise _bad(path, f"it names no program of its own; {_ADVICE}")
    return entry


def read_recording(folder: Path) -> Recording:
    """Every program's checksum is checked."""
    _check_marker(folder)
    entries = tuple(map(_read_entry, _index_files(folder)))
    for entry in entries:
        entry.read_bytes()
        if entry.tilelang != entries[0].tilelang:
            first = f"{printable(entries[0].path.name)} is of {printable(entries[0].tilelang)}"
            raise _bad(entry.path, f"it is of TileLang {printable(entry.tilelang)}, and {first}; keep them apart")
    return Recording(folder, entries)


def _short_digest(value: object) -> str:
    return files.checksum(files.encode(value))[:16]


class Recorder:
    """Adds to a recording, which it starts if the folder is new or empty."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # Another writer makes the mark first, so it is there if anything else of that writer's is.
        others = [name for name in files.names_in(folder) if not name.startswith(".") and name != "lost+found"]
        if not os.path.exists(folder / _MARKER):
            if others and not is_recording(folder):
                raise _bad(folder, "this folder holds other files, and no recording; name a new or an empty one")
            files.write(folder / _MARKER, files.encode({"kind": _KIND, "format": FORMAT}))
        _check_marker(folder)
        if not os.access(folder, os.W_OK):
            raise CacheError(f"cannot record in {printable(str(folder))}: it is not writable")
        self._tilelang = next((_read_entry(path).tilelang for path in _index_files(folder)[:1]), None)

    def add(self, listing: Listing, saved: SavedProgram, *, knows_rewriting: bool) -> bool:
        """Returns whether it was new. One that is there is kept, unless a callback now rewrites it otherwise."""
        if self._tilelang not in (None, saved.tilelang):
            found = f"it is of TileLang {self._tilelang}, and this is {saved.tilelang}"
            raise _bad(self.folder, f"{found}; record into another folder")
        name = re.sub(r"[^A-Za-z0-9_.]", "_", listing.name).lstrip(".")[-80:]
        won = f"-{listing.winner['call']}" if listing.winner else ""
        path, rewriting = self.folder / "index" / f"{name}-{saved.digest}{won}.json", _short_digest(saved.rewritten)
        if self._holds(path, rewriting if knows_rewriting else None):
            return False
        data = gzip.compress(files.encode(saved.to_json()), 6, mtime=0)
        program_file = f"{saved.digest}-{files.checksum(data)[:16]}.gz"
        files.write(self.folder / "programs" / program_file, data)
        setting = _short_digest([saved.headers.flags, saved.headers.files])
        stated = dict(zip(Entry._fields[2:], (saved.tilelang, program_file, setting, rewriting), strict=True))
        files.write(path, json.dumps({**listing.to_json(), **stated}, indent=1).encode() + b"\n")
        self._tilelang = saved.tilelang
        return True

    @staticmethod
    def _holds(path: Path, rewriting: str | None) -> bool:
        """A damaged entry is written again."""
        try:
            entry = _read_entry(path)
            return bool(entry.read_bytes()) and rewriting in (None, entry.rewriting)
        except SpecError:
            return False


def merge_recordings(sources: Iterable[Path], into: Path) -> tuple[int, int]:
    """Returns how many entries they have, and how many of those were new."""
    entries, recorder = [entry for source in sources for entry in read_recording(source).entries], Recorder(into)
    added = [recorder.add(entry.listing, entry.program(), knows_rewriting=False) for entry in entries]
    return len(added), sum(added)
