"""The values of a `jit` entry's arguments, as the text that keys hold: JSON, but with plain words unquoted."""

import json
import re

Literal = int | float | bool | str | None
_WORD = re.compile(r"(?!(true|false|null|NaN|Infinity)\Z)[A-Za-z_][A-Za-z0-9_.]*")


def to_text(value: Literal) -> str:
    return value if isinstance(value, str) and _WORD.fullmatch(value) else json.dumps(value)


def from_text(text: str) -> Literal:
    value: Literal = text if _WORD.fullmatch(text) else json.loads(text)
    return value
