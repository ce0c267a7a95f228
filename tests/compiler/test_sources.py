"""An object's key covers the code that a kernel takes from other packages, or the kernel is refused."""

import base64
import hashlib
import importlib
import os

import pytest
import torch

import kernelforge
from kernelforge.compiler import sources
from kernelforge.compiler.candidates import Family
from kernelforge.compiler.objects import object_parts
from kernelforge.frontend.loader import load_folder
from kernelforge.keys import Key
from kernelforge.targets import CPU
from tests.helpers import build, cli, cli_json, edit, write_spec


@pytest.fixture
def site(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "site")
    return tmp_path / "site"


@pytest.fixture
def plugin(tmp_path):
    cli("new", tmp_path / "axpy")
    return tmp_path / "axpy"


@pytest.fixture
def spec(tmp_path, plugin):
    return write_spec(tmp_path, "model", "op: axpy, dtypes: float32, shapes: {rows: 1, cols: 8}", plugin=plugin)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def install(site, name, files, requires=()):
    write(site, files)
    rows = []
    for file, text in files.items():
        stated = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
        rows.append(f"{file},sha256={stated},{len(text)}\n")
    metadata = f"Name: {name}\nVersion: 1\n" + "".join(f"Requires-Dist: {each}\n" for each in requires)
    write(site / f"{name}-1.dist-info", {"METADATA": metadata, "RECORD": "".join(rows)})


def use(plugin, statements):
    """The kernel is to compute a + FACTOR * b."""
    edit(plugin / "kernel.py", "def build", f"{statements}\ndef build")
    edit(plugin / "kernel.py", "+ alpha", "+ FACTOR")


def state(plugin):
    """The parts of an object's key, and the name of a family's candidates."""
    importlib.invalidate_caches()
    sources.sources_of.cache_clear()
    op = load_folder(plugin)["axpy"]
    return object_parts(op, CPU), Family(op, Key("axpy", "float32", (), (("cols", 8),)), CPU, ()).name


def changes(plugin, action):
    parts, name = state(plugin)
    action()
    new_parts, new_name = state(plugin)
    changed = sorted({part.removeprefix("the source of ") for part, _ in parts.items() ^ new_parts.items()})
    assert (name != new_name) == bool(changed)
    return changed


def test_an_edit_in_a_package_that_a_kernel_imports_rebuilds_it(site, plugin, spec, cache):
    write(site, {"mylib/__init__.py": "", "mylib/steps.py": "def scaled(x):\n    return x * 2\n"})
    edit(plugin / "kernel.py", "def build", "from mylib.steps import scaled\ndef build")
    edit(plugin / "kernel.py", "alpha * wide(b[row, col])", "scaled(wide(b[row, col]))")
    ones, steps = torch.ones(2, 1, 8), site / "mylib" / "steps.py"
    build(cache, spec)
    assert kernelforge.load(cache).axpy(*ones).mean() == 3

    # With the same size and time, Python would take this bytecode for that of the edited file.
    importlib.import_module("py_compile").compile(steps)
    before = steps.stat()
    edit(steps, "* 2", "* 3")
    os.utime(steps, ns=(before.st_atime_ns, before.st_mtime_ns))
    (change,) = cli_json("explain", spec, "--target", "cpu", "--cache", cache)["libraries"]
    assert change["reasons"] == ["the source of mylib.steps changed"]
    assert build(cache, spec)["compiled"] == 1
    assert kernelforge.load(cache).axpy(*ones).mean() == 4


ONE = "FACTOR = 1"
DYNAMIC = "import importlib\nFACTOR = importlib.import_module({}).FACTOR"


@pytest.mark.parametrize(
    ("statements", "files", "named"),
    [
        ("from alone import FACTOR", {"alone.py": ONE}, "alone"),
        ("import lib.a.b", {"lib/a/__init__.py": ONE, "lib/__init__.py": "", "lib/a/b.py": ""}, "lib.a"),
        ("import space.deep.leaf", {"space/deep/leaf.py": ONE}, "space.deep.leaf"),
        ("import first", {"second.py": ONE, "first.py": "def f():\n    import second"}, "second"),
        (DYNAMIC.format("'lib.a'"), {"lib/a.py": ONE, "lib/__init__.py": ""}, "lib.a"),
        (DYNAMIC.format("f'lib.{NAME}'"), {"lib/a.py": ONE, "lib/__init__.py": ""}, "lib.a"),
        ("import lib", {"lib/a.py": ONE, "lib/__init__.py": DYNAMIC.format("NAME, 'lib'")}, "lib.a"),
        ("import fast", {"fast.abi3.so": ONE}, "fast"),
        ("import lib", {"lib/include/a.cuh": ONE, "lib/__init__.py": ""}, "lib/include/a.cuh"),
        ("import lib", {"lib/data/a.json": ONE, "lib/__init__.py": "NAME = f'{x}.json'"}, "lib/data/a.json"),
    ],
)
def test_a_key_covers_what_is_imported_in_any_way(site, plugin, statements, files, named):
    write(site, files)
    use(plugin, statements)
    assert changes(plugin, lambda: edit(site / next(iter(files)), "1", "2")) == [named]


