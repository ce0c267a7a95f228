"""The miss log: a JSON Lines file of missed keys, which many processes append to without a lock."""

import errno
import json
import os
from pathlib import Path
from typing import NamedTuple

from kernelforge.keys import Key, Options

MOST_BYTES = 4 << 20
_TAIL_BYTES = 512


class MissedKey(NamedTuple):
    """A valid call that no kernel was built for. `options` and `dims` are pairs of a name and a value."""

    op: str
    dtype: str
    options: Options
    dims: tuple[tuple[str, int], ...]
    target: str

    @property
    def key(self) -> Key:
        return Key(self.op, self.dtype, self.options, self.dims)

    def __str__(self) -> str:
        return f"{self.op} {self.key} on {self.target}"

    def rounded_up(self, dim: str | None) -> "MissedKey":
        """With one size at the end of the range that `kernelforge suggest` would give it."""
        return self._replace(dims=tuple((name, range_end(size) if name == dim else size) for name, size in self.dims))

    def to_line(self) -> bytes:
        return json.dumps({**self.key.to_json(), "target": self.target}).encode()


def range_end(size: int) -> int:
    """The next power of two."""
    return size and 1 << (size - 1).bit_length()


class MissLog:
    """One process's view of a log. The file is open only during a write, so it can be rotated or deleted."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines: set[bytes] = set()
        #: How much of the file has been read, and the end of that, which shows whether it is still the same file.
        self._read_to, self._tail = 0, b""

    def add(self, missed: MissedKey, ranged: str | None) -> None:
        """Append a key that the file lacks, or raise OSError.

        The second half of a log takes only rounded keys, so that one op's sizes cannot crowd out another op.
        """
        if self._line(missed, ranged) in self._lines:
            return
        # One write to a file in append mode is never interleaved with another. A pipe must not make the call wait.
        file = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o666)
        try:
            size, is_torn = self._catch_up(file)
            if (line := self._line(missed, ranged)) in self._lines:
                return
            data = b"\n" * is_torn + line + b"\n"
            if size + len(data) > MOST_BYTES:
                raise OSError(errno.EFBIG, f"it has reached its limit of {MOST_BYTES >> 20} MiB")
            if os.write(file, data) < len(data):
                raise OSError(errno.ENOSPC, "only a part of a line was written")
            self._catch_up(file)
            # A pipe cannot be read back.
            self._lines.add(line)
        finally:
            os.close(file)

    def _line(self, missed: MissedKey, ranged: str | None) -> bytes:
        line = missed.to_line()
        is_exact = line in self._lines or self._read_to < MOST_BYTES // 2
        return line if is_exact else missed.rounded_up(ranged).to_line()

    def _catch_up(self, file: int) -> tuple[int, bool]:
        """Learn what others have written. Returns the file's size, and whether its last line is unfinished."""
        size = os.fstat(file).st_size
        if self._tail and os.pread(file, len(self._tail), self._read_to - len(self._tail)) != self._tail:
            self._lines, self._read_to, self._tail = set(), 0, b""
        if not self._read_to < size <= MOST_BYTES:
            return size, False
        whole, newline, rest = os.pread(file, size - self._read_to, self._read_to).rpartition(b"\n")
        self._lines.update(whole.split(b"\n"))
        self._read_to += len(whole + newline)
        self._tail = (self._tail + whole + newline)[-_TAIL_BYTES:]
        return size, bool(rest)
