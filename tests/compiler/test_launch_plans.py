"""Calls of several steps on sm_90a, against the stand-in for the driver."""

import pytest
import torch
import tvm_ffi

from kernelforge.runtime.native import DRY_RUN, PDL
from kernelforge.store.cache import Cache
from tests.helpers import build, write_spec
from tests.stand_in.driver import Driver, compile_driver, on_gpu

pytestmark = pytest.mark.slow

COLS = {"two": 32, "second_never_waits": 64, "cleared": 96, "branches": 128}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plans")
    entry = "op: staged, dtypes: float32, strategies: {}, shapes: {{rows: 1..9, cols: {}}}"
    staged = write_spec(folder, "staged", *(entry.format(*each) for each in COLS.items()), plugin="steps")
    product = "op: split_k, dtypes: bfloat16, strategies: cooperative, shapes: {rows: 1, n: 8, k: 256}"
    build(folder, staged, write_spec(folder, "product", product, plugin="split_k"), target="sm_90a")
    cache = Cache(folder)
    return {library.op: cache.read_library(library) for library in cache.current().libraries}, compile_driver(folder)


@pytest.fixture
def driver(built, tmp_path):
    return Driver(built[1], tmp_path)


@pytest.fixture
def workspaces():
    return []


@pytest.fixture
def call(built, driver, workspaces):
    def provide(size):
        workspaces.append(torch.empty(size, dtype=torch.uint8))
        return on_gpu(workspaces[-1])

    def native_call(op, *tensors, mode=PDL):
        return driver.attach(built[0][op]).call_with_workspace(provide, mode, *map(on_gpu, tensors))

    return native_call


def pair(strategy, rows=5):
    return torch.empty(2, rows, COLS[strategy])


def steps(driver):
    return [each for each in driver.calls() if each["call"] in ("cuLaunchKernelEx", "cuMemsetD8Async")]


def test_two_launches_share_a_workspace_and_a_stream(call, driver, workspaces):
    x, y = pair("two")
    driver.set("argument_count", 2)
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 0), 777):
        assert call("staged", x, y) is None
    (middle,) = workspaces
    assert middle.numel() == x.nbytes
    words = [[tensor.data_ptr() % 2**32 for tensor in each] for each in ((middle, x), (middle, y))]
    assert [launch["arguments"] for launch in driver.launches] == words
    assert [(launch["grid"][0], launch["stream"]) for launch in driver.launches] == [(5, 777)] * 2


@pytest.mark.parametrize(
    ("strategy", "mode", "wanted"),
    [
        ("two", PDL, [True, True]),
        ("two", 0, [False, False]),
        ("second_never_waits", PDL, [True, False]),
        ("cleared", PDL, [False, True]),
    ],
)
def test_each_launch_has_pdl_only_if_it_waits_first_and_follows_no_memset(call, driver, strategy, mode, wanted):
    assert call("staged", *pair(strategy), mode=mode) is None
    assert ["pdl" in launch for launch in driver.launches] == wanted


def test_a_memset_comes_in_its_place_and_on_the_stream(call, driver, workspaces):
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 0), 777):
        assert call("staged", *pair("cleared")) is None
    memset, *launches = steps(driver)
    wanted = {"address": workspaces[0].data_ptr(), "byte": 0, "count": 5 * 96 * 4, "stream": 777}
    assert wanted.items() <= memset.items()
    assert launches == driver.launches


@pytest.mark.parametrize(("rows", "launches"), [(4, 1), (5, 2)])
def test_a_branch_on_the_host_picks_the_steps(call, driver, rows, launches):
    assert call("staged", *pair("branches", rows)) is None
    assert len(driver.launches) == launches


def test_no_step_runs_unless_all_can(call, driver, workspaces):
    x, y = pair("cleared")
    assert call("staged", x, y, mode=DRY_RUN) is None
    # Only the last step uses y.
    assert call("staged", x, torch.empty(96, 5).T).startswith("layout 1 ")
    assert (steps(driver), workspaces) == ([], [])
    driver.fail("cuLibraryGetKernel")
    assert call("staged", *pair("two")).startswith("launch cuLibraryGetKernel failed")
    assert steps(driver) == []


def test_a_failed_step_ends_the_call(call, driver):
    driver.fail("cuMemsetD8Async")
    assert call("staged", *pair("cleared")).startswith("launch cuMemsetD8Async failed")
    assert driver.launches == []


@pytest.mark.parametrize("resident", [0, 1])
def test_a_cooperative_launch_is_made_only_if_all_its_blocks_fit(call, driver, resident):
    driver.set("resident", resident)
    answer = call("split_k", *(torch.empty(shape, dtype=torch.bfloat16) for shape in ((1, 256), (8, 256), (1, 8))))
    if resident:
        (launch,) = driver.launches
        assert (answer, launch["grid"], launch["cooperative"], "pdl" in launch) == (None, [50, 1, 1], 1, False)
    else:
        assert (answer.endswith("<= resident_blocks"), driver.launches) == (True, [])
