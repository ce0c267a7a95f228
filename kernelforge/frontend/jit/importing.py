"""Finding what a `jit` entry names, and running that code."""

import contextlib
import functools
import importlib
import importlib.util
import os
import pkgutil
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelforge.errors import SpecError, printable, unknown_name
from kernelforge.store.files import checksum

_lock = threading.RLock()
#: Those that have been put on the path.
_folders: set[str] = set()
_NOT_THE_USERS = tuple(f"{os.sep}{package}{os.sep}" for package in ("tilelang", "tvm_ffi", "torch"))
_OURS = str(Path(__file__).parent.parent.parent), os.path.join(sysconfig.get_path("stdlib"), "importlib"), "<"


def describe(error: BaseException) -> str:
    """The error, after the last line of the user's code that led to it."""
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError):
        places.append((error.filename or "<", error.lineno))
    own = [
        f"{name}:{line}: "
        for name, line in places
        if os.path.isfile(name) and not name.startswith(_OURS) and not any(part in name for part in _NOT_THE_USERS)
    ]
    return printable(f"{''.join(own[-1:])}{type(error).__name__}: {' '.join(str(error).split())}".rstrip(": "))


@contextlib.contextmanager
def running_users_code() -> Iterator[None]:
    """Its prints go to stderr. It leaves no bytecode, which an edit in the same second would not outdate."""
    with _lock, contextlib.redirect_stdout(sys.stderr):
        before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        try:
            yield
        finally:
            sys.dont_write_bytecode = before
            _check_unambiguous()


def _search_first(folder: str) -> None:
    if folder not in sys.path:
        sys.path.insert(0, folder)
    _folders.add(folder)
    importlib.invalidate_caches()


def _check_unambiguous() -> None:
    """A process has one module of a name, so one entry would get the other's helper."""
    holders: dict[str, list[str]] = {}
    for folder in sorted(_folders) if len(_folders) > 1 else ():
        for module in pkgutil.iter_modules([folder]):
            holders.setdefault(module.name, []).append(folder)
    for name, folders in holders.items():
        file = getattr(sys.modules.get(name), "__file__", None) or ""
        if len(folders) > 1 and file.startswith(tuple(os.path.join(folder, name) for folder in folders)):
            both = printable(" and ".join(folders[:2]))
            raise SpecError(f"{both} each have a module {name}; rename one, or build them in separate commands")


@functools.cache
def _run_file(path: Path, source: bytes) -> ModuleType:
    """As Python runs a script, but not as `__main__`."""
    name = f"kernelforge_jit_{checksum(os.fsencode(path) + source)[:16]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def _module(name: str, folder: str) -> ModuleType:
    if name.endswith(".py"):
        path = Path(os.path.normpath(Path(folder, os.path.expanduser(name))))
        if not path.is_file():
            raise SpecError(f"there is no file {printable(str(path))}")
        _search_first(str(path.parent))
        return _run_file(path, path.read_bytes())
    _search_first(folder)
    return importlib.import_module(name)


def find(place: str, folder: str) -> Any:
    name, _, attributes = place.rpartition(":")
    try:
        with running_users_code():
            found: Any = _module(name, folder)
    except SpecError:
        raise
    except (Exception, SystemExit) as error:
        raise SpecError(f"cannot import {printable(name)}: {describe(error)}") from None
    for attribute in attributes.split("."):
        if not hasattr(found, attribute):
            public = [each for each in dir(found) if not each.startswith("__") and callable(getattr(found, each, None))]
            raise SpecError(unknown_name(printable(name), "function", attribute, public))
        found = getattr(found, attribute)
    return found