def test_comments_and_modules_that_are_not_reached_do_not_count(site, plugin):
    write(site, {"lib/__init__.py": "", "lib/a.py": ONE, "lib/b.py": ONE})
    use(plugin, "from lib.a import FACTOR\nimport absent_here, json")
    assert changes(plugin, lambda: write(site, {"lib/a.py": f"{ONE}  # Why.", "lib/b.py": ""})) == []
    assert changes(plugin, lambda: write(site, {"absent_here.py": ""})) == ["absent_here"]


def test_the_environment_counts_where_a_kernel_reads_it(plugin, monkeypatch):
    use(plugin, "import os\nFACTOR = int(os.environ.get('MY_FACTOR', 1))")
    assert changes(plugin, lambda: monkeypatch.setenv("MY_FACTOR", "2")) == ["the environment variable MY_FACTOR"]


def test_torch_counts_by_its_version_and_not_in_the_candidates_name(plugin):
    assert "torch" not in state(plugin)[0]
    use(plugin, "import torch")
    assert state(plugin)[0]["torch"] == importlib.metadata.version("torch")
    assert not any("torch" in name for name in sources.sources_of(load_folder(plugin)["axpy"]).parts)


def test_installed_distributions_count_whole_with_what_they_require(site, plugin):
    install(site, "outer", {"outer/__init__.py": "not even Python"}, ["inner>=1", "unused; extra == 'test'", "absent"])
    install(site, "inner", {"inner_module.py": ONE})
    install(site, "unused", {"unused.py": ONE})
    use(plugin, "import outer")
    assert changes(plugin, lambda: install(site, "inner", {"inner_module.py": "FACTOR = 2"})) == ["the package inner"]
    assert changes(plugin, lambda: install(site, "unused", {"unused.py": "FACTOR = 2"})) == []

    def edit_by_hand(text):
        (site / "inner_module.py").write_text(text)
        later = (site / "inner-1.dist-info" / "RECORD").stat().st_mtime + 1
        os.utime(site / "inner_module.py", (later, later))

    assert changes(plugin, lambda: edit_by_hand("FACTOR = 2")) == []
    assert changes(plugin, lambda: edit_by_hand("FACTOR = 3")) == ["the package inner"]


def test_a_large_package_counts_whole_and_is_not_parsed(site, plugin):
    write(site, {f"big/m{index}.py": ONE for index in range(300)})
    write(site, {"big/__init__.py": "from helper import FACTOR", "helper.py": ONE})
    use(plugin, "import big.m1")
    assert changes(plugin, lambda: edit(site / "big" / "m7.py", "1", "2")) == ["the package big"]
    assert changes(plugin, lambda: edit(site / "helper.py", "1", "2")) == ["the package helper"]
    assert not any(str(site) in path for path in sources.sources_of(load_folder(plugin)["axpy"]).parsed)


@pytest.mark.parametrize(
    ("statements", "named", "advice"),
    [
        (DYNAMIC.format("'neddih'[::-1]"), "hidden.py", "name it in an import statement"),
        ("import sys\nsys.path.append({site!r} + '/aside')\nfrom extra import FACTOR", "extra.py", "on PYTHONPATH"),
        ("FACTOR = int(open({site!r} + '/factor').read())", "factor", "give its path as one string"),
    ],
    ids=["a computed module", "a changed sys.path", "a computed file"],
)
def test_a_kernel_that_reads_what_its_key_lacks_is_refused(site, plugin, spec, cache, statements, named, advice):
    write(site, {"hidden.py": ONE, "aside/extra.py": ONE, "factor": "1"})
    use(plugin, statements.format(site=str(site)))
    error = " ".join(cli("build", spec, "--target", "cpu", "--cache", cache, status=1).stderr.split())
    assert "kernel.py reads" in error and f"{named}, which the build could not foresee" in error and advice in error


def test_a_kernel_may_load_its_own_modules_in_any_way_and_read_the_files_it_names(site, plugin, spec, cache):
    write(site, {"factor.txt": "3"})
    write(plugin, {"beside.py": f"FACTOR = int(open({str(site / 'factor.txt')!r}).read())"})
    use(plugin, "import numpy, os, sys\nsys.path.insert(0, os.path.dirname(__file__))\nfrom beside import FACTOR")
    for factor in (3, 4):
        write(site, {"factor.txt": str(factor)})
        build(cache, spec)
        assert kernelforge.load(cache).axpy(*torch.ones(2, 1, 8)).mean() == 1 + factor
