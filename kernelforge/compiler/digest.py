"""Digests of what shapes a binary. Source is read without being imported."""

import ast
import functools
import importlib.util
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelforge.store.files import checksum

_ROOT = str(Path(__file__).parent.parent.parent)
_OWN_IMPORT = re.compile(r"^ *from (kernelforge[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_FOR_TYPES = re.compile(r"^if TYPE_CHECKING:\n(?:(?:    .*)?\n)+", re.MULTILINE)


class Code(NamedTuple):
    """What one module's source says."""

    digest: str
    #: The names that it imports. Some are not those of modules.
    imports: Sequence[str]


def digest(*parts: object) -> str:
    return checksum(json.dumps(parts).encode())


@functools.cache
def compiler_digest(module: str) -> str:
    """A digest of one of the compiler's modules and of those that it imports from kernelforge.

    It is of their text, since parsing them all would be a quarter of a build that has nothing to do.
    """
    return digest(sorted(reachable(module, read_own_text).values()))


def read_own_text(module: str) -> Code | None:
    """A module of kernelforge, whose imports are absolute and laid out by its formatter."""
    base = os.path.join(_ROOT, *module.split("."))
    for path in (f"{base}/__init__.py", f"{base}.py"):
        if os.path.isfile(path):
            text, imports = Path(path).read_text(encoding="utf-8"), []
            for source, names in _OWN_IMPORT.findall(_FOR_TYPES.sub("", text)):
                imports += [source, *(f"{source}.{name}" for name in re.findall(r"\w+", names))]
            return Code(checksum(text.encode()), imports)
    return None


def module_digests(module: str) -> dict[str, str]:
    """The digests of a module's code and of the modules that it imports from its own package or from kernelforge.

    Comments, docstrings, layout, paths and the version of Python do not count.
    """
    return reachable(module, read_module)


def reachable(module: str, read: Callable[[str], Code | None]) -> dict[str, str]:
    """The digest of a module, and of each one that it leads to within its own package and kernelforge."""
    roots = {module.partition(".")[0], "kernelforge"}
    seen: dict[str, str] = {}
    pending = [module]
    while pending:
        name = pending.pop()
        if name not in seen and name.partition(".")[0] in roots and (code := read(name)):
            seen[name] = code.digest
            pending += code.imports
    return dict(sorted(seen.items()))


def read_module(module: str, folders: Iterable[str | Path] | None = None) -> Code | None:
    """`folders` are those of its top-level package, by default the ones that an import would use."""
    top, *rest = module.split(".")
    if folders is None:
        spec = importlib.util.find_spec(top)
        folders = spec.submodule_search_locations if spec else None
    for folder in folders or ():
        base = Path(folder, *rest)
        for path in (base / "__init__.py", base.with_suffix(".py")):
            if path.is_file():
                return read_file(module, path)
    return None


def read_file(module: str, path: Path) -> Code:
    return _read(path.read_bytes(), module if path.name == "__init__.py" else module.rpartition(".")[0])


@functools.cache
def _read(source: bytes, package: str) -> Code:
    """Tuning records of format 1 hold digests that were made this way, so it must not change."""
    imported: list[str] = []

    def plain(node: object) -> object:
        if isinstance(node, list):
            return [plain(item) for item in node if not _is_inert(item)]
        if not isinstance(node, ast.AST):
            return repr(node)
        imported.extend(_imports(node, package))
        # Newer Pythons add fields, which are empty in code that older ones can parse.
        fields = {name: plain(value) for name, value in ast.iter_fields(node) if value is not None and value != []}
        return [type(node).__name__, sorted(fields.items())]

    return Code(digest(plain(ast.parse(source))), imported)


def _is_inert(node: object) -> bool:
    if isinstance(node, ast.If):
        return isinstance(node.test, ast.Name) and node.test.id == "TYPE_CHECKING" and not node.orelse
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _imports(node: ast.AST, package: str) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        yield module
        yield from (f"{module}.{alias.name}" for alias in node.names)
