import functools
import shutil
import subprocess

import filelock
import hypothesis
import pytest
import torch

import kernelforge
from kernelforge.targets import CPU
from kernelforge.tuner.device import find_device
from tests.helpers import ROOT, SPECS, add_spec, build

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _own_default_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELFORGE_CACHE", str(tmp_path / "default-cache"))


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def target(device):
    return find_device(CPU if device == "cpu" else None).target.name


@pytest.fixture(scope="session")
def cache_for(pytestconfig):
    """A cache of the test specs for one target. Tests share it, so they must leave its release alone.

    It is kept for the next run, which builds only what has changed. `pytest --cache-clear` starts from nothing.
    """

    @functools.cache
    def built(target):
        path = pytestconfig.cache.mkdir("kernels") / target
        # Of parallel workers, the first builds, and the others find nothing to do.
        with filelock.FileLock(path.with_suffix(".lock")):
            build(path, SPECS, target=target)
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
