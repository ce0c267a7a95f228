"""fused_moe on routings that are meant to break it: as a release serves it, and under every config."""

import functools
import sys

import pytest
import torch
from torch.nn import functional

import kernelforge
from kernelforge.frontend.loader import known_ops
from kernelforge.keys import Key
from kernelforge.spec import find_specs
from kernelforge.targets import TARGETS
from kernelforge.tuner.check import compare, in_float64
from kernelforge.tuner.points import find_points
from kernelforge.tuner.timing import find_workload
from tests.helpers import assert_right, assert_sanitized, inputs_at, write_spec
from tests.ops.rig import Rig

OP = known_ops()["fused_moe"]


def key_at(dtype, experts, top_k, hidden, inner):
    sizes = {"tokens": 1, "experts": experts, "top_k": top_k, "hidden": hidden, "inner": inner}
    return Key(OP.name, dtype, (), tuple(sizes.items()))


#: These three are in tests/specs, with up to 130 tokens.
MAIN, MANY, ODD = key_at("bfloat16", 6, 3, 136, 72), key_at("float16", 512, 10, 64, 16), key_at("float16", 5, 2, 37, 21)
LONG_IDS = MAIN._replace(options=(("id_dtype", "int64"),))
#: Its sums go round a pipeline's stages several times, and its products have many tiles for each block.
DEEP = key_at("bfloat16", 20, 4, 2120, 1416)
#: More experts than the sort has threads. At 30,000 tokens its blocks also take two turns.
CROWD = key_at("bfloat16", 1100, 9, 64, 32)
SINGLE = key_at("bfloat16", 1, 1, 1, 1)

shapes = pytest.mark.parametrize("key", [MAIN, MANY, ODD], ids=["main", "512 experts", "odd"])
counts = pytest.mark.parametrize("tokens", [1, 5, 130])
on_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)


@pytest.fixture(scope="module")
def rig_for(target, tmp_path_factory):
    return functools.cache(lambda key: Rig(tmp_path_factory.mktemp("rig"), target, [key]))


@pytest.fixture(scope="module")
def fused_moe(cache_for, target):
    return kernelforge.load(cache_for(target, OP.name)).fused_moe


@pytest.fixture(params=["served", pytest.param("every config", marks=pytest.mark.slow)])
def results(request, fused_moe, rig_for):
    """Gives each kernel's output for some inputs of a key's family."""
    if request.param == "served":
        return lambda key, inputs: [fused_moe(*inputs, out=torch.full_like(inputs[0], torch.nan))]
    return lambda key, inputs: list(rig_for(key).results(key.resized(tokens=len(inputs[0])), inputs))


def inputs_for(key, tokens, device, seed=0):
    return inputs_at(key.resized(tokens=tokens), device, seed)


def assert_all_right(outputs, key, inputs):
    (want,) = in_float64(OP, inputs)
    assert max(compare("y", y, want, OP.reference().slack(key)) for y in outputs) <= 1


