"""The ops of `jit` entries: calling, building, tuning and checking them."""

import re
import shutil

import numpy
import pytest
import torch

import kernelforge
from kernelforge.compiler.lowered import Label
from kernelforge.errors import describe_error
from kernelforge.spec import read_spec
from kernelforge.targets import TARGETS
from tests.existing.entries import AFFINE, ENTRIES, ODD_TEXT, SOURCE, spec_of
from tests.existing.helpers import FEATURES, fresh, write
from tests.helpers import build, cli, cli_json, edit, python


@pytest.fixture(scope="module")
def built(target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("jit")
    build(folder / "cache", spec_of(folder / "source", *ENTRIES), target=target)
    shutil.rmtree(folder / "source")
    return folder / "cache"


@pytest.fixture
def kernels(built):
    return kernelforge.load(built)


def test_tensors_and_keywords_pick_the_variant(kernels, device):
    for rows, cols in ((1, 4), (3, 8), (0, 4)):
        x = torch.randn(rows, cols, device=device)
        assert torch.equal(kernels.affine(x, 1, relu=False), x * 2 + 1)
        assert torch.equal(kernels.affine(x, 1, relu=True, N=cols, dtype=torch.float32), (x * 2 + 1).relu())
    x = torch.ones(2, 4, dtype=torch.bfloat16, device=device)
    assert torch.equal(kernels.affine(x, 0.5), kernels.affine(x, shift=0.5, dtype="bfloat16"))
    assert kernels.affine(x, 0.5).tolist() == [[2.5] * 4] * 2
    assert "x: float32[M, 4], float32[M, 8] or bfloat16[M, 4]" in kernels.affine.__doc__


def test_every_form_of_function_is_an_op(kernels, device):
    x, y = torch.arange(8.0, device=device), torch.zeros(2, device=device)
    assert kernels.pick(x[:4], torch.tensor([3, 1], dtype=torch.int32, device=device), y) is None
    assert (y.tolist(), y._version) == ([3, 1], 1)
    assert kernels.filled(x[1:2], 3, text=None).tolist() == [1] * 3
    assert kernels.filled(x[:1], 2, text=ODD_TEXT).tolist() == [len(ODD_TEXT)] * 2
    assert torch.equal(kernels.negated(x), -x)
    rows = torch.zeros(70_000, 7, device=device)
    kernels.shifted(rows, rows, amount=0.1)
    assert torch.equal(rows, torch.full_like(rows, 0.1))


def test_a_server_needs_neither_tilelang_nor_the_source(built, device):
    code = """
        import sys
        sys.modules["tilelang"] = sys.modules["tvm"] = None
        import kernelforge, torch
        print(kernelforge.load(sys.argv[1]).negated(torch.ones(8, device=sys.argv[2])).sum().item())
    """
    assert python(code, built, device) == "-8.0\n"


@pytest.mark.parametrize(
    ("shape", "dtype", "keywords", "error", "message"),
    [
        ((2, 4), torch.float32, {}, kernelforge.ArgumentError, r"the tensors do not decide relu \(true, false\)"),
        ((2, 4), torch.float32, {"relu": [1]}, kernelforge.ArgumentError, "relu must be a plain value, not a list"),
        ((4,), torch.float32, {"relu": True}, kernelforge.ArgumentError, r"x is \[M, 4\]"),
        ((2, 6), torch.float32, {"relu": True}, kernelforge.KernelMissError, r"x: float32\[2, 6\].*\n  nearest: N=4"),
        ((2, 4), torch.float16, {}, kernelforge.KernelMissError, "add the values to `args`"),
        ((2, 4), torch.bfloat16, {"relu": True}, kernelforge.KernelMissError, "relu=true"),
        ((2, 4), torch.float32, {"relu": True, "N": 8}, kernelforge.KernelMissError, "N=8"),
        ((5, 4), torch.bfloat16, {}, kernelforge.KernelMissError, r"M is out of range\n.*dynamic: \{M: 5..8\}"),
    ],
)
def test_a_call_that_no_variant_takes_says_why(kernels, device, shape, dtype, keywords, error, message):
    x = torch.ones(shape, dtype=dtype, device=device)
    assert not kernels.supports("affine", x, 0, **keywords)
    assert not kernels.misses()
    with pytest.raises(error, match=message):
        kernels.affine(x, 0, **keywords)
    assert len(kernels.misses()) == (error is kernelforge.KernelMissError)


@pytest.mark.parametrize(("zero", "other", "dynamic"), [(0.0, -0.0, None), (-0.0, 0.0, True)])
def test_a_float_picks_its_variant_and_a_zero_of_the_other_sign_is_a_miss(tmp_path, cache, zero, other, dynamic):
    build(cache, spec_of(tmp_path, f"jit: '{FEATURES}:shifted', args: {{amount: [{zero}, 0.5, 2.0], cols: 8}}"))
    shifted, x, y = kernelforge.load(cache).shifted, torch.ones(1, 8), torch.zeros(1, 8)

    def call(amount):
        shifted(x, y, amount=amount)

    torch.compiler.reset()
    for amount in (zero, 0.5, 2, zero):
        for function in (call, torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=dynamic)):
            y.zero_()
            function(amount)
            assert torch.equal(y, x + amount)
    for function in (call, torch.compile(call, backend="aot_eager", dynamic=dynamic)):
        for amount in (other, numpy.float32(other), numpy.float64(other)):
            with pytest.raises(kernelforge.KernelMissError, match=f"amount={other} on cpu\n  nearest: amount="):
                function(amount)
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="no variant of shifted takes this call"):
        torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=dynamic)(other)


