"""Writing files so that a reader, or a crash, sees all of one or none of it. Nothing here takes a lock."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from kernelforge.errors import CacheError
from kernelforge.keys import Json

#: What a half-written file's name starts with. Readers ignore these.
STAGING_PREFIX = ".staging-"


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def encode(document: object) -> bytes:
    """Keys keep their order, since that of a key's dimensions has meaning."""
    return json.dumps(document, separators=(",", ":")).encode() + b"\n"


class DamagedError(CacheError):
    """The one kind of cache error that a build works around. A newer format or an unreadable file stops it."""


def damaged(path: Path, why: str) -> DamagedError:
    return DamagedError(f"{path} is damaged: {why}; `kernelforge build` repairs it")


def read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        raise damaged(path, "the file is missing") from None
    except OSError as error:
        raise CacheError(f"cannot read {path}: {error.strerror}") from None


def read_checked(path: Path, expected: str) -> bytes:
    """Read a file whose checksum starts with `expected`."""
    data = read(path)
    if not checksum(data).startswith(expected):
        raise damaged(path, "its checksum does not match")
    return data


def decode(path: Path, data: bytes) -> Json:
    try:
        document = json.loads(data)
    except ValueError:
        document = None
    if not isinstance(document, dict):
        raise damaged(path, "it is not a JSON object")
    return document


@contextlib.contextmanager
def _staged(path: Path, data: bytes) -> Iterator[Path]:
    staged = path.with_name(STAGING_PREFIX + os.urandom(12).hex())
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with staged.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            yield staged
        finally:
            staged.unlink(missing_ok=True)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        raise CacheError(f"cannot write {path}: {error.strerror}") from None


def write(path: Path, data: bytes) -> None:
    """Create or replace a file."""
    with _staged(path, data) as staged:
        staged.replace(path)


def create(path: Path, data: bytes) -> bool:
    """Create a file unless it exists, and say whether this call did."""
    with _staged(path, data) as staged:
        try:
            os.link(staged, path)
        except FileExistsError:
            return False
    return True
