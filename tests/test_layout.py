"""The package's imports, lazy ones too, read from its source."""

import ast
import graphlib

import pytest

from tests.helpers import ROOT

#: A package imports only from those after it. The modules at the top of kernelforge/ come after them all.
LAYERS = [
    "cli",
    "bench",
    "tuner",
    "compiler",
    "workers",
    "integrations",
    "spec",
    "ops",
    "plugin",
    "frontend",
    "runtime",
    "store",
    "signature",
]
#: The runtime reads an op's declaration and reference on a miss, and programs when it intercepts.
EXCEPTIONS = {("runtime", "frontend")}
#: These gather what is below them.
ENTRY_POINTS = {"kernelforge", "kernelforge.__main__"}


def statements(node):
    """Every import that can run. Those that only a type checker reads cannot make a cycle."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield node
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if is_for_types else ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from statements(child)


def read_imports(package):
    """For each module of a package's folder, the modules of that package which it imports."""
    paths = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in package.rglob("*.py")
    }
    imports = {}
    for module, path in paths.items():
        found = set()
        for statement in statements(ast.parse(path.read_bytes())):
            if isinstance(statement, ast.Import):
                found.update(alias.name for alias in statement.names)
                continue
            base = list(path.parents[statement.level - 1].relative_to(package.parent).parts) if statement.level else []
            source = ".".join([*base, statement.module] if statement.module else base)
            for alias in statement.names:
                found.add(f"{source}.{alias.name}" if f"{source}.{alias.name}" in paths else source)
        imports[module] = found & paths.keys()
    return imports


def find_cycle(imports):
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return None


def upward_imports(imports):
    def package(module):
        return module.partition(".")[2].partition(".")[0]

    def depth(module):
        if module in ENTRY_POINTS:
            return -1
        return LAYERS.index(package(module)) if package(module) in LAYERS else len(LAYERS)

    return sorted(
        f"{module} imports {other}"
        for module, others in imports.items()
        for other in others
        if depth(other) < depth(module) and (package(module), package(other)) not in EXCEPTIONS
    )


@pytest.fixture(scope="module")
def imports():
    return read_imports(ROOT / "kernelforge")


def test_every_package_has_a_layer():
    assert {path.parent.name for path in ROOT.glob("kernelforge/*/__init__.py")} == set(LAYERS)


def test_no_modules_import_each_other(imports):
    assert find_cycle(imports) is None


def test_no_package_imports_one_above_it(imports):
    assert upward_imports(imports) == []


def test_lazy_and_relative_imports_count_and_those_for_types_do_not(tmp_path):
    sources = {
        "cli/ls.py": "import kernelforge.store.cache",
        "store/cache.py": "from . import files\nif TYPE_CHECKING:\n    import kernelforge.cli.ls",
        "store/files.py": "def read():\n    from ..cli.ls import ls",
    }
    for name, text in sources.items():
        (tmp_path / "kernelforge" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "kernelforge" / name).write_text(text)
    imports = read_imports(tmp_path / "kernelforge")
    assert set(find_cycle(imports)) == imports.keys()
    assert upward_imports(imports) == ["kernelforge.store.files imports kernelforge.cli.ls"]
