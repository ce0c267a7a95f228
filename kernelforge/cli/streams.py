"""A command's stdout and stderr, which may be closed, be full, have lost their reader, or lack some characters."""

import contextlib
import errno
import io
import os
import select
import sys
from collections.abc import Iterator
from typing import Any, TextIO


class _Outlet(io.RawIOBase):
    """A file descriptor that notes its first failure and then takes nothing, so that the work is never cut short."""

    def __init__(self, descriptor: int, is_closed: bool) -> None:
        self._descriptor, self._is_closed = descriptor, is_closed
        self.failure: int | None = None

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if self._is_closed:
            self.failure = errno.EBADF
        while self.failure is None:
            try:
                return os.write(self._descriptor, data)
            except BlockingIOError:
                # Some parents hand down a pipe that does not wait for its reader.
                select.select([], [self._descriptor], [])
            except OSError as error:
                self.failure = error.errno
        return len(data)


def _fill_closed_descriptors() -> None:
    """Otherwise a file of the cache could be opened as number 1 or 2, and be printed into."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _text_stream(outlet: _Outlet, original: TextIO | None) -> TextIO:
    encoding = original.encoding if original else "utf-8"
    return io.TextIOWrapper(io.BufferedWriter(outlet), encoding, errors="backslashreplace", line_buffering=True)


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """Within this, printing never raises. If anything was lost, a command that would have succeeded exits with 1."""
    if sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__:
        # A program that runs a command with streams of its own also sees to their failures.
        yield
        return
    _fill_closed_descriptors()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    output, messages = _Outlet(1, sys.stdout is None), _Outlet(2, sys.stderr is None)
    stdout, stderr = _text_stream(output, sys.stdout), _text_stream(messages, sys.stderr)

    def finish(status: object) -> None:
        stdout.flush()
        # A reader such as `head` leaves on purpose.
        if output.failure and output.failure != errno.EPIPE:
            stderr.write(f"error: cannot write to stdout: {os.strerror(output.failure)}\n")
        stderr.flush()
        if (output.failure or messages.failure) and not status:
            sys.exit(1)

    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            yield
        except SystemExit as leaving:
            finish(leaving.code)
            raise
        finish(0)


def print_as_utf8() -> None:
    """For output that is a file in a format of its own, which the locale has no say in."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