def test_a_miss_never_falls_back_and_suggest_passes_over_it(built, device, tmp_path):
    kernels = kernelforge.load(built, on_miss="fallback", miss_log=tmp_path / "log")
    for shape in ((2, 5), (9, 4)):
        with pytest.raises(kernelforge.KernelMissError, match="no fallback: a release holds neither"):
            kernels.affine(torch.ones(shape, device=device), 0, relu=True)
    assert len((tmp_path / "log").read_text().split("affine")) == 3
    assert "left out" in cli("suggest", tmp_path / "log").stderr


def aliasing(kernels, x):
    """The second launch reads what the first has written through another parameter, but only in the first call."""
    buffer, first, second = torch.cat([x, x]), torch.empty_like(x), torch.empty_like(x)
    kernels.in_two_steps(x, buffer[5:], buffer[5:], first, None)
    y = x + 3
    kernels.in_two_steps(y.clone(), y, y.clone(), second, y)
    return buffer, first, second, y, kernels.affine(y[:4].view(1, 4), 1.0, relu=True)


def test_one_tensor_may_be_passed_for_several_parameters(kernels, device):
    x = torch.arange(5.0, device=device)
    _, first, second, *_ = aliasing(kernels, x)
    assert (first.tolist(), second.tolist()) == ((2 * x + 2).tolist(), (2 * x.flip(0) + 6).tolist())


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_graph_gives_eagers_values(kernels, device, backend):
    torch.compiler.reset()
    x = torch.arange(5.0, device=device)
    compiled = torch.compile(aliasing, backend=backend, fullgraph=True)
    torch.testing.assert_close(compiled(kernels, x), aliasing(kernels, x), atol=0, rtol=0)
    varying = torch.compile(
        lambda x: kernels.affine(x, 1.0, relu=False, N=4), backend=backend, fullgraph=True, dynamic=True
    )
    for rows in (2, 3):
        assert varying(torch.ones(rows, 4, device=device)).tolist() == [[3] * 4] * rows


@pytest.mark.gpu
def test_it_runs_in_a_cuda_graph(tmp_path, cache):
    build(cache, spec_of(tmp_path, f"{ENTRIES[2]}, strategies: wait_and_signal"), target="sm_90a")
    kernels, graph = kernelforge.load(cache), torch.cuda.CUDAGraph()
    x, between = torch.arange(128.0, device="cuda").view(2, 64)
    kernels.preload()
    with torch.cuda.graph(graph):
        for _ in range(8):
            kernels.in_two_steps(x, between, between, x, None)
    graph.replay()
    assert torch.equal(x, (torch.arange(64.0, device="cuda") + 2) * 256 - 2)


@pytest.mark.gpu
def test_a_kernel_with_a_wait_takes_an_empty_tensor(tmp_path, cache):
    build(cache, spec_of(tmp_path, "jit: 'functions.py:overlaid', strategies: wait"), target="sm_90a")
    kernels, x = kernelforge.load(cache), torch.zeros(3, device="cuda")
    for size in (0, 2):
        kernels.overlaid(torch.full((size,), 4.0, device="cuda"), x)
    assert x.tolist() == [5, 5, 2]


def test_a_whole_program_finds_the_kernels_of_an_entry(built, device, tmp_path):
    kernelforge.intercept(built)
    x = torch.ones(2, 8, device=device)
    fresh(FEATURES).shifted(x, x, -2.0)
    negated = fresh(write(tmp_path / "functions.py", SOURCE)).negated(8)
    assert (negated.config, negated(x[0]).tolist()) == ({"step": 2, "kind": None}, [1] * 8)


