import pytest
import torch

import kernelforge
from kernelforge import ArgumentError
from kernelforge.frontend.loader import known_ops
from kernelforge.keys import Key
from kernelforge.ops.routing.op import MOST_EXPERTS
from kernelforge.targets import TARGETS
from kernelforge.tuner.check import compare
from tests.helpers import build, entry_for, has_kernels, inputs_at, specs_of, write_spec

INF, NAN = torch.inf, torch.nan
KEYS = [request.variant.highest for spec in specs_of(["topk_softmax"]) for request in spec.requests]
every_key = pytest.mark.parametrize("key", KEYS, ids=str)
both_forms = pytest.mark.parametrize("renormalize", [True, False])


@pytest.fixture(scope="module")
def kernels(cache_for, target):
    return kernelforge.load(cache_for(target, "topk_softmax"))


def key_at(experts, top_k, dtype="bfloat16", tokens=37):
    return Key("topk_softmax", dtype, (), (("tokens", tokens), ("experts", experts), ("top_k", top_k)))


def in_order(row):
    """The experts, with NaN first. Python's sort is stable, and takes -0.0 for 0.0."""
    return sorted(range(len(row)), key=lambda expert: (1, -row[expert]) if row[expert] == row[expert] else (0, 0))


def assert_routes(route, logits, top_k, renormalize):
    weights, ids = route(logits, top_k, renormalize=renormalize)
    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int32)
    assert ids.tolist() == [in_order(row)[:top_k] for row in logits.tolist()]
    wanted = logits.double().softmax(-1).gather(-1, ids.long())
    if renormalize:
        wanted /= wanted.sum(-1, keepdim=True)
    assert torch.equal(weights.isnan(), wanted.isnan())
    assert compare("weights", weights.nan_to_num(), wanted.nan_to_num()) <= 1


def from_bits(bits, like):
    return bits.to(like.device, torch.int32 if like.element_size() == 4 else torch.int16).view(like.dtype)


def awkward_logits(key, device):
    (logits,) = inputs_at(key, device)
    limits, experts = torch.finfo(logits.dtype), key.size("experts")
    places, sign = torch.arange(experts), -(1 << (limits.bits - 1))
    logits[0], logits[1], logits[2], logits[3], logits[4] = 1.5, -INF, INF, NAN, limits.min
    logits[5] = from_bits(places % 3 % 2 * sign, logits)  # 0.0 and -0.0
    logits[6] = from_bits(places % 5 + places % 2 * sign, logits)  # subnormal numbers
    logits[7] = from_bits(places % 7 + (1 << (limits.bits - 2)), logits)  # neighbours of 2
    logits[8] = -logits[7]
    logits[9, [3, 40, -1]] = from_bits(torch.tensor([-1, -sign - 2, -sign - 1]), logits)  # NaNs of either sign
    logits[9, 1] = INF
    logits[10, [5, -2]] = INF
    logits[11, 2:-1] = -INF
    logits[12, 0], logits[12, -1] = limits.min, limits.max
    logits[13] -= 1000
    logits[14] = places.to(logits)
    return logits


@both_forms
@every_key
def test_ids_are_exact_and_weights_are_torchs_for_ties_zeros_infinities_and_nan(kernels, device, key, renormalize):
    for route in (kernels.topk_softmax, known_ops()[key.op].reference().compute):
        assert_routes(route, awkward_logits(key, device), key.size("top_k"), renormalize)


def test_weights_sum_to_1_by_default(kernels, device):
    weights, _ = kernels.topk_softmax(*inputs_at(key_at(128, 8), device), 8)
    assert compare("sums", weights.sum(-1), torch.ones(37, device=device)) <= 1


@pytest.mark.parametrize("top_k", [0, -1, 129, 8.0, None])
def test_a_top_k_that_cannot_be_is_named(kernels, device, top_k):
    with pytest.raises(ArgumentError, match="top_k"):
        kernels.topk_softmax(*inputs_at(key_at(128, 8), device), top_k)


def test_only_cpu_takes_more_experts_than_a_warp_holds():
    assert all(has_kernels(key_at(MOST_EXPERTS, 8), target) for target in TARGETS)
    assert [target for target in TARGETS if has_kernels(key_at(MOST_EXPERTS + 1, 8), target)] == ["cpu"]


@pytest.mark.slow
def test_few_and_many_experts_and_tokens(device, target, tmp_path):
    keys = [key_at(1, 1), key_at(8, 2, tokens=16385), key_at(60, 4, "float16"), key_at(160, 33, "float32")]
    keys += [key_at(384, 8), key_at(MOST_EXPERTS, 17), key_at(MOST_EXPERTS, 2, "float32")]
    keys += [key_at(8193, 3)] if target == "cpu" else []
    build(tmp_path, write_spec(tmp_path, "routers", *map(entry_for, keys)), target=target)
    for key in keys:
        logits = awkward_logits(key, device) if key.size("experts") >= 60 else inputs_at(key, device)[0]
        for renormalize in (True, False):
            assert_routes(kernelforge.load(tmp_path).topk_softmax, logits, key.size("top_k"), renormalize)
