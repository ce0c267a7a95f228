"""YAML as nodes that know their file and line. Scalars stay text, so YAML never guesses a type."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import yaml

from kernelforge.errors import SpecError, printable, quote, unknown_name

MAX_BYTES = 1 << 20
MAX_DEPTH = 16

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {_TAG + name for name in ("map", "seq", "str", "int", "float", "bool", "null", "timestamp", "value")}


class _File(NamedTuple):
    path: str
    #: Mappings with their merge keys resolved. Without it, merges of merges would take exponential time.
    merged: dict[int, dict[str, tuple["Node", "Node"]]]


class Node(NamedTuple):
    file: _File
    raw: yaml.Node

    def error(self, message: str) -> SpecError:
        return SpecError(f"{self.file.path}:{self.raw.start_mark.line + 1}: {message}")

    def _expect(self, kind: type[yaml.Node], what: str, wanted: str) -> None:
        if self.raw.tag not in _PLAIN_TAGS:
            raise self.error(f"{what} has the tag {quote(self.raw.tag)}, but a spec is plain data")
        if self.raw.tag == _TAG + "null" or not self.raw.value:
            raise self.error(f"{what} is empty; it must be {wanted}")
        if not isinstance(self.raw, kind):
            found = {"MappingNode": "a mapping", "SequenceNode": "a list"}.get(type(self.raw).__name__)
            raise self.error(f"{what} must be {wanted}, not {found or quote(self.raw.value)}")

    def text(self, what: str, wanted: str = "a name") -> str:
        self._expect(yaml.ScalarNode, what, wanted)
        return str(self.raw.value).strip()

    def items(self, what: str) -> list["Node"]:
        """The items of a list. A single value stands for a list of one."""
        if not isinstance(self.raw, yaml.SequenceNode):
            return [self]
        self._expect(yaml.SequenceNode, what, "a list of one or more values")
        return [Node(self.file, item) for item in self.raw.value]

    def names(self, owner: str, kind: str, known: Iterable[str]) -> tuple[str, ...]:
        """One or more of the known names, each once."""
        names = {item.text(kind): item for item in self.items(f"the {kind} list")}
        for name, item in names.items():
            if name not in known:
                raise item.error(unknown_name(owner, kind, name, known))
        return tuple(names)

    def fields(self, owner: str, kind: str, known: Iterable[str], required: Iterable[str] = ()) -> dict[str, "Node"]:
        """A mapping whose keys are all known."""
        pairs = self._pairs(owner, kind, 0)
        for name, (key, _) in pairs.items():
            if name not in known:
                raise key.error(unknown_name(owner, kind, name, known))
        for name in required:
            if name not in pairs:
                raise self.error(f'{owner} needs the {kind} "{name}"')
        return {name: value for name, (_, value) in pairs.items()}

    def _pairs(self, owner: str, kind: str, depth: int) -> dict[str, tuple["Node", "Node"]]:
        if id(self.raw) in self.file.merged:
            return self.file.merged[id(self.raw)]
        if depth > MAX_DEPTH:
            raise self.error(f"merge keys are over the nesting limit of {MAX_DEPTH}")
        self._expect(yaml.MappingNode, "this value", f"a mapping with the {kind}s of {owner}")
        own: dict[str, tuple[Node, Node]] = {}
        inherited: dict[str, tuple[Node, Node]] = {}
        for raw_key, raw_value in self.raw.value:
            key, value = Node(self.file, raw_key), Node(self.file, raw_value)
            if raw_key.tag == _TAG + "merge":
                for source in value.items("a merge"):
                    inherited = source._pairs(owner, kind, depth + 1) | inherited
            elif (name := key.text("a key")) in own:
                raise key.error(f"{quote(name)} is given twice; the first is on line {_line(own[name][0].raw)}")
            else:
                own[name] = key, value
        self.file.merged[id(self.raw)] = inherited | own
        return self.file.merged[id(self.raw)]


def _line(raw: yaml.Node) -> int:
    return raw.start_mark.line + 1


def read_yaml(path: Path) -> Node:
    name = printable(str(path))
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise SpecError(f"{name}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise SpecError(f"{name}: over the size limit of 1 MiB a file")
    try:
        _check_depth(name, data)
        root = yaml.compose(data, Loader=_LOADER)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        # The scanner reads ahead, and may reach a limit of its own before the events reach ours.
        if "nesting depth" in str(error.problem):
            raise _too_deep(name, line) from None
        cause = ", ".join(filter(None, (error.context, error.problem)))
        hint = " (indent with spaces, not tabs)" if re.search(rb"(?m)^ *\t", data) else ""
        raise SpecError(f"{name}:{line}: not valid YAML: {printable(cause)}{hint}") from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise SpecError(f"{name}:{line}: not UTF-8 text: {error.reason}") from None
    if root is None:
        raise SpecError(f'{name}:1: the spec is empty; it needs the key "kernels"')
    return Node(_File(name, {}), root)


def _check_depth(name: str, data: bytes) -> None:
    """Composing recurses, so depth is measured first on the flat stream of events."""
    depth = 0
    for event in yaml.parse(data, Loader=_LOADER):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise _too_deep(name, event.start_mark.line + 1 if event.start_mark else 1)


def _too_deep(name: str, line: int) -> SpecError:
    return SpecError(f"{name}:{line}: over the nesting limit of {MAX_DEPTH}")
