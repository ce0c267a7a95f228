"""All the source that shapes an op's kernels, in whatever package. It is found without being imported.

| Code that a kernel imports | What counts |
|---|---|
| The op's own, kernelforge's, and a small package's that is not installed | Each module that is reached, as parsed |
| An installed distribution | All its files, and those of the distributions that it requires |
| A large package that is not installed | The bytes of all its code, and all of each package that this imports |
| Python, TileLang and torch | Nothing here. An object's key has the versions of the last two. |

Whatever else a kernel turns out to read is refused, by reads.py.
"""

import ast
import functools
import importlib.util
import os
import pkgutil
import re
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import NamedTuple

from kernelforge.compiler import distributions
from kernelforge.compiler.digest import digest, read_file, read_module
from kernelforge.frontend.declaration import Op
from kernelforge.frontend.loader import FOLDER, NATIVE_SUFFIXES
from kernelforge.store.files import checksum

#: The packages that count by their versions alone.
TOOLS = ("tilelang", "tvm", "tvm_ffi", "torch")
CODE_SUFFIXES = (".py", ".pyc", ".so", *NATIVE_SUFFIXES)
#: A package of more modules than this is not parsed.
_MOST_MODULES = 200
_STANDARD_LIBRARY = os.path.realpath(sysconfig.get_path("stdlib")) + os.sep
#: With any of these, a module can load code that no import statement names.
_LOADERS = {"import_module", "__import__", "spec_from_file_location", "run_path", "run_module", "exec", "sys.path"}
_ENVIRONMENT = {"os.environ", "environ", "os.environ.get", "environ.get", "os.getenv", "getenv"}
#: A worker, or TileLang in it, sets these itself.
_WORKERS_VARIABLES = re.compile(
    r"CUDA_VISIBLE_DEVICES|TMPDIR|PYTHONPATH|PATH|TORCH_CUDA_ARCH_LIST|(TILELANG|TVM|TL)_\w+"
)
_FILE_NAME = re.compile(r"[^\n\0]{0,255}\.[A-Za-z]\w{0,11}")
_IMPORT_LINE = re.compile(rb"^[ \t]*(?:from[ \t]+(\w[\w.]*)[ \t]+import\b|import[ \t]+(\w[\w.]*))", re.MULTILINE)


class Sources(NamedTuple):
    #: A digest of each part, by the name that `explain` gives it.
    parts: dict[str, str]
    digest: str
    imports_torch: bool
    #: The real paths of the files that those cover, but for kernelforge's, and of the ones that were parsed.
    files: frozenset[str]
    parsed: frozenset[str]


@functools.cache
def sources_of(op: Op) -> Sources:
    """They are read once, so that all the keys of a build agree. `sources_of.cache_clear()` has them read again."""
    search = _Search(op)
    parts = {f"the source of {name}": each[:16] for name, each in search.digests.items()}
    if op.plugin == FOLDER:
        parts = {name.replace(op.package, op.name): each for name, each in parts.items()}
    parts |= {f"the environment variable {name}": digest(os.environ[name])[:16] for name in search.variables}
    parts = dict(sorted(parts.items()))
    return Sources(parts, digest(parts)[:16], search.imports_torch, frozenset(search.files), frozenset(search.parsed))


def is_standard(path: str) -> bool:
    """Whether a real path is in Python's standard library."""
    below = path.removeprefix(_STANDARD_LIBRARY)
    return below != path and not below.startswith(("site-packages", "dist-packages"))


def find_top(name: str) -> ModuleSpec | None:
    try:
        return importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None


class _Module(NamedTuple):
    name: str
    path: Path

    @property
    def is_package(self) -> bool:
        return self.path.name.startswith("__init__.")


def _modules_run_by(name: str) -> list[_Module]:
    """The files that importing a name would run: those of the packages above it, and then its own."""
    top, *rest = name.split(".")
    spec, found = find_top(top), []
    while spec:
        if spec.origin and os.path.isfile(spec.origin):
            found.append(_Module(spec.name, Path(spec.origin)))
        if not rest:
            break
        child = f"{spec.name}.{rest.pop(0)}"
        finders = filter(None, map(pkgutil.get_importer, spec.submodule_search_locations or ()))
        specs = [each for finder in finders if (each := finder.find_spec(child, None))]
        spec = next((each for each in specs if each.origin), None)
        if specs and not spec:
            # A namespace package has no file, and may have several folders.
            spec = ModuleSpec(child, None)
            spec.submodule_search_locations = [path for each in specs for path in each.submodule_search_locations or ()]
    return found


