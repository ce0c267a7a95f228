"""A spec's file as plain text, less what editors, web pages and chat windows add to it."""

import json
import re
from pathlib import Path

from kernelforge.errors import SpecError, printable

MAX_BYTES = 1 << 20

_SPACES = re.compile("[\u00a0\u2000-\u200a\u202f\u205f\u3000]")
_INVISIBLE = re.compile("[\u200b\u2060\ufeff]")
_FENCE = re.compile(r"(?m)^[ \t]*(```+|~~~+)[ \t]*\w*[ \t]*$")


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
        # YAML shares JSON's rule: a byte order mark, or else the zero bytes of a first ASCII character.
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise SpecError(f"{name}:{line}: not {error.encoding.upper()} text: {error.reason}") from None
    text = _SPACES.sub(" ", _INVISIBLE.sub("", re.sub(r"\r\n?", "\n", text)))
    return _FENCE.sub("", text)