def with_invalid_ids(inputs):
    """Every other choice is invalid and has a NaN weight. So are all those of the last token, if it is not alone."""
    x, w13, w2, weights, ids = inputs
    invalid = [-1, len(w13), len(w13) + 1, -len(w13), 2**16, 2**31 - 1, -(2**31)]
    if ids.dtype == torch.int64:
        # Cut to 32 bits, the first four would be valid.
        invalid = [2**32, 2**32 + 1, -(2**32), -(2**63), 2**63 - 1, 2**31, *invalid]
    places = torch.arange(ids.numel(), device=ids.device).view(ids.shape)
    is_invalid = places % 2 == 0
    is_invalid[1:][-1:] = True
    others = ids.new_tensor(invalid)[places // 2 % len(invalid)]
    return x, w13, w2, weights.masked_fill(is_invalid, torch.nan), others.where(is_invalid, ids)


def test_the_reference_is_the_weighted_sum_of_gated_mlps_whose_gate_rows_come_first():
    x, w13, w2, weights, ids = inputs_for(ODD._replace(dtype="float32"), 3, "cpu")
    ids[0], ids[1, 0], ids[2, 1] = 4, -1, 5
    want = torch.zeros_like(x)
    for token, choice in [(0, 0), (0, 1), (1, 1), (2, 0)]:
        gate, up = (w13[ids[token, choice]] @ x[token]).chunk(2)
        want[token] += weights[token, choice] * w2[ids[token, choice]] @ (functional.silu(gate) * up)
    torch.testing.assert_close(OP.reference().compute(x, w13, w2, weights, ids), want)


@pytest.mark.parametrize(
    ("strategies", "tried"), [("[direct, fitted]", {"fitted"}), ("[direct]", {"direct"})], ids=["both", "direct alone"]
)
def test_the_tuner_tries_direct_on_many_tokens_only_where_nothing_else_is_allowed(tmp_path, strategies, tried):
    shapes = "{tokens: 1..4096, experts: 8, top_k: 2, hidden: 64, inner: 64}, tune_at: {tokens: [1, 4096]}"
    spec = write_spec(tmp_path, "moe", f"op: fused_moe, dtypes: bfloat16, strategies: {strategies}, shapes: {shapes}")
    few, many = find_points(find_specs([str(spec)]), TARGETS["sm_90a"])
    assert {config.strategy for config in few.configs} == tried | {"direct"}
    assert {config.strategy for config in many.configs} == tried


@pytest.mark.parametrize("workload", OP.reference().workloads)
@pytest.mark.parametrize("tokens", [1, 8, 130])
def test_a_workload_counts_the_experts_that_it_uses_and_no_two_sets_share_one(workload, tokens):
    bytes_moved, sets = find_workload(OP, MANY.resized(tokens=tokens), torch.device("cpu"), workload)
    held, read = [next(sets) for _ in range(8)], []
    for x, w13, w2, weights, ids in held:
        used = ids.unique().tolist()
        assert bytes_moved == 2 * x.nbytes + weights.nbytes + ids.nbytes + w13[used].nbytes + w2[used].nbytes
        read += [w13[expert].data_ptr() for expert in used]
    assert len(set(read)) == len(read)


@shapes
def test_token_counts_around_the_edges_of_tiles(results, device, key):
    for tokens in (1, 2, 3, 7, 8, 9, 16, 17, 33, 64, 65, 129):
        inputs = inputs_for(key, tokens, device)
        assert_all_right(results(key, inputs), key, inputs)


@shapes
def test_every_token_on_one_expert(results, device, key):
    for tokens in (1, 8, 9, 63, 64, 65, 127, 128, 129):
        *others, ids = inputs_for(key, tokens, device)
        last = key.size("experts") - 1
        # One row for each token, so that the expert's rows end around a tile's edge. Then one for each choice.
        once = torch.full_like(ids, -1).index_fill_(1, ids.new_tensor([1]).long(), last)
        for routing in (once, torch.full_like(ids, last), torch.zeros_like(ids)):
            assert_all_right(results(key, [*others, routing]), key, [*others, routing])


def test_each_of_512_experts_is_reached(results, device):
    *others, ids = inputs_for(MANY, 52, device)
    ids.view(-1).copy_(torch.arange(ids.numel()) * 77 % 512)
    assert len(ids.unique()) == 512
    assert_all_right(results(MANY, [*others, ids]), MANY, [*others, ids])


@shapes
@counts
def test_an_expert_that_a_token_names_twice_counts_twice(results, device, key, tokens):
    inputs = inputs_for(key, tokens, device)
    inputs[-1][::2, -1] = inputs[-1][::2, 0]
    assert_all_right(results(key, inputs), key, inputs)


@pytest.mark.parametrize("key", [MAIN, LONG_IDS, MANY, ODD], ids=["main", "int64", "512 experts", "odd"])
@counts
def test_an_invalid_id_adds_nothing_whatever_its_weight(results, device, key, tokens):
    inputs = with_invalid_ids(inputs_for(key, tokens, device))
    outputs = results(key, inputs)
    assert_all_right(outputs, key, inputs)
    assert tokens == 1 or not any(y[-1].any() for y in outputs)
    inputs[-1].fill_(-1)
    assert not any(y.any() for y in results(key, inputs))


@counts
def test_weights_need_not_be_a_routers(results, device, tokens):
    inputs = inputs_for(MAIN, tokens, device)
    inputs[3][:] = torch.tensor([0.0, -30.0, 7.0])
    assert_all_right(results(MAIN, inputs), MAIN, inputs)


@shapes
@counts
def test_a_nan_in_an_unused_expert_reaches_nothing(results, device, key, tokens):
    _, w13, w2, _, ids = inputs = inputs_for(key, tokens, device)
    # Each used expert lies between two others, into which a tile at its edge may reach.
    ids.copy_(ids % (len(w13) // 2) * 2 + 1)
    w13[::2], w2[::2] = torch.nan, torch.nan
    assert_all_right(results(key, inputs), key, inputs)


@shapes
@pytest.mark.parametrize("tokens", [2, 7, 130])
@pytest.mark.parametrize(("spoiled", "value"), [("x", torch.nan), ("x", torch.inf), ("weights", torch.nan)])
def test_a_nan_or_an_infinity_in_one_token_reaches_no_other(results, device, key, tokens, spoiled, value):
    inputs = inputs_for(key, tokens, device)
    inputs[-1][1] = inputs[-1][0]
    clean, is_other = results(key, inputs), torch.arange(tokens, device=device) != 1
    inputs[OP.inputs.index(spoiled)][1, 0] = value
    for y, before in zip(results(key, inputs), clean, strict=True):
        assert torch.equal(y[is_other], before[is_other])
        assert not y[1].isfinite().any()


@shapes
@counts
def test_equal_calls_give_equal_bits(results, device, key, tokens):
    inputs = inputs_for(key, tokens, device)
    first = results(key, inputs)
    for seed in range(1, 20 if device == "cuda" else 2):
        # Another routing leaves other bytes in the memory that the workspace comes from.
        results(key, inputs_for(key, tokens, device, seed))
        assert all(map(torch.equal, results(key, inputs), first))


@counts
def test_out_is_returned_and_what_it_held_is_not_added(fused_moe, device, tokens):
    inputs = with_invalid_ids(inputs_for(MAIN, tokens, device))
    out = torch.full_like(inputs[0], 7.0)
    assert fused_moe(*inputs, out=out) is out
    assert torch.equal(out, fused_moe(*inputs))


@pytest.mark.parametrize("key", [MANY, ODD], ids=["512 experts", "odd"])
def test_an_experts_output_may_be_beyond_float16_where_its_share_is_not(results, device, key):
    x, w13, w2, weights, ids = inputs_for(key, 20, device)
    inputs = 16 * x, w13, 2048 * w2, weights / 1024, ids
    (unweighted,) = in_float64(OP, [*inputs[:3], torch.ones_like(weights[:, :1]), ids[:, :1]])
    assert unweighted.abs().max() > torch.finfo(torch.float16).max
    assert_all_right(results(key, inputs), key, inputs)


@on_gpu
@pytest.mark.parametrize(
    ("key", "counts"),
    [
        (DEEP, (1, 3, 20, 700)),
        (SINGLE, (1, 2, 300)),
        (MANY, (257, 1025, 7000)),
        (MAIN, (255, 256, 257, 1024, 30_000)),
        (CROWD, (9, 30_000)),
    ],
    ids=["deep", "single", "512 experts", "main", "crowd"],
)
def test_every_config_is_right_for_long_sums_and_many_tokens(rig_for, device, key, counts):
    for tokens in counts:
        inputs = inputs_for(key, tokens, device)
        for each in (inputs, with_invalid_ids(inputs), [*inputs[:-1], torch.zeros_like(inputs[-1])]):
            assert_all_right(rig_for(key).results(key.resized(tokens=tokens), each), key, each)


@on_gpu
@shapes
@counts
def test_a_graph_replays_with_new_routing(fused_moe, device, key, tokens):
    inputs = inputs_for(key, tokens, device)
    fused_moe(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = fused_moe(*inputs)
    *others, ids = fresh = inputs_for(key, tokens, device, seed=1)
    for new in (fresh, [*others, torch.zeros_like(ids)], with_invalid_ids(fresh), inputs_for(key, tokens, device, 2)):
        for tensor, values in zip(inputs, new, strict=True):
            tensor.copy_(values)
        graph.replay()
        assert_right(OP.name, y, inputs)
        assert torch.equal(y, fused_moe(*inputs))


@on_gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_finds_nothing_in_any_config(device, target, cache, tool):
    Rig(cache, target, [MAIN, MANY])
    assert_sanitized(tool, [OP.name], __name__, cache, target)


def run_every_config(cache, target):
    rig = Rig(cache, target, [MAIN, MANY])
    for key, tokens in ((MAIN, 1), (MAIN, 70), (MANY, 3)):
        inputs = with_invalid_ids(inputs_for(key, tokens, "cuda"))
        assert_all_right(rig.results(key.resized(tokens=tokens), inputs), key, inputs)


if __name__ == "__main__":
    run_every_config(*sys.argv[1:])
    print("sanitized")
