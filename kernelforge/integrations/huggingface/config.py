"""A Hugging Face `config.json`, whose values are checked as they are read."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from kernelforge.errors import SpecError, printable, quote
from kernelforge.keys import Json
from kernelforge.spec.sizes import MAX_SIZE

_MOST_BYTES = 16 << 20
_MOST_LAYERS = 4096
MODEL_FORMS = "--model takes a config.json on this machine, its folder, or a model's id in the Hugging Face cache"


class ModelConfig(NamedTuple):
    """A config, or a section of one."""

    path: Path
    values: Json

    def error(self, problem: str) -> SpecError:
        return SpecError(f"{printable(str(self.path))}: {problem}")

    def wrong(self, name: str, wanted: str) -> SpecError:
        value = self.values[name]
        return self.error(f"{name} must be {wanted}, not {quote(str(value))}")

    def get(self, name: str) -> Any:
        return self.values.get(name)

    def with_values(self, values: Json) -> "ModelConfig":
        return self._replace(values=self.values | values)

    def section(self, name: str) -> "ModelConfig":
        """An object within it, which is empty if it is missing or null."""
        if not isinstance(self.get(name), dict | None):
            raise self.wrong(name, "an object")
        return self._replace(values=self.get(name) or {})

    def text(self, name: str) -> str | None:
        if not isinstance(value := self.get(name), str | None):
            raise self.wrong(name, "a name")
        return value

    def flag(self, name: str) -> bool:
        if not isinstance(value := self.get(name), bool | None):
            raise self.wrong(name, "true or false")
        return bool(value)

    def size(self, name: str, least: int = 1) -> int:
        if (value := self.get(name)) is None:
            raise self.error(f'it has no "{name}"')
        if type(value) is not int or not least <= value <= MAX_SIZE:
            raise self.wrong(name, "a positive integer" if least else "0 or a positive integer")
        return value

    def share(self, name: str, tp: int, *, times: int = 1, least: int = 1) -> int:
        """One GPU's part of a size, or of a multiple of it."""
        size = self.size(name, least)
        if size * times % tp:
            raise self.error(f"--tp {tp} does not divide {name}={size}" + (f" times {times}" if times != 1 else ""))
        return size * times // tp

    def layers(self) -> range:
        if (count := self.size("num_hidden_layers")) > _MOST_LAYERS:
            raise self.wrong("num_hidden_layers", f"at most {_MOST_LAYERS}")
        return range(count)

    def layer_numbers(self, name: str) -> set[int] | None:
        if (value := self.get(name)) is None:
            return None
        if not isinstance(value, list) or any(type(number) is not int for number in value):
            raise self.wrong(name, "a list of layer numbers")
        return set(value)

    def for_each_layer(self, name: str, *kinds: type) -> list[Any] | None:
        """A list with a value of one of these kinds for each layer."""
        if (value := self.get(name)) is None:
            return None
        count = len(self.layers())
        if not isinstance(value, list) or len(value) < count or not all(isinstance(each, kinds) for each in value):
            raise self.wrong(name, f"a list with a {'name' if str in kinds else 'number'} for each of {count} layers")
        return value[:count]


def read_config(path: Path) -> ModelConfig:
    """`path` is the file, or its folder."""
    config = ModelConfig(path / "config.json" if os.path.isdir(path) else path, {})
    try:
        with config.path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        document = json.loads(data) if len(data) <= _MOST_BYTES else None
    except OSError as error:
        raise config.error(f"{error.strerror}; {MODEL_FORMS}") from None
    except (RecursionError, ValueError) as error:
        raise config.error(f"this is not JSON: {error}") from None
    if not isinstance(document, dict):
        raise config.error(f"a model's config is a JSON object of at most {_MOST_BYTES >> 20} MiB")
    return config.with_values(document)
