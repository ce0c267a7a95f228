"""Writing files so that a reader, or a crash, sees all of one or none of it. Nothing here takes a lock."""

import contextlib
import errno
import hashlib
import json
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from kernelforge.errors import CacheError
from kernelforge.keys import Json

#: What a half-written file's name starts with. Readers ignore these.
STAGING_PREFIX = ".staging-"
_MOST_BIDS = 100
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
    """For a temporary file or folder."""
    return prefix + os.urandom(12).hex()


def is_unique_name(name: str, prefix: str) -> bool:
    """Whether `unique_name` could have given it, which is how what a dead writer left is known."""
    return bool(re.fullmatch(re.escape(prefix) + "[0-9a-f]{24}", name))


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


def _sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    except OSError as error:
        # Some network volumes have no such call for a folder.
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
    finally:
        os.close(folder)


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
        _sync_folder(path.parent)
    except OSError as error:
        raise CacheError(f"cannot write {path}: {error.strerror}") from None


def write(path: Path, data: bytes) -> None:
    """Create or replace a file."""
    with _staged(path, data) as staged:
        staged.replace(path)


def create(path: Path, data: bytes) -> bool:
    """Create a file unless it exists, and say whether this call did.

    Volumes such as gcsfuse and SMB have no hard links, no locks and no rename that refuses to replace. So a writer
    first renames its staged file to a bid, whose name says what it is for. Then it deletes every rival's bid, checks
    that the file does not exist, and only then moves its own bid into place. Of two writers, the one that bid later
    has either deleted the other's bid or sees its file. Nobody waits for a rival, so a dead one holds nobody up.
    """
    for _ in range(_MOST_BIDS):
        began = time.monotonic()
        with _staged(path, data) as staged:
            is_created = _bid(staged, path)
        if is_created is not None:
            return is_created
        # Two writers may delete each other's bids. A random pause, on the scale of this volume's speed, parts them.
        time.sleep((time.monotonic() - began) * os.urandom(1)[0] / 64)
    raise CacheError(f"cannot write {path}: other writers got in the way {_MOST_BIDS} times; try again")


def _bid(staged: Path, path: Path) -> bool | None:
    """Whether the staged file became `path`. None means that a rival deleted the bid."""
    # It has the form of any staged file's name, so `gc` removes a dead writer's.
    prefix = STAGING_PREFIX + checksum(os.fsencode(path.name))[:8]
    bid = staged.rename(path.with_name(prefix + os.urandom(8).hex()))
    try:
        for name in names_in(path.parent):
            if name.startswith(prefix) and name != bid.name:
                # It may be gone already, or be another user's in a sticky folder. Neither way below needs this to work.
                with contextlib.suppress(OSError):
                    path.with_name(name).unlink()
        try:
            # A link is exclusive by itself: also where listings lag, and against an earlier kernelforge, which makes
            # no bids.
            os.link(bid, path)
        except FileExistsError:
            return False
        except OSError:
            # Volumes refuse links with many different errors. Any real fault stops the rename too.
            return _rename_unless_taken(bid, path, prefix)
        return True
    finally:
        bid.unlink(missing_ok=True)


def _rename_unless_taken(bid: Path, path: Path, prefix: str) -> bool | None:
    # These volumes may remember for a while that a name was absent, but they list a folder afresh.
    names = names_in(path.parent)
    if path.name in names:
        return False
    # A bid that could not be deleted may still be moved into place.
    if any(name.startswith(prefix) and name != bid.name for name in names):
        return None
    try:
        bid.rename(path)
    except FileNotFoundError:
        return None
    return True
