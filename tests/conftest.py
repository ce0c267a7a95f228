import contextlib
import functools
import shutil
import subprocess

import filelock
import hypothesis
import pytest
import torch

import kernelforge
from kernelforge.compiler.build import Builder
from kernelforge.frontend.loader import known_ops
from kernelforge.store.cache import Cache
from kernelforge.targets import CPU, TARGETS
from kernelforge.tuner.device import find_device
from tests import compile_cache
from tests.helpers import OPS, ROOT, add_spec, build, specs_of

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "cold: really runs the compilers, and takes nothing from the shared compile cache"
    )
    compile_cache.prune()
    compile_cache.use()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _own_default_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELFORGE_CACHE", str(tmp_path / "default-cache"))
    monkeypatch.delenv("KERNELFORGE_TRUST", raising=False)


@pytest.fixture(autouse=True)
def _cold_where_marked(request):
    with compile_cache.bypassed() if request.node.get_closest_marker("cold") else contextlib.nullcontext():
        yield


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def target(device):
    return find_device(CPU if device == "cpu" else None).target.name


@pytest.fixture(scope="session")
def cache_for(tmp_path_factory):
    """`cache_for(target)` is a cache of tests/specs, and `cache_for(target, "add", "rope")` has only those ops.

    Tests share these, so they must leave their releases alone.
    """

    @functools.cache
    def built(target, *ops):
        path, chip = tmp_path_factory.mktemp(f"kernels-{target}"), TARGETS[target]
        # Of parallel workers, the first compiles on every core, and the others then find it all in the compile cache.
        with filelock.FileLock(compile_cache.lock_path(known_ops()["add"], chip)):
            Builder(Cache(path)).build([(spec, chip) for spec in specs_of(ops or OPS)])
        return path

    return built


@pytest.fixture(scope="session")
def kernels(cache_for, target):
    return kernelforge.load(cache_for(target))


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def _seed(tmp_path_factory):
    cache = tmp_path_factory.mktemp("seed") / "cache"
    build(cache, add_spec(cache, 100))
    return cache


@pytest.fixture
def seeded(_seed, tmp_path):
    """A cpu cache of its own that holds `add_spec(100)`, at a path with a space, quotes and an accent."""
    return shutil.copytree(_seed, tmp_path / 'it\'s "é"' / "cache")


@pytest.fixture(scope="session")
def faults(tmp_path_factory):
    """Gives the variables that make a process's writes below a folder go wrong. See tests/stand_in/faults.c."""
    library = tmp_path_factory.mktemp("faults") / "faults.so"
    source = ROOT / "tests" / "stand_in" / "faults.c"
    subprocess.run(["g++", "-shared", "-fPIC", "-x", "c", source, "-o", library, "-ldl"], check=True)
    return lambda folder, **when: {"LD_PRELOAD": library, "FAULT_FOLDER": folder, **when}


def pytest_collection_modifyitems(items):
    """vLLM's engines take half of the slow tests' time. Started last, they would leave the other worker idle."""
    items.sort(key=lambda item: item.path.name != "test_without_gpu.py")
