import functools
import os

import filelock
import hypothesis
import pytest
import torch

import kernelforge
from kernelforge.ops import known_ops
from kernelforge.targets import CPU
from kernelforge.tuner.device import find_device
from tests.helpers import SPECS, build
from tests.sample_ops.op import OPS as SAMPLE_OPS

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
def cache_for(tmp_path_factory):
    """A cache of the test specs for one target. Tests share it, so they must leave its release alone."""

    @functools.cache
    def built(target):
        # Parallel workers have their folders side by side. The first builds, and the others find nothing to do.
        own = tmp_path_factory.getbasetemp()
        path = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / f"shared-{target}"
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


@pytest.fixture
def sample_ops(monkeypatch):
    for op in SAMPLE_OPS:
        monkeypatch.setitem(known_ops(), op.name, op)