def test_a_changed_global_is_rebuilt_and_explained(tmp_path, cache):
    spec = spec_of(tmp_path, ENTRIES[1])
    build(cache, spec)
    edit(tmp_path / "functions.py", "FACTOR = 2", "FACTOR = 3")
    (change,) = cli_json("explain", spec, "--target", "cpu", "--cache", cache)["libraries"]
    assert [reason.split("(")[0] for reason in change["reasons"]] == ["the program of functions.py:affine"]
    assert build(cache, spec)["compiled"] == 1
    assert kernelforge.load(cache).affine(torch.ones(1, 4).bfloat16(), 0).tolist() == [[3] * 4]


@pytest.mark.slow
def test_tuning_rejects_wrong_configs_and_says_what_it_checked_against(tmp_path, cache, target):
    tuned = f"{AFFINE}, args: {{N: 4, dtype: float32, relu: true}}, tune: {{step: [1, 2, 3, 5]}}, tune_at: {{M: 4}}"
    helpers = "reference: 'functions.py:affine_in_torch', inputs: 'functions.py:affine_inputs'"
    spec = spec_of(tmp_path, f"{tuned}, {helpers}", ENTRIES[5])
    where = "--target", target, "--cache", cache
    said = cli_json("tune", spec, *where)
    affine, negated = said["points"]
    reasons = {each["knobs"]["step"]: each["reason"] for each in affine["rejected"]}
    assert (sorted(reasons), "y fails its check" in reasons[3], "AssertionError" in reasons[5]) == ([3, 5], True, True)
    strategies = {"plain"} if target == "cpu" else {"plain", "wait", "wait_and_signal"}
    assert ({each["strategy"] for each in negated["timings"]}, negated["rejected"]) == (strategies, [])
    against = said["checked_against"]
    assert (against["affine"], against["negated"][:10]) == ("functions.py:affine_in_torch", "each other")
    assert not any(point["measured"] for point in cli_json("tune", spec, *where)["points"])
    assert cli_json("verify", spec, "--numerics", *where)["numerics"]["kernels"] == 2
    assert "name its spec" in cli("verify", "--numerics", *where, status=1).stderr
    assert "negated" in cli("bench", spec, *where, "--report", tmp_path / "report.html").stdout

    edit(tmp_path / "functions.py", "FACTOR = 2", "FACTOR = 2.01")
    assert "no config computes affine" in cli("tune", spec, *where, status=1).stderr
    refusal = cli("tune", spec_of(tmp_path, ENTRIES[3], ENTRIES[6]), *where, status=1).stderr
    assert "pick reads the int32 tensor ids, so measuring it needs an `inputs` function" in refusal
    assert "shifted has no range for rows under `dynamic`" in refusal


def test_an_error_in_an_entrys_code_keeps_its_words(tmp_path):
    (op,) = read_spec(spec_of(tmp_path, ENTRIES[1])).ops
    assert describe_error(ValueError("no such size"), op.package) == "ValueError: no such size"


@pytest.mark.slow
def test_a_wait_is_put_first_and_the_launch_then_has_pdl(tmp_path, cache):
    from kernelforge.store.cache import Cache

    launches = {}
    for strategy in ("plain", "wait"):
        build(cache, spec_of(tmp_path, f"{ENTRIES[2]}, strategies: {strategy}"), target="sm_90a")
        (library,) = Cache(cache).current().libraries
        (entry,) = Cache(cache).read_object(library.objects[0]).kernels
        launches[strategy] = [function["pdl"] for function in entry["functions"]]
    assert launches == {"plain": [False, False], "wait": [True, True]}


def test_each_launch_fetches_its_parameters_before_an_added_wait(tmp_path):
    from kernelforge.compiler.lower_saved import lower_saved
    from kernelforge.frontend.traced import Traced

    function = fresh(write(tmp_path / "functions.py", SOURCE)).in_two_steps.get_tir(n=4)
    saved, subject = Traced(function, None, None, None).saved({}), Label("it", TARGETS["sm_90a"])
    steps = r'(?<=prefetch.global.L2 \[%0\];" :: "l"\()\w+|cudaGridDependencySynchronize'
    assert re.findall(steps, lower_saved(saved, subject, "plain").source) == []
    found = re.findall(steps, lower_saved(saved, subject, "waiting", triggers=False).source)
    assert found == ["between", "x", "cudaGridDependencySynchronize", "again", "out", "cudaGridDependencySynchronize"]
