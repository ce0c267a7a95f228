"""The headers that somebody else's kernel includes from its own folders. They are part of its program."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

#: Where a compile finds them.
OWN = "own"
_INCLUDE = re.compile(r'#[ \t]*include[ \t]*["<]([^">\n]+)')
_FOLDER_OPTIONS = ("-I", "-isystem", "--include-path", "--system-include")
_FILE_OPTIONS = ("-include", "--pre-include")


class Headers(NamedTuple):
    """What a compile needs, with no path of this machine."""

    flags: tuple[str, ...]
    #: Texts by their paths, which are relative to the source.
    files: tuple[tuple[str, str], ...]
    #: Each absolute path in an #include, and what takes its place.
    moves: tuple[tuple[str, str], ...]


def moved(text: str, moves: Sequence[tuple[str, str]]) -> str:
    for old, new in moves:
        text = text.replace(old, new)
    return text


def _options(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each word after "", but a folder to search after "-I", and a file to include after "-include"."""
    rest = iter(words)
    for word in rest:
        name, has_value, value = word.partition("=")
        if name in (*_FOLDER_OPTIONS, *_FILE_OPTIONS):
            yield "-include" if name in _FILE_OPTIONS else "-I", value if has_value else next(rest, "")
        elif word.startswith("-I"):
            yield "-I", word[2:]
        else:
            yield "", word


class _Search:
    def __init__(self, folders: Sequence[Path], tilelang: Path) -> None:
        self._tilelang, self._folders = tilelang, folders
        self.texts: dict[Path, str] = {}
        self.used_folders: set[Path] = set()
        self.absolute: dict[str, Path] = {}

    def tools_name(self, path: Path) -> str | None:
        """How a build spells a path in TileLang or in a CUDA toolkit. Those count by their versions."""
        if path.is_relative_to(self._tilelang):
            return f"tilelang/{path.relative_to(self._tilelang)}"
        toolkit = next((each for each in (path, *path.parents) if (each / "cuda_runtime.h").is_file()), None)
        return str(path.relative_to(toolkit)) if toolkit else None

    def follow(self, text: str, beside: Path | None) -> None:
        for name in _INCLUDE.findall(text):
            if (path := self.find(name, beside)) and os.path.isabs(name):
                self.absolute[name] = path

    def find(self, name: str, beside: Path | None) -> Path | None:
        """As the compiler would. A name that is not found is a system header, or is left for the compiler to refuse."""
        first = [self._tilelang / "src", self._tilelang / "3rdparty" / "cutlass" / "include"]
        for folder in filter(None, (beside, *first, *self._folders)):
            if (path := Path(os.path.normpath(folder / name))).is_file():
                if path not in self.texts and self.tools_name(path) is None:
                    self.texts[path] = path.read_text("utf-8", "surrogateescape")
                    self.follow(self.texts[path], path.parent)
                if path in self.texts and folder in self._folders:
                    self.used_folders.add(folder)
                return path
        return None


def gather(words: Sequence[str], text: str, tilelang: Path) -> Headers:
    """`words` are the compiler's flags, and `text` holds any source that the program brings."""
    options = list(_options(words))
    search = _Search([Path(os.path.abspath(value)) for kind, value in options if kind == "-I"], tilelang)
    included = {value: search.find(value, Path.cwd()) for kind, value in options if kind == "-include"}
    search.follow(text, None)
    folders = [*search.used_folders, *(path.parent for path in search.texts)]
    root = os.path.commonpath(folders) if folders else ""

    def relative(path: Path) -> str:
        return search.tools_name(path) or os.path.normpath(os.path.join(OWN, os.path.relpath(path, root)))

    flags = ["-I."] if search.absolute else []
    for kind, value in options:
        if kind == "-include":
            flags += [kind, relative(path) if (path := included[value]) else value]
        elif not kind:
            flags.append(value)
        elif (folder := Path(os.path.abspath(value))) in search.used_folders or folder.is_relative_to(tilelang):
            flags.append(f"-I{relative(folder)}")
    # Of two paths that start alike, the longer moves first.
    moves = tuple(sorted(((name, relative(path)) for name, path in search.absolute.items()), reverse=True))
    files = sorted((relative(path), moved(each, moves)) for path, each in search.texts.items())
    return Headers(tuple(flags), tuple(files), moves)