def _files_below(folder: Path) -> list[Path]:
    """Hidden files, bytecode caches and virtual environments are left out."""
    found = []
    for root, folders, names in os.walk(folder):
        visible = [name for name in folders if name[0] != "." and name != "__pycache__"]
        folders[:] = [name for name in visible if not os.path.exists(os.path.join(root, name, "pyvenv.cfg"))]
        found += [Path(root, name) for name in names if name[0] != "."]
    return sorted(found)


class _Hints(NamedTuple):
    """What a module may depend on beside its import statements."""

    loads_code: bool
    #: The modules that it imports by a string, and the packages of which it computes a module's name.
    modules: list[str]
    packages: list[str]
    #: Its strings that could be a file's path, or the end of one.
    file_names: list[str]
    variables: list[str]


def _string(node: ast.AST) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _dotted(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _writes_a_file(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call):
        return False
    callee = _dotted(node.func).rpartition(".")[2]
    words = map(_string, [*node.args, *(keyword.value for keyword in node.keywords)])
    has_write_mode = any(re.fullmatch(r"[wax][bt+]*", word) for word in words)
    return callee in ("write_text", "write_bytes", "touch") or (callee == "open" and has_write_mode)


@functools.cache
def _hints(source: bytes) -> _Hints:
    loads_code = writes = False
    modules, packages, file_names, variables = [], [], [], []
    for node in ast.walk(ast.parse(source)):
        name = node.name if isinstance(node, ast.alias) else _dotted(node)
        loads_code = loads_code or name in _LOADERS or name.rpartition(".")[2] in _LOADERS
        writes = writes or _writes_a_file(node)
        if _FILE_NAME.fullmatch(_string(node)):
            file_names.append(_string(node))
        elif isinstance(node, ast.Subscript) and _dotted(node.value) in _ENVIRONMENT:
            variables.append(_string(node.slice))
        elif isinstance(node, ast.Call) and node.args:
            callee, first = _dotted(node.func), node.args[0]
            if callee in _ENVIRONMENT:
                variables.append(_string(first))
            elif callee.endswith(("import_module", "__import__")):
                modules.append(_string(first))
                if isinstance(first, ast.JoinedStr) and first.values:
                    packages.append(_string(first.values[0]).rpartition(".")[0])
    if writes:
        # One of them may be a log, which changes with every build.
        file_names = [name for name in file_names if not os.path.isabs(name)]
    return _Hints(loads_code, modules, packages, file_names, variables)


class _Search:
    def __init__(self, op: Op) -> None:
        self.digests: dict[str, str] = {}
        self.files: set[str] = set()
        self.parsed: set[str] = set()
        self.variables: set[str] = set()
        self.imports_torch = False
        self._package = op.package
        self._files_below = functools.cache(_files_below)
        self._installed = functools.cache(distributions.owner)
        #: Each name that is imported, and whether its importer was parsed. If not, neither is it.
        self._pending = [(f"{op.package}.kernel", True), (f"{op.package}.cpu", True)]
        self._folder = None
        if spec := importlib.util.find_spec(op.package):
            self._folder = Path(next(iter(spec.submodule_search_locations or ())))
            # There is no telling which of these a kernel reads.
            self._add_files("", self._folder, (".so", *NATIVE_SUFFIXES))
        seen = set()
        while self._pending:
            if (item := self._pending.pop()) not in seen:
                seen.add(item)
                self._visit(*item)

    def _visit(self, name: str, may_parse: bool) -> None:
        top = name.partition(".")[0]
        if top == "kernelforge":
            if name not in self.digests and (code := read_module(name)):
                self.digests[name] = code.digest
                self._pending += [(each, True) for each in code.imports if each.partition(".")[0] == top]
        elif top in TOOLS:
            self.imports_torch = self.imports_torch or top == "torch"
        elif top.isidentifier() and (modules := _modules_run_by(name)):
            outermost, is_own = modules[0], top == self._package.partition(".")[0]
            if top in sys.stdlib_module_names and is_standard(os.path.realpath(outermost.path)):
                return
            # A plugin that puts its own folder on `sys.path` has all its modules counted, under their usual names.
            if not is_own and self._folder and outermost.path.is_relative_to(self._folder):
                return
            is_small = is_own or may_parse
            if is_small and not is_own:
                is_small = self._installed(*outermost) is None
            if is_small and outermost.is_package:
                is_small = len(self._python_files(outermost.path.parent)) <= _MOST_MODULES
            if not is_small:
                self._add_whole(outermost)
            for module in modules:
                if self._folder and module.path.is_relative_to(self._folder):
                    self._add_module(module, _Module(self._package, self._folder / "__init__.py"))
                elif is_small:
                    self._add_module(module, outermost)

    def _python_files(self, folder: Path) -> list[Path]:
        return [path for path in self._files_below(folder) if path.suffix == ".py"]

    def _add_file(self, name: str, path: Path) -> None:
        if name not in self.digests and os.path.isfile(path):
            self.digests[name] = checksum(path.read_bytes())
            self.files.add(os.path.realpath(path))

    def _add_files(self, prefix: str, folder: Path, endings: tuple[str, ...]) -> None:
        for path in self._files_below(folder):
            if path.name.endswith(endings) and path.suffix != ".py":
                self._add_file(prefix + path.relative_to(folder).as_posix(), path)

    def _add_module(self, module: _Module, package: _Module) -> None:
        """`package` is the op's own or a top-level one. It is the module itself where that stands alone."""
        if module.name in self.digests:
            return
        try:
            code, hints = read_file(*module), _hints(module.path.read_bytes())
        except (SyntaxError, ValueError, ImportError):
            # It is compiled, or else importing it would fail and say why.
            self._add_file(module.name, module.path)
            return
        self.digests[module.name] = code.digest
        self.files.add(os.path.realpath(module.path))
        self.parsed.add(os.path.realpath(module.path))
        self.variables.update(
            name for name in hints.variables if name in os.environ and not _WORKERS_VARIABLES.fullmatch(name)
        )
        names = [*code.imports, *hints.modules]
        for name in filter(None, hints.packages):
            names += [each for found in _modules_run_by(name)[-1:] for each in self._names_in(found)]
        if hints.loads_code:
            names += self._names_in(package)
        self._pending += [(name, True) for name in names]

        for name in hints.file_names:
            # The digest tells apart two files of one name, and keeps paths out of the manifest.
            self._add_file(f"{Path(name).name} ({module.name}, {digest(name)[:4]})", module.path.parent / name)
        if package.is_package:
            endings = (".so", *NATIVE_SUFFIXES, *(Path(name).name for name in hints.file_names))
            prefix = "" if package.name == self._package else f"{package.name}/"
            self._add_files(prefix, package.path.parent, endings)

    def _names_in(self, package: _Module) -> Iterator[str]:
        folder = package.path.parent
        for path in self._python_files(folder) if package.is_package else ():
            yield ".".join([package.name, *path.relative_to(folder).with_suffix("").parts]).removesuffix(".__init__")

    def _add_whole(self, package: _Module) -> None:
        if installed := self._installed(*package):
            for each in distributions.with_requirements(installed):
                if each.name in distributions.TOOLS:
                    self.imports_torch = self.imports_torch or each.name == "torch"
                elif (name := f"the package {each.name}") not in self.digests:
                    self.digests[name], paths = distributions.contents(each)
                    self.files.update(paths)
        elif (name := f"the package {package.name}") not in self.digests:
            folder, checksums = package.path.parent, {}
            for path in self._files_below(folder) if package.is_package else [package.path]:
                if path.suffix in CODE_SUFFIXES and path.is_file():
                    checksums[path.relative_to(folder).as_posix()] = checksum(data := path.read_bytes())
                    self.files.add(os.path.realpath(path))
                    imported = _IMPORT_LINE.findall(data) if path.suffix == ".py" else []
                    self._pending += [(b"".join(groups).decode(), False) for groups in imported]
            self.digests[name] = digest(checksums)
        self._pending.append(("kernelforge.plugin.dsl", True))
