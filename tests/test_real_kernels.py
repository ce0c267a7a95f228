"""Plugins in the forms that real kernels have: a split-K product, an FP8 cast, and sequences of several lengths."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kernelforge
from kernelforge import ArgumentError
from kernelforge.frontend.loader import load_folder
from kernelforge.keys import Key
from kernelforge.tuner.check import as_tuple
from kernelforge.tuner.expected import prepare, scalars_to_check
from tests.helpers import PLUGINS, build, cli, cli_json, write_spec
from tests.runtime.python_ops import compiling_afresh

pytestmark = pytest.mark.slow

#: For each op: its plugin, its dtype, and its dimensions. The first is a range that ends there.
CASES = {
    "split_k": ("split_k", "bfloat16", {"rows": 70, "n": 72, "k": 512}),
    "split_k_atomic": ("split_k", "bfloat16", {"rows": 70, "n": 72, "k": 512}),
    "fp8_cast": ("fp8_cast", "bfloat16", {"rows": 70, "cols": 384}),
    "segment_sum": ("segments", "float32", {"tokens": 70, "batch": 5, "cols": 40}),
}
STAGED = "op: staged, dtypes: float32, strategies: [{}], shapes: {{rows: 1..9, cols: {}}}, tune_at: {{rows: 9}}"
every_op = pytest.mark.parametrize("op", CASES)
on_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)


def spec_for(folder, op):
    plugin, dtype, dims = CASES[op]
    (first, highest), *rest = dims.items()
    shapes = ", ".join([f"{first}: 1..{highest}", *(f"{name}: {size}" for name, size in rest)])
    return write_spec(
        folder, op, f"op: {op}, dtypes: {dtype}, shapes: {{{shapes}}}, tune_at: {{{first}: 70}}", plugin=plugin
    )


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, target):
    """The cache, and what `tune` said."""
    folder = tmp_path_factory.mktemp("real")
    specs = [spec_for(folder, op) for op in CASES]
    return folder / "cache", cli_json("tune", *specs, "--target", target, "--cache", folder / "cache")


@pytest.fixture(scope="module")
def kernels(tuned):
    return kernelforge.load(tuned[0])


@pytest.fixture(scope="module")
def staged(tmp_path_factory, target):
    folder = tmp_path_factory.mktemp("staged")
    entries = [STAGED.format(*each) for each in (("cleared", 32), ("vast", 64), ("branches", 96))]
    build(folder, write_spec(folder, "staged", *entries, plugin="steps"), target=target)
    return kernelforge.load(folder).staged


class Call:
    """An op's arguments at one size, and the tuner's judgement of its results."""

    def __init__(self, op, size, device, setting=0):
        plugin, dtype, dims = CASES[op]
        self._op = load_folder(PLUGINS / plugin)[op]
        key = Key(op, dtype, (), tuple(dims.items())).resized(**{next(iter(dims)): size})
        scalars = scalars_to_check(self._op, key)[setting]
        self._tensors, self._expected = prepare(self._op, key, torch.device(device), scalars)
        self.inputs = [self._tensors[name] for name in self._op.inputs]
        self._arguments, self._keywords = self._op.signature.arrange(self.inputs, scalars)

    def run(self, function):
        return as_tuple(function(*self._arguments, **self._keywords))

    def is_right(self, results):
        return self._expected.judge(self._tensors, dict(zip(self._op.outputs, results, strict=True))) <= 1


def test_every_config_passes_the_tuner(tuned, device):
    points = {point["op"]: point for point in tuned[1]["points"]}
    assert {op: point["rejected"] for op, point in points.items()} == {op: [] for op in CASES}
    assert len(points["split_k"]["timings"]) == (3 if device == "cuda" else 1)


def test_they_are_verified_and_benchmarked(tuned, target):
    plugins = [word for name, *_ in CASES.values() for word in ("--plugin", PLUGINS / name)]
    assert (
        cli_json("verify", "--numerics", "--target", target, "--cache", tuned[0], *plugins)["numerics"]["kernels"] == 4
    )
    rows = cli_json("bench", *tuned[0].parent.glob("*.yaml"), "--target", target, "--cache", tuned[0])["points"]
    assert {row["op"] for row in rows} == CASES.keys()


def test_they_compile_for_gpus(cache, tmp_path):
    cli("build", *(spec_for(tmp_path, op) for op in CASES), "--candidates", "--target", "sm_90a", "--cache", cache)
    assert {row["op"] for row in cli_json("ls", "--cache", cache)["variants"]} == CASES.keys()


@every_op
def test_they_serve_every_size(kernels, device, op):
    for size in (1, 2, 63, 65, 70):
        for setting in range(3 if op == "segment_sum" else 1):
            call = Call(op, size, device, setting)
            assert call.is_right(call.run(getattr(kernels, op)))


def test_one_compiled_graph_serves_them_all_at_every_size(kernels, device):
    @torch.compile(fullgraph=True, dynamic=True)
    def model(x, w, cast, tokens, cu_seqlens, window):
        sums = kernels.segment_sum(tokens, cu_seqlens, window, negate=True)
        return (kernels.split_k(x, w),), (kernels.split_k_atomic(x, w),), kernels.fp8_cast(cast), (sums,)

    for size, stance in ((33, "default"), (70, "fail_on_recompile"), (2, "fail_on_recompile")):
        calls = [Call(op, size, device, -1) for op in CASES]
        with compiling_afresh(), torch.compiler.set_stance(stance):
            results = model(*calls[0].inputs, *calls[2].inputs, *calls[3].inputs, 3)
        assert all(call.is_right(result) for call, result in zip(calls, results, strict=True))


def test_a_size_that_is_an_expression_is_checked(kernels, device):
    x = torch.ones(4, 40, device=device)
    with pytest.raises(ArgumentError, match=r"cu_seqlens has shape \[0\]; it must be \[batch \+ 1\]"):
        kernels.segment_sum(x, torch.zeros(0, dtype=torch.int32, device=device), -1)
    assert kernels.segment_sum(x, torch.zeros(1, dtype=torch.int32, device=device), -1).shape == (0, 40)
    with pytest.raises(ArgumentError, match="cols=100 must be a multiple of 128"):
        kernels.fp8_cast(torch.ones(4, 100, dtype=torch.bfloat16, device=device))


@on_gpu
@every_op
def test_a_cuda_graph_replays_them(kernels, device, op):
    call, graph = Call(op, 70, device), torch.cuda.CUDAGraph()
    saved = call.inputs[0].clone()
    with torch.cuda.graph(graph):
        results = [call.run(getattr(kernels, op)) for _ in range(3)]
    for values in (torch.ones_like(saved), saved):
        call.inputs[0].copy_(values)
        # It would take the place of a workspace that the graph did not hold.
        others = [torch.full((2**power,), torch.nan, device=device) for power in range(8, 20)]
        graph.replay()
        assert all(each.isnan().all() for each in others)
    assert all(map(call.is_right, results))


@on_gpu
@pytest.mark.parametrize("strategy", ["workspace", "cooperative"])
def test_a_chain_of_products_is_right_in_a_graph_and_compiled(device, target, cache, tmp_path, strategy):
    """Each call reads what the one before it wrote, and gets the workspace that that one had."""
    entry = f"op: split_k, dtypes: bfloat16, strategies: {strategy}, shapes: {{rows: 64, n: 512, k: 512}}"
    build(cache, write_spec(tmp_path, "chain", entry, plugin="split_k"), target=target)
    product, w = kernelforge.load(cache).split_k, torch.eye(512, dtype=torch.bfloat16, device=device).roll(1, 0)

    def chain(x):
        for _ in range(40):
            x = product(x, w)
        return x

    for function in (chain, torch.compile(chain, fullgraph=True, mode="reduce-overhead")):
        for x in torch.randn(5, 64, 512, dtype=torch.bfloat16, device=device):
            assert torch.equal(function(x), x.roll(40, 1))


def test_a_memset_and_a_branch_on_the_host(staged, device):
    for rows, cols in ((9, 32), (9, 32), (4, 96), (5, 96)):
        x = torch.randn(rows, cols, device=device)
        assert torch.equal(staged(x), x + 1)


def test_a_workspace_that_does_not_fit_is_torchs_error(staged, device):
    with pytest.raises(torch.OutOfMemoryError if device == "cuda" else RuntimeError, match="allocate"):
        staged(torch.ones(1, 64, device=device))
    assert staged(torch.ones(1, 32, device=device)).mean() == 2


@on_gpu
def test_calls_on_several_streams_never_share_a_workspace_and_leave_none(staged, device):
    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.full((9, 32), 1000.0 * number, device=device)
            torch.cuda._sleep(20_000_000)
            for _ in range(300):
                x = staged(x)
            return x.unique().tolist()

    before = torch.cuda.memory_allocated()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [[1000 * number + 300] for number in range(4)]
    assert torch.cuda.memory_allocated() <= before


def test_the_tuner_rejects_a_kernel_that_misuses_its_workspace(target, cache, tmp_path):
    spec = write_spec(tmp_path, "staged", STAGED.format("cleared, uncleared, spills", 32), plugin="steps")
    (point,) = cli_json("tune", spec, "--target", target, "--cache", cache)["points"]
    reasons = {each["strategy"]: each["reason"] for each in point["rejected"]}
    assert reasons.keys() == {"uncleared", "spills"}
    assert "it reads workspace that it has not written" in reasons["uncleared"]
    assert "bytes outside its workspace" in reasons["spills"]
