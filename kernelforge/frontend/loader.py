"""Loading ops: built-in ones, those of a folder that a spec names, and those of an installed package's entry point."""

import ast
import functools
import importlib
import importlib.machinery
import importlib.util
import os
import sys
import tempfile
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from kernelforge.errors import SpecError, describe_error, printable, unknown_name
from kernelforge.frontend.declaration import Op, TracedOp
from kernelforge.frontend.validation import vetted
from kernelforge.store.files import checksum

API_VERSION = 2
ENTRY_POINTS = "kernelforge.ops"
#: `Op.plugin` of an op from a folder, and of one from a spec. That of one from an entry point is its package's name.
FOLDER, JIT_ENTRY = "a folder", "a jit entry"
NATIVE_SUFFIXES = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp")
_REQUIRED = ("op.py", "kernel.py", "reference.py")
_MOST_BYTES = 16 << 20

#: A plugin's files, by their sorted paths within it.
Files = tuple[tuple[str, bytes], ...]
_mounted: dict[str, tuple[Files, tempfile.TemporaryDirectory[str]]] = {}


def source_files(folder: Path) -> Iterator[Path]:
    """The Python, C and CUDA files of a folder and those below it, but for hidden ones and virtual environments."""
    for root, folders, names in os.walk(folder):
        folders[:] = [
            name for name in folders if not name.startswith(".") and not Path(root, name, "pyvenv.cfg").exists()
        ]
        yield from (Path(root, name) for name in names if name.endswith((".py", *NATIVE_SUFFIXES)) and name[0] != ".")


def _check_folder(folder: Path) -> None:
    """The version is read first, since an op for a newer API may not even import."""
    if missing := [name for name in _REQUIRED if not (folder / name).is_file()]:
        problem = f"it has no {' or '.join(missing)}" if folder.is_dir() else "there is no such folder"
        raise SpecError(f"{problem}; `kernelforge new` writes one to start from")
    try:
        statements = ast.parse((folder / "op.py").read_bytes()).body
    except (SyntaxError, ValueError):
        return
    for line in map(ast.unparse, (each for each in statements if isinstance(each, ast.Assign))):
        name, _, version = line.partition(" = ")
        if name == "API_VERSION" and version.isdecimal() and int(version) > API_VERSION:
            raise SpecError(f"it is written for op API {version}, and this kernelforge has up to {API_VERSION}")


