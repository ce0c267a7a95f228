"""A spec's file as plain text, less what editors, web pages and chat windows add to it."""

import codecs
import re
from pathlib import Path

from kernelforge.errors import SpecError, printable

MAX_BYTES = 1 << 20

#: UTF-32 comes first, since its little-endian mark starts with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_SPACES = re.compile("[\u00a0\u2000-\u200a\u202f\u205f\u3000]")
_INVISIBLE = re.compile("[\u200b\u2060\ufeff]")
_FENCE = re.compile(r"(?m)^[ \t]*(```+|~~~+)[ \t]*\w*[ \t]*$")


def _encoding(data: bytes) -> str:
    marked = (encoding for mark, encoding in _MARKS.items() if data.startswith(mark))
    # With no mark, the zero byte of a first ASCII character shows UTF-16.
    return next(marked, {0: "utf-16-be", 1: "utf-16-le"}.get(data.find(b"\0", 0, 2), "utf-8"))


def read_text(path: Path) -> str:
    """Lines keep their numbers."""
    name = printable(str(path))
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise SpecError(f"{name}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise SpecError(f"{name}: over the size limit of 1 MiB a file")
    try:
        text = data.decode(encoding := _encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SpecError(f"{name}:{line}: not {encoding.upper()} text: {error.reason}") from None
    text = _SPACES.sub(" ", _INVISIBLE.sub("", re.sub(r"\r\n?", "\n", text)))
    return _FENCE.sub("", text)
