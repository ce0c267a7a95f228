"""What makes a kernel another one, and what a miss does."""

import json
import sys
import warnings

import pytest
import torch

import kernelforge
from kernelforge.frontend.recording import read_recording
from kernelforge.runtime.interception import record_all
from tests.existing.features import product, whole
from tests.existing.helpers import fresh, missing, write
from tests.helpers import build, cli, cli_json, edit, write_spec

SOURCE = """
import os

FACTOR, HEADER = 2, os.path.join(os.path.dirname(__file__), "shift.h")


def helper(value):
    return value * FACTOR


@tilelang.jit(out_idx=[1], target="c", compile_flags=["-DUNUSED=1", "-include", HEADER], pass_configs={})
def scaled(n):
    @T.prim_func
    def main(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")):
        with T.Kernel(n) as i:
            y[i] = helper(x[i]) + float(os.environ.get("SHIFT", 0))

    return main


def repeat(n, unroll):
    @T.prim_func
    def main(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")):
        with T.Kernel(n // unroll) as i:
            for j in T.serial(unroll):
                y[i * unroll + j] = helper(x[i * unroll + j])

    return main


@tilelang.autotune(configs=[{"unroll": 1}, {"unroll": 2}], supply_prog=lambda _: [torch.ones(4)])
@tilelang.jit(out_idx=[1], target="c")
def tuned(n, unroll=4):
    return repeat(n, unroll)
"""


def program(folder):
    path = write(folder / "program.py", SOURCE)
    (folder / "shift.h").write_text("// Empty.\n")
    return path


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("misses")
    for n in (4, 64):
        with missing(folder / "seen"):
            fresh(program(folder / "first")).scaled(n)
    build(folder / "cache", folder / "seen")
    return folder / "cache"


def test_a_program_that_has_moved_and_gained_lines_is_still_served(built, tmp_path):
    edit(path := program(tmp_path / "là-bas"), "import os\n", "import os\n\n\n# A comment.\n")
    kernelforge.intercept(built)
    assert fresh(path).scaled(4)(torch.ones(4)).tolist() == [2] * 4


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("program.py", "= 2,", "= 3,"),
        ("program.py", "= 2,", "= 2.0000002,"),
        ("program.py", "value * FACTOR", "value + FACTOR"),
        ("program.py", "UNUSED=1", "UNUSED=2"),
        ("program.py", "pass_configs={}", 'pass_configs={"tl.enable_fast_math": True}'),
        ("program.py", "import os\n", "import os\nos = type('', (), {'environ': {'SHIFT': 1}, 'path': os.path})\n"),
        ("shift.h", "Empty", "Changed"),
    ],
)
def test_a_changed_global_helper_flag_or_header_is_a_miss(built, tmp_path, name, old, new):
    path = program(tmp_path)
    edit(tmp_path / name, old, new)
    kernelforge.intercept(built)
    with pytest.raises(kernelforge.KernelMissError, match="one with the same arguments, so its code, a global"):
        fresh(path).scaled(4)


def test_a_miss_names_the_function_its_arguments_and_the_nearest_variant(built, tmp_path):
    kernels = kernelforge.intercept(built)
    with pytest.raises(
        kernelforge.KernelMissError, match=r"program_\d+:scaled\(n=48\)\n  nearest: the one with n=64\n"
    ):
        fresh(program(tmp_path)).scaled(48)
    assert [(key.options, count) for key, count in kernels.misses().items()] == [((("n", "48"),), 1)]


def test_fallback_warns_and_records_only_what_missed(built, tmp_path):
    kernelforge.intercept(built, on_miss="fallback", record=tmp_path / "more")
    module = fresh(program(tmp_path))
    with warnings.catch_warnings():
        warnings.simplefilter("error", kernelforge.FallbackWarning)
        module.scaled(4)
        with pytest.raises(kernelforge.FallbackWarning):
            module.scaled(5)
    with pytest.warns(kernelforge.FallbackWarning, match=r"scaled\(n=5\), so TileLang compiles it; nearest"):
        assert module.scaled(5)(torch.ones(5)).tolist() == [2] * 5
    (entry,) = (tmp_path / "more" / "index").iterdir()
    described = json.loads(entry.read_text())
    assert (described["arguments"], described["tensors"]) == ({"n": 5}, "(x: float32[5]) -> (y: float32[5])")


def test_only_an_autotuners_winner_is_recorded_and_it_is_served_without_trials(tmp_path, cache, monkeypatch):
    import tilelang

    monkeypatch.chdir(tmp_path)
    # TileLang times only on a GPU. By this measure the second config wins.
    monkeypatch.setattr(tilelang.Profiler, "do_bench", lambda self, **_: 1 / len(self.adapter.prim_func.script()))
    record_all(tmp_path / "seen")
    winner = fresh(path := program(tmp_path)).tuned(4)
    assert (winner.config, len(list((tmp_path / "seen" / "index").iterdir()))) == ({"unroll": 2}, 1)

    build(cache, tmp_path / "seen")
    monkeypatch.delattr(tilelang.Profiler, "do_bench")
    kernelforge.intercept(cache)
    served = fresh(path).tuned(4)
    assert (served.get_tuner_result(), served(torch.ones(4)).tolist()) == (winner.get_tuner_result(), [2] * 4)
    with pytest.raises(kernelforge.KernelMissError, match="unroll=1"):
        fresh(path).tuned(4, unroll=1)
    edit(path, "= 2,", "= 3,")
    with pytest.raises(kernelforge.KernelMissError):
        fresh(path).tuned(4)


