"""Each kernel of features.py is recorded, built and served."""

import inspect

import pytest
import torch

import kernelforge
from kernelforge.runtime.interception import record_all
from tests.existing import features
from tests.existing.helpers import FEATURES, fresh, missing
from tests.helpers import build


def record_by_missing(folder, names):
    module = fresh(FEATURES)
    for name in names:
        with missing(folder):
            (module.CASES | module.GPU_CASES)[name]("cpu")
    return folder


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    folder = tmp_path_factory.mktemp("features")
    seen = record_by_missing(folder / "seen", [*features.CASES, "none_for_a_tensor_that_is_not_used"])
    assert build(folder / "cache", seen)["recordings"][0]["kernels"] == len(features.CASES) + 1
    return folder / "cache"


@pytest.fixture
def served(on_cpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    kernelforge.intercept(on_cpu)
    return fresh(FEATURES)


@pytest.mark.parametrize("name", [*features.CASES, "none_for_a_tensor_that_is_not_used"])
def test_it_is_served_on_cpu(served, name):
    torch.testing.assert_close(*(served.CASES | served.GPU_CASES)[name]("cpu"), atol=0, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*features.CASES, *features.GPU_CASES])
def test_it_is_served_with_the_bits_of_the_jit(name, tmp_path, cache):
    def run():
        module = fresh(FEATURES)
        return (module.CASES | module.GPU_CASES)[name]("cuda")

    record_all(tmp_path / "seen")
    from_jit, want = run()
    torch.testing.assert_close(from_jit, want)
    build(cache, tmp_path / "seen", target="sm_90a")
    kernelforge.intercept(cache)
    torch.testing.assert_close(run()[0], from_jit, atol=0, rtol=0)


@pytest.mark.slow
def test_those_for_a_gpu_build_without_one(tmp_path, cache):
    built = build(cache, record_by_missing(tmp_path / "seen", features.GPU_CASES), target="sm_90a")
    assert built["recordings"] == [
        {"recording": "seen", "target": "sm_90a", "kernels": len(features.GPU_CASES), "failed": []}
    ]
    kernelforge.intercept(cache)
    with pytest.raises(kernelforge.KernelMissError, match="it was built for sm_90a, and cpu needs cpu"):
        fresh(FEATURES).atomic_adds("cpu")


def freed():
    x = torch.ones(4, 8)[1:]
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (lambda: torch.ones(3, 8).double(), r"takes x: float32\[rows, 8\], not float64\[3, 8\]"),
        (lambda: torch.ones(24), r"takes x: float32\[rows, 8\], not float32\[24\]"),
        (lambda: torch.ones(3, 9), r"needs x.shape\[1\] == 8, and x has shape \[3, 9\]"),
        (lambda: torch.ones(4, 8), r"needs y.shape\[0\] == x.shape\[0\]"),
        (lambda: torch.ones(8, 3).T, "pass a contiguous copy"),
        (lambda: torch.ones(1, 8).expand(3, 8), "pass a contiguous copy"),
        (lambda: torch.ones(3, 8)._neg_view(), "lazily negated"),
        (lambda: torch.ones(3, 8, device="meta"), "x is on meta"),
        (lambda: None, "needs x is not None"),
        (lambda: [1.0], "x must be a torch.Tensor, not list"),
        (freed, "x has no memory behind it"),
    ],
)
def test_a_wrong_tensor_is_refused_before_anything_is_written(served, x, message):
    y = torch.zeros(3, 8)
    with pytest.raises(kernelforge.ArgumentError, match=message):
        served.shifted(x(), y, 2.0)
    assert not y.any()


def test_the_stride_of_an_axis_of_one_element_does_not_count(served):
    x, y = torch.arange(32.0).view(2, 16)[1:, :8], torch.zeros(1, 8)
    served.shifted(x, y, 2.0)
    assert torch.equal(y, x + 2)


def test_no_rows_is_no_work(served):
    assert served.shifted(torch.ones(0, 8), torch.ones(8, 0).T, 2.0) == []


def test_a_remembered_call_never_takes_the_kernel_of_other_values(served):
    x = features.whole("cpu", 4, 6)
    for _ in range(2):
        assert torch.equal(served.row_sums(x), x.sum(1))
        served.shifted(y := torch.zeros(1, 8), y, 2.0)
    with pytest.raises(kernelforge.KernelMissError, match=r"nearest: the one that takes \(x: float32\[4, 6\]\)"):
        served.row_sums(x[:3])
    with pytest.raises(
        kernelforge.KernelMissError, match=r"shifted\(cols=8, amount=3.0\)\n  nearest: the one with amount=2.0"
    ):
        served.shifted(y, y, 3.0)


def test_a_compiled_function_may_call_a_served_kernel(served):
    torch.compiler.reset()
    compiled, x = torch.compile(lambda x: served.row_sums(x + 1) * 2, backend="aot_eager"), torch.ones(4, 6)
    served.row_sums(x)
    assert [compiled(x).tolist(), compiled(2 * x).tolist()] == [[24] * 4, [36] * 4]


def test_a_served_kernel_has_the_documented_parts_and_names_any_other(served):
    import tilelang

    kernel = served.row_sums.compile(torch.ones(4, 6))
    assert isinstance(kernel, tilelang.JITKernel)
    assert (kernel.out_idx, [each.shape for each in kernel.params], kernel.config) == ([1], [[4, 6], [4]], None)
    assert "row_sums_kernel" in kernel.get_kernel_source() == kernel.kernel_source
    assert kernel.prim_func.attrs["global_symbol"] == "row_sums"
    assert torch.equal(kernel.get_profiler().func(torch.ones(4, 6)), torch.full((4,), 6.0))
    for name in ("adapter", "artifact", "export_library", "get_host_source", "show_ptx", "target"):
        with pytest.raises(AttributeError, match=f"a kernel that kernelforge serves has no {name}"):
            getattr(kernel, name)
    function = served.row_sums.get_tir(torch.ones(4, 6))
    in_processes = {"executor": "process"} if "executor" in inspect.signature(tilelang.par_compile).parameters else {}
    others = [tilelang.JITKernel(function), *tilelang.par_compile([function], **in_processes)]
    assert [type(each) for each in others] == [type(kernel)] * 2
