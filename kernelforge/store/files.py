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
_ADVICE = "; `kernelforge build` repairs it, and so does a fresh copy"


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def encode(document: object) -> bytes:
    """Keys keep their order, since that of a key's dimensions has meaning."""
    return json.dumps(document, separators=(",", ":")).encode() + b"\n"


class DamagedError(CacheError):
    """The one kind of cache error that a build works around. A newer format or an unreadable file stops it."""

    @property
    def summary(self) -> str:
        """Without the advice, for a file that no build would repair."""
        return str(self).removesuffix(_ADVICE)


def damaged(where: object, why: str) -> DamagedError:
    return DamagedError(f"{where} is damaged: {why}{_ADVICE}")


def unique_name(prefix: str) -> str:
    """For a temporary file or folder. `gc` knows those that a dead writer left by this form."""
    return prefix + os.urandom(12).hex()


def names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise CacheError(f"cannot read {folder}: {error.strerror}") from None


def read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        raise damaged(path, "the file is missing") from None
    except OSError as error:
        raise CacheError(f"cannot read {path}: {error.strerror}") from None


def checked(where: object, data: bytes, expected: str) -> bytes:
    """The data, if its checksum starts with `expected`."""
    if not checksum(data).startswith(expected):
        raise damaged(where, "its checksum does not match")
    return data


def read_checked(path: Path, expected: str) -> bytes:
    return checked(path, read(path), expected)


def _seal(path: Path, body: bytes) -> bytes:
    return checksum(path.name.encode() + body).encode()


def read_sealed(path: Path) -> bytes:
    """Read a file that holds its own checksum, which covers its name too."""
    stated, _, body = read(path).partition(b"\n")
    if stated != _seal(path, body):
        raise damaged(path, "its checksum does not match")
    return body


def write_sealed(path: Path, body: bytes) -> None:
    write(path, _seal(path, body) + b"\n" + body)


def decode(where: object, data: bytes) -> Json:
    try:
        document = json.loads(data)
    except (RecursionError, ValueError):
        document = None
    if not isinstance(document, dict):
        raise damaged(where, "it is not a JSON object")
    return document


@contextlib.contextmanager
def _staged(path: Path, data: bytes) -> Iterator[Path]:
    staged = path.with_name(unique_name(STAGING_PREFIX))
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
