"""Digests of what shapes a binary. Source is read without being imported."""

import ast
import functools
import importlib.util
import json
from collections.abc import Iterator
from pathlib import Path

from kernelforge.store.files import checksum


def digest(*parts: object) -> str:
    return checksum(json.dumps(parts).encode())


def source_digest(module: str) -> str:
    """A digest of a module's code and that of the modules it imports from its own package or from kernelforge.

    Comments, docstrings, layout, paths and the version of Python do not count.
    """
    return digest(sorted(module_digests(module).values()))


def module_digests(module: str) -> dict[str, str]:
    """The parts of `source_digest`, by module."""
    roots = {module.partition(".")[0], "kernelforge"}
    seen: dict[str, str] = {}
    pending = [module]
    while pending:
        name = pending.pop()
        if name in seen or name.partition(".")[0] not in roots or (path := _locate(name)) is None:
            continue
        package = name if path.name == "__init__.py" else name.rpartition(".")[0]
        seen[name], imported = _read(path.read_bytes(), package)
        pending += imported
    return dict(sorted(seen.items()))


def _locate(module: str) -> Path | None:
    top, *rest = module.split(".")
    spec = importlib.util.find_spec(top)
    for folder in (spec and spec.submodule_search_locations) or ():
        base = Path(folder, *rest)
        for path in (base / "__init__.py", base.with_suffix(".py")):
            if path.is_file():
                return path
    return None


@functools.cache
def _read(source: bytes, package: str) -> tuple[str, list[str]]:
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

    return digest(plain(ast.parse(source))), imported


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
