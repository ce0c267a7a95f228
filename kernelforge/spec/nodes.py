"""YAML as nodes that know their file and line. Scalars stay text, so YAML never guesses a type."""

import keyword
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import yaml

from kernelforge.errors import SpecError, printable, quote, unknown_name
from kernelforge.spec.text import read_text

MAX_DEPTH = 16
MAX_VALUES = 250_000

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]")
_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {_TAG + name for name in ("map", "seq", "str", "int", "float", "bool", "null", "timestamp", "value")}


class _File(NamedTuple):
    path: str
    #: Mappings with their merge keys resolved. Without it, merges of merges would take exponential time.
    merged: dict[object, dict[str, tuple["Node", "Node"]]]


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

    def literal(self, what: str) -> tuple[str, bool]:
        """The text of a value that may be null or empty, and whether it is in quotes."""
        if not isinstance(self.raw, yaml.ScalarNode) or self.raw.tag not in _PLAIN_TAGS:
            self._expect(yaml.ScalarNode, what, "a number, a boolean, null or a string")
        return str(self.raw.value), bool(getattr(self.raw, "style", None))

    def items(self, what: str) -> list["Node"]:
        """The items of a list. A single value stands for a list of one."""
        if not isinstance(self.raw, yaml.SequenceNode):
            return [self]
        self._expect(yaml.SequenceNode, what, "a list of one or more values")
        return [Node(self.file, item) for item in self.raw.value]

    def _known_as(self, owner: str, kind: str, known: Iterable[str], aliases: Mapping[str, str] | None = None) -> str:
        """The known name that this stands for, in any letter case."""
        text = self.text(kind)
        if text in known:
            return text
        for wanted in (text.lower(), (aliases or {}).get(text.lower())):
            for name in known:
                if name.lower() == wanted:
                    return name
        raise self.error(unknown_name(owner, kind, text, known))

    def names(
        self, owner: str, kind: str, known: Iterable[str], aliases: Mapping[str, str] | None = None
    ) -> tuple[str, ...]:
        """One or more of the known names, each once."""
        items = self.items(f"the {kind} list")
        return tuple(dict.fromkeys(item._known_as(owner, kind, known, aliases) for item in items))

    def fields(self, owner: str, kind: str, known: Iterable[str], required: Iterable[str] = ()) -> dict[str, "Node"]:
        """A mapping whose keys are all known."""
        fields = {key._known_as(owner, kind, known): value for key, value in self._pairs(owner, kind, 0).values()}
        for name in required:
            if name not in fields:
                raise self.error(f'{owner} needs the {kind} "{name}"')
        return fields

    def has(self, key: str) -> bool:
        """Whether it is a mapping with that key."""
        return (
            isinstance(self.raw, yaml.MappingNode)
            and bool(self.raw.value)
            and key in self._pairs("a kernel entry", "key", 0)
        )

    def named(self, what: str) -> dict[str, "Node"]:
        """A mapping of Python's names, which may be empty. Their letter case counts."""
        if isinstance(self.raw, yaml.MappingNode) and not self.raw.value:
            return {}
        pairs = self._pairs(what, "name", 0, str)
        for name, (key, _) in pairs.items():
            if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or keyword.iskeyword(name):
                raise key.error(f"{quote(name)} is not a plain name, as those under {what} must be")
        return {name: value for name, (_, value) in pairs.items()}

    def _pairs(
        self, owner: str, kind: str, depth: int, fold: Callable[[str], str] = str.lower
    ) -> dict[str, tuple["Node", "Node"]]:
        if (id(self.raw), fold) in self.file.merged:
            return self.file.merged[id(self.raw), fold]
        if depth > MAX_DEPTH:
            raise self.error(f"merge keys are over the nesting limit of {MAX_DEPTH}")
        self._expect(yaml.MappingNode, "this value", f"a mapping with the {kind}s of {owner}")
        own: dict[str, tuple[Node, Node]] = {}
        inherited: dict[str, tuple[Node, Node]] = {}
        for raw_key, raw_value in self.raw.value:
            key, value = Node(self.file, raw_key), Node(self.file, raw_value)
            if raw_key.tag == _TAG + "merge":
                for source in value.items("a merge"):
                    inherited = source._pairs(owner, kind, depth + 1, fold) | inherited
            elif (name := fold(key.text("a key"))) in own:
                raise key.error(f"{quote(name)} is given twice; the first is on line {_line(own[name][0].raw)}")
            else:
                own[name] = key, value
        self.file.merged[id(self.raw), fold] = inherited | own
        return self.file.merged[id(self.raw), fold]


def _line(raw: yaml.Node) -> int:
    return raw.start_mark.line + 1


def read_yaml(path: Path) -> Node:
    name, text = printable(str(path)), read_text(path)
    try:
        _check_limits(name, text)
        root = yaml.compose(text, Loader=_LOADER)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        # The scanner reads ahead, and may reach a limit of its own before the events reach ours.
        if "nesting depth" in str(error.problem):
            raise _too_deep(name, line) from None
        cause = ", ".join(filter(None, (error.context, error.problem)))
        lines = text.split("\n")
        hint = " (indent with spaces, not tabs)" if line <= len(lines) and "\t" in lines[line - 1] else ""
        raise SpecError(f"{name}:{line}: not valid YAML: {printable(cause)}{hint}") from None
    except yaml.reader.ReaderError as error:
        found = _CONTROL.search(text)
        line, which = text.count("\n", 0, found.start() if found else 0) + 1, quote(found[0] if found else "")
        raise SpecError(f"{name}:{line}: not plain text: {error.reason} ({which})") from None
    if root is None:
        raise SpecError(f'{name}:1: the spec is empty; it needs the key "kernels"')
    return Node(_File(name, {}), root)


def count_values(text: str) -> int:
    """As the limit counts them, in YAML that has no aliases."""
    return sum(isinstance(event, yaml.NodeEvent) for event in yaml.parse(text, Loader=_LOADER))


def _check_limits(name: str, text: str) -> None:
    """Composing recurses, and an alias can stand for any amount, so both are measured on the flat stream of events."""
    values = 0
    sizes: dict[str | None, int] = {}
    # The anchor of each list and mapping that is open, and the count of values before it.
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, Loader=_LOADER):
        if isinstance(event, yaml.ScalarEvent):
            values += 1
        elif isinstance(event, yaml.AliasEvent):
            values += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        if values > MAX_VALUES or len(opened) > MAX_DEPTH:
            line = event.start_mark.line + 1 if event.start_mark else 1
            if values <= MAX_VALUES:
                raise _too_deep(name, line)
            raise SpecError(f"{name}:{line}: over the limit of {MAX_VALUES:,} values a spec, with aliases written out")


def _too_deep(name: str, line: int) -> SpecError:
    return SpecError(f"{name}:{line}: over the nesting limit of {MAX_DEPTH}")
