"""How a publisher keeps `gc` from the files of a release that is about to be current. Neither waits for the other.

`gc` makes a bin, then reads the claims and the generations, and removes a file only by moving it into its bin. A
publisher writes a claim, then deletes every bin, and only then checks its files. So each `gc` has either seen the claim
or lost its bin, in which case it starts again.
"""

import contextlib
import errno
from collections.abc import Iterable, Iterator
from pathlib import Path

from kernelforge.errors import CacheError
from kernelforge.store import files

CLAIM_PREFIX = ".claim-"
BIN_PREFIX = ".bin-"


def _named(root: Path, prefix: str) -> list[Path]:
    return [root / name for name in files.names_in(root) if name.startswith(prefix)]


@contextlib.contextmanager
def claim(root: Path, paths: Iterable[Path]) -> Iterator[None]:
    """Within this, any of these files of a cache that is found to exist stays."""
    path = root / files.unique_name(CLAIM_PREFIX)
    try:
        try:
            path.write_text("\n".join(each.relative_to(root).as_posix() for each in paths))
        except OSError as error:
            raise CacheError(f"cannot write {path}: {error.strerror}") from None
        for each in _named(root, BIN_PREFIX):
            delete_bin(each)
        yield
    finally:
        with contextlib.suppress(OSError):
            path.unlink()


def claimed(root: Path) -> set[Path]:
    """A half-written claim does no harm, since its writer has yet to delete the bins."""
    paths: set[Path] = set()
    for each in _named(root, CLAIM_PREFIX):
        with contextlib.suppress(files.DamagedError):
            paths.update(root / name for name in files.read(each).decode(errors="replace").split())
    return paths


@contextlib.contextmanager
def new_bin(root: Path) -> Iterator[Path]:
    path = root / files.unique_name(BIN_PREFIX)
    try:
        path.mkdir()
    except OSError as error:
        raise CacheError(f"cannot write {path}: {error.strerror}") from None
    try:
        yield path
    finally:
        delete_bin(path)


def delete_bin(path: Path) -> None:
    """Once the folder is gone, no rename into it can succeed, not even one that has already begun."""
    while True:
        try:
            for name in files.names_in(path):
                (path / name).unlink(missing_ok=True)
            return path.rmdir()
        except FileNotFoundError:
            return None
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:
                raise CacheError(f"cannot remove {path}: {error.strerror}") from None