def _mount(files: Files) -> str:
    """Make a package of a copy. So its keys match what is compiled, on any machine and whatever is edited meanwhile."""
    package = f"kernelforge_plugin_{checksum(repr(files).encode())[:16]}"
    if _Finder not in sys.meta_path:
        sys.meta_path.append(_Finder)
    if package not in _mounted:
        copy = tempfile.TemporaryDirectory(prefix="kernelforge-", ignore_cleanup_errors=True)
        for name, data in {"__init__.py": b"", **dict(files)}.items():
            path = Path(copy.name, package, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        _mounted[package] = files, copy
    return package


class _Finder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name not in _mounted:
            return None
        return importlib.util.spec_from_file_location(name, Path(_mounted[name][1].name, name, "__init__.py"))


@functools.cache
def _ops_in(package: str, plugin: str) -> dict[str, Op]:
    try:
        module = importlib.import_module(f"{package}.op")
    except (Exception, SystemExit) as error:
        raise SpecError(describe_error(error, package)) from None
    ops = getattr(module, "OPS", None)
    if not (isinstance(ops, list | tuple) and ops and all(isinstance(op, Op) for op in ops)):
        raise SpecError("op.py must set OPS to a list of one or more kernelforge.plugin.Op")
    checked = [vetted(op, package, plugin) for op in ops]
    if len(by_name := {op.name: op for op in checked}) < len(checked):
        raise SpecError("two of its OPS have the same name")
    return by_name


def builtin_families() -> list[str]:
    """Their packages. They are found without being listed anywhere."""
    folder = Path(__file__).parent.parent / "ops"
    return sorted(f"kernelforge.ops.{path.parent.name}" for path in folder.glob("*/op.py"))


@functools.cache
def known_ops() -> dict[str, Op]:
    """Every built-in op by name."""
    return {name: op for package in builtin_families() for name, op in _ops_in(package, "").items()}


def load_folder(folder: Path) -> dict[str, Op]:
    """This runs the folder's op.py."""
    try:
        _check_folder(folder)
        paths = sorted(source_files(folder))
        if sum(path.stat().st_size for path in paths) > _MOST_BYTES:
            raise SpecError(f"its source is over the limit of {_MOST_BYTES >> 20} MiB; give it a folder of its own")
        return _ops_in(
            _mount(tuple((path.relative_to(folder).as_posix(), path.read_bytes()) for path in paths)), FOLDER
        )
    except OSError as error:
        raise SpecError(f"plugin {printable(str(folder))}: {printable(str(error))}") from None
    except (SpecError, ValueError) as error:
        raise SpecError(f"plugin {printable(str(folder))}: {error}") from None


def load_folders(folders: Iterable[Path]) -> list[Op]:
    return [op for folder in folders for op in load_folder(folder).values()]


class _Installed(Mapping[str, Op]):
    """An entry point has its op's name, so a package is imported only when that op is wanted."""

    @functools.cached_property
    def _packages(self) -> dict[str, set[str]]:
        import importlib.metadata

        packages: dict[str, set[str]] = {}
        for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
            packages.setdefault(entry.name, set()).add(entry.value)
        return packages

    def __getitem__(self, name: str) -> Op:
        package, *others = sorted(self._packages[name])
        try:
            if others:
                raise SpecError(f"{printable(others[0])} offers it too; uninstall one")
            try:
                found = importlib.util.find_spec(package)
            except Exception as error:
                raise SpecError(describe_error(error, package)) from None
            if not (found and found.submodule_search_locations):
                raise SpecError("its entry point must name the package that holds op.py")
            _check_folder(Path(next(iter(found.submodule_search_locations))))
            if name not in (ops := _ops_in(package, package)):
                raise SpecError(unknown_name("its op.py", "op", name, ops))
        except SpecError as error:
            raise SpecError(f"the op {printable(name)} of the package {printable(package)}: {error}") from None
        return ops[name]

    def __contains__(self, name: object) -> bool:
        return name in self._packages

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._packages))

    def __len__(self) -> int:
        return len(self._packages)


installed_ops = functools.cache(_Installed)


def by_name(ops: Iterable[Op]) -> dict[str, Op]:
    """A release has one op of each name."""
    found: dict[str, Op] = {}
    for op in ops:
        if (other := found.setdefault(op.name, op)) is not op:
            origins = f"one {describe_plugin(other.plugin)}, and one {describe_plugin(op.plugin)}"
            raise SpecError(f"two different ops are named {op.name}: {origins}; rename one")
    return found


def describe_plugin(plugin: str) -> str:
    if not plugin:
        return "built in"
    return f"from {plugin}" if plugin in (FOLDER, JIT_ENTRY) else f"from the package {printable(plugin)}"


def available_ops(given: Iterable[Op] = ()) -> Mapping[str, Op]:
    """A plugin's op hides a built-in one of its name, so that a new built-in op breaks nobody's spec."""
    return ChainMap(by_name(given), installed_ops(), known_ops())  # type: ignore[arg-type]


def op_behind(name: str, plugin: str, given: Iterable[Op] = ()) -> Op | None:
    """The op that a library was built from, if it is at hand."""
    source: Mapping[str, Op]
    if not plugin:
        source = known_ops()
    elif plugin in (FOLDER, JIT_ENTRY):
        source = by_name(given)
    else:
        source = installed_ops()
    return source[name] if name in source and source[name].plugin == plugin else None


class Parcel(NamedTuple):
    """An op, in a form that can be sent to a worker. A folder's files go with it."""

    name: str
    package: str
    plugin: str
    files: Files
    #: Such an op travels as it is.
    traced: TracedOp | None = None

    @staticmethod
    def of(op: Op) -> "Parcel":
        files = _mounted[op.package][0] if op.plugin == FOLDER else ()
        return Parcel(op.name, op.package, op.plugin, files, op if isinstance(op, TracedOp) else None)

    def open(self) -> Op:
        if self.traced:
            return self.traced
        if self.files and self.package not in _mounted:
            _mount(self.files)
        return _ops_in(self.package, self.plugin)[self.name] if self.plugin else known_ops()[self.name]