def test_a_winner_from_tilelangs_own_cache_is_recorded_too(tmp_path, monkeypatch):
    import tilelang

    source = """
        @tilelang.autotune(configs=[{"tile": (2, 2)}])
        @tilelang.jit(out_idx=[0], target="c")
        def ones(tile=(1, 1)):
            @T.prim_func
            def main(y: T.Tensor(tile, "float32")):
                with T.Kernel(*tile) as (i, j):
                    y[i, j] = 1

            return main
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tilelang.Profiler, "do_bench", lambda *_, **__: 1.0)
    for folder in ("tuned", "cached"):
        monkeypatch.setattr(tilelang.autotuner.AutoTuner, "_memory_cache", {})
        record_all(tmp_path / folder)
        fresh(write(tmp_path / "ones.py", source)).ones()
        monkeypatch.setattr(tilelang.Profiler, "do_bench", None)
    tuned, cached = (
        [each.listing.winner for each in read_recording(tmp_path / name).entries] for name in ("tuned", "cached")
    )
    assert (len(cached), cached) == (1, tuned)


def test_an_autotuned_function_that_misses_records_its_first_config(tmp_path, cache):
    with missing(tmp_path / "seen"):
        fresh(program(tmp_path)).tuned(4)
    build(cache, tmp_path / "seen")
    kernelforge.intercept(cache)
    assert fresh(program(tmp_path)).tuned(4).config == {"unroll": 1}
    assert cli_json("ls", "--cache", cache)["recorded"][0]["winner"]["latency"] is None


@pytest.mark.gpu
def test_a_callback_that_rewrites_the_cuda_is_part_of_the_kernel(tmp_path, cache):
    import tilelang
    import tvm_ffi

    def run(factor):
        if factor:
            tilelang.register_cuda_postproc(lambda code, _: code.replace("= (x[", f"= {factor} * (x["))
        try:
            return tilelang.compile(fresh(program(tmp_path)).repeat(7, 1), out_idx=[1])(torch.ones(7).cuda()).tolist()
        finally:
            if factor:
                tvm_ffi.remove_global_func("tilelang_callback_cuda_postproc")

    record_all(tmp_path / "seen")
    assert run(5) == [10] * 7
    build(cache, tmp_path / "seen", target="sm_90a")
    kernelforge.intercept(cache)
    assert run(5) == [10] * 7
    for other in (6, None):
        with pytest.raises(kernelforge.KernelMissError, match="register_cuda_postproc"):
            run(other)


def test_lowering_a_function_does_not_make_it_another_program():
    from kernelforge.compiler.lower import run_tilelang
    from kernelforge.frontend.traced import Traced
    from kernelforge.targets import TARGETS

    function = product(64, 64, 64, "float16")
    digest = Traced(function, 2, None, None).digest
    run_tilelang(function, {}, TARGETS["sm_80"])
    assert Traced(function, 2, None, None).digest == digest


@pytest.mark.gpu
def test_the_winner_of_real_trials_is_served(tmp_path, cache, monkeypatch):
    import tilelang

    def run():
        @tilelang.autotune(configs=[{"depth": 128}, {"depth": 256}], warmup=1, rep=1)
        @tilelang.jit(out_idx=[2])
        def products(depth=64):
            return product(64, 64, depth, "float16")

        kernel = products()
        a = whole("cuda", 64, kernel.config["depth"], dtype=torch.float16)
        assert torch.equal(kernel(a, a), a.float() @ a.float().T)
        return type(kernel).__name__, kernel.config

    monkeypatch.chdir(tmp_path)
    record_all(tmp_path / "seen")
    _, winner = run()
    assert build(cache, tmp_path / "seen", target="sm_90a")["compiled"] == 1
    kernelforge.intercept(cache)
    assert run() == ("ServedKernel", winner)


def test_a_tilelang_that_is_too_old_is_refused_by_name(built, tmp_path, monkeypatch):
    import tilelang

    jit, module = sys.modules["tilelang.jit"], fresh(program(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(jit, "cached", jit.cached)
        patch.setattr(tilelang, "__version__", "0.1.9")
        kernelforge.intercept(built)
        with pytest.raises(kernelforge.KernelMissError, match=r"needs TileLang 0\.1\.12, and this is 0\.1\.9"):
            module.scaled(4)
        spec = write_spec(tmp_path, "old", "jit: 'program.py:scaled', args: {n: 4}")
        assert "a jit entry needs TileLang 0.1.12, and this is 0.1.9" in cli("check", spec, status=2).stderr


def test_intercept_refuses_bad_arguments(tmp_path):
    with pytest.raises(kernelforge.CacheError, match="does not exist"):
        kernelforge.intercept(tmp_path / "nothing")
    with pytest.raises(kernelforge.ArgumentError, match="on_miss must be"):
        kernelforge.intercept(on_miss="jit")
    with pytest.raises(kernelforge.ArgumentError, match="record must be the path of a folder, not 3"):
        kernelforge.intercept(record=3)
