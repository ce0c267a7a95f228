import importlib.util
import inspect
import runpy
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import kernelforge
from kernelforge import ArgumentError
from kernelforge.frontend.loader import known_ops
from kernelforge.keys import Key
from kernelforge.tuner.check import as_tuple, with_copies
from kernelforge.tuner.expected import scalars_to_check
from tests.helpers import assert_right, assert_serves, call, copies_of, inputs_at, key_of
from tests.ops.rig import Rig

RULE, CONV, INPUTS = "gated_delta_decode", "causal_conv1d_update", "gated_delta_inputs"
STEPS = 64
#: Bounds on the norm of the error over the norm of the result. A 16-bit state is rounded at every step.
RELATIVE_ERRORS = {"float32": 2e-6, "float16": 1e-3, "bfloat16": 8e-3}

each_op = pytest.mark.parametrize("op", [RULE, CONV, INPUTS])
every_dtype = pytest.mark.parametrize("dtype", RELATIVE_ERRORS)
on_cpu = pytest.mark.parametrize("device", ["cpu"], indirect=True)
on_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)


def key_in(op, dtype, **sizes):
    return key_of(op, **sizes)._replace(dtype=dtype)


def named_inputs(key, device, seed=0):
    return dict(zip(known_ops()[key.op].inputs, inputs_at(key, device, seed), strict=True))


def assert_near(got, want, dtype):
    assert got.shape == want.shape
    assert (got.double() - want.double()).norm() / want.double().norm() < RELATIVE_ERRORS[dtype]


def chained(function, key, device, varying, **settings):
    """Take STEPS steps on one pool, with new values of the `varying` inputs at each.

    Returns the inputs, the outputs, and the batch's last states. What varies has the steps as its second axis, and the
    pool is the batch's first states.
    """
    fixed = named_inputs(key, device)
    fixed["slots"] = slots = torch.arange(key.size("batch") + 1, 1, -1, dtype=torch.int32, device=device)
    first, outputs = fixed["pool"][slots], []
    tokens = [named_inputs(key, device, seed) for seed in range(1, STEPS + 1)]
    for token in tokens:
        outputs.append(as_tuple(function(**fixed | {name: token[name] for name in varying}, **settings)))
    sequences = {name: torch.stack([token[name] for token in tokens], 1) for name in varying}
    stacked = [torch.stack(each, 1) for each in zip(*outputs, strict=True)]
    return fixed | sequences | {"pool": first}, stacked, fixed["pool"][slots]


def assert_rule_follows(other, kernels, device, dtype, l2norm):
    """`other` takes whole float32 sequences, and states of [dim_k, dim_v], as flash-linear-attention does."""
    varying = "q", "k", "v", "g", "beta"
    given, (o,), states = chained(kernels.gated_delta_decode, key_in(RULE, dtype), device, varying, l2norm=l2norm)
    sequences = {name: given[name].float() for name in varying}
    first = given["pool"].mT.float().contiguous()
    wanted = other(**sequences, initial_state=first, output_final_state=True, use_qk_l2norm_in_kernel=l2norm)
    assert_near(o, wanted[0], dtype)
    assert_near(states.mT, wanted[1], dtype)


@every_dtype
def test_64_steps_follow_the_naive_rule_of_flash_linear_attention(kernels, device, dtype):
    # Its package imports Triton, and this file does not.
    path = Path(importlib.util.find_spec("fla").origin).parent / "ops" / "gated_delta_rule" / "naive.py"
    naive = runpy.run_path(str(path))["naive_recurrent_gated_delta_rule"]

    def rule(q, k, use_qk_l2norm_in_kernel, **others):
        return naive(q.repeat_interleave(2, 2), k.repeat_interleave(2, 2), **others)

    assert_rule_follows(rule, kernels, device, dtype, l2norm=False)


@on_gpu
@pytest.mark.parametrize("l2norm", [False, True])
@every_dtype
def test_64_steps_follow_the_kernel_of_flash_linear_attention(kernels, device, dtype, l2norm):
    rule = pytest.importorskip("fla.ops.gated_delta_rule").fused_recurrent_gated_delta_rule
    assert_rule_follows(rule, kernels, device, dtype, l2norm)


def of_qwen3_next(name):
    """transformers' own torch code, which it would otherwise swap for a kernel that is installed."""
    return inspect.unwrap(getattr(importlib.import_module("transformers.models.qwen3_next.modeling_qwen3_next"), name))


@pytest.mark.slow
@on_cpu
@pytest.mark.parametrize("l2norm", [False, True])
@every_dtype
def test_64_steps_follow_the_rule_of_transformers(kernels, device, dtype, l2norm):
    def rule(q, k, v, **others):
        return of_qwen3_next("torch_recurrent_gated_delta_rule")(q, k, v, **others)

    assert_rule_follows(rule, kernels, device, dtype, l2norm)


def by_torch(x, states, weight, bias, activation):
    """One convolution of the whole sequence, with the parameters of transformers' update."""
    inputs = torch.cat([states, x], -1)
    states.copy_(inputs[..., x.shape[-1] :])
    y = functional.conv1d(inputs, weight[:, None], bias, groups=len(weight))
    return functional.silu(y) if activation else y


def by_transformers(x, *others):
    update = of_qwen3_next("causal_conv1d_update")
    return torch.cat([update(token, *others) for token in x.split(1, -1)], -1)


@pytest.mark.parametrize(
    ("device", "other"),
    [
        ("cpu", by_torch),
        pytest.param("cpu", by_transformers, marks=pytest.mark.slow),
        pytest.param("cuda", by_torch, marks=pytest.mark.gpu),
    ],
    indirect=["device"],
)
@pytest.mark.parametrize("silu", [False, True])
@every_dtype
def test_64_steps_follow_another_convolution(kernels, device, other, dtype, silu):
    given, (y,), states = chained(kernels.causal_conv1d_update, key_in(CONV, dtype), device, ["x"], silu=silu)
    x, wanted_states, weight, bias = (given[name].double() for name in ("x", "pool", "weight", "bias"))
    assert_near(y, other(x.mT, wanted_states, weight, bias, "silu" if silu else None).mT, dtype)
    assert torch.equal(states.double(), wanted_states)


@every_dtype
def test_the_fused_inputs_are_the_convolution_of_q_k_and_v_and_the_gates(kernels, device, dtype):
    given, outputs, states = chained(kernels.gated_delta_inputs, key_in(INPUTS, dtype), device, list("qkvab"))
    t = {name: tensor.double() for name, tensor in given.items()}
    x = torch.cat([t[name].flatten(2) for name in "qkv"], 2)
    y = by_torch(x.mT, t["pool"], t["weight"], t["bias"], "silu").mT
    assert_near(torch.cat([output.flatten(2) for output in outputs[:3]], 2), y, dtype)
    assert torch.equal(states.double(), t["pool"])
    assert_near(outputs[3], -t["a_log"].exp() * (1 + (t["a"].flatten(2) + t["dt_bias"]).exp()).log(), "float32")
    assert_near(outputs[4], 1 / (1 + (-t["b"].flatten(2)).exp()), "float32")


def test_the_gates_keep_their_precision_at_both_extremes(kernels, device):
    t = named_inputs(key_in(INPUTS, "float32", batch=2), device)
    extremes = torch.tensor([-1e4, -60, -17, 0, 19, 21, 100, 1e4], device=device).view(2, 2, 2)
    t |= {"a": extremes, "b": extremes, "slots": t["slots"].new_tensor([1, 0]), "dt_bias": t["dt_bias"] * 0}
    *_, g, beta = kernels.gated_delta_inputs(**t)
    exact = extremes.double().flatten(1)
    wanted = -t["a_log"].double().exp() * exact.logaddexp(exact * 0), exact.sigmoid()
    torch.testing.assert_close((g.double(), beta.double()), wanted, rtol=2e-6, atol=0)


@pytest.mark.parametrize(("scale", "meaning"), [(None, 128**-0.5), (0, 0.0), (-1.5, -1.5)])
def test_only_a_scale_of_none_is_the_default(kernels, device, scale, meaning):
    inputs = inputs_at(key_in(RULE, "float32"), device)
    unscaled = kernels.gated_delta_decode(*copies_of(inputs), scale=1)
    torch.testing.assert_close(kernels.gated_delta_decode(*inputs, scale=scale), meaning * unscaled)


def test_l2norm_takes_keys_of_any_length_and_of_none(kernels, device):
    key = key_in(RULE, "float32")
    q, k, *_ = inputs = inputs_at(key, device)
    for row, factor in enumerate((0, 1e-3, 1e4)):
        q[row] *= factor
        k[row] *= factor
    before = copies_of(inputs)
    assert_right(RULE, call(kernels.gated_delta_decode, key, inputs, l2norm=True), before, l2norm=True)


def test_o_comes_from_the_unrounded_state(kernels, device):
    t = {name: torch.zeros_like(each) for name, each in named_inputs(key_in(RULE, "bfloat16", batch=1), device).items()}
    # Columns 0 and 1 become 1 + 2**-10 and 1, which bfloat16 cannot tell apart.
    t["pool"][..., :2], t["k"][..., 0], t["v"][...], t["beta"][...] = 1, 1, 2, 2**-10
    t["q"][..., 0], t["q"][..., 1] = 1, -1
    before = t["pool"].clone()
    assert (kernels.gated_delta_decode(**t, scale=1) == 2**-10).all()
    assert torch.equal(t["pool"], before)


def test_a_nan_stays_in_its_row_of_the_state(kernels, device):
    t = named_inputs(key_of(RULE), device)
    slot = int(t["slots"][1])
    t["pool"][slot, 2, 3, 4] = torch.nan
    assert kernels.gated_delta_decode(**t).isnan().nonzero().tolist() == [[1, 2, 3]]
    assert t["pool"].isnan().any(-1).nonzero().tolist() == [[slot, 2, 3]]


@pytest.mark.parametrize(
    ("slots", "pool_size"),
    [
        (torch.tensor([3, -1, 0, -1, 1], dtype=torch.int32), 5),
        (torch.tensor([5, 4, 2**31 - 1, -(2**31), -2], dtype=torch.int32), 5),
        (torch.tensor([3, 2**32 + 1, 0, 2 - 2**32, -(2**63)]), 5),
        (torch.tensor([0, -1, 1, 0, 0]), 0),
    ],
    ids=["-1", "past the ends", "int64", "no pool"],
)
@each_op
def test_padding_touches_no_state_and_gives_zeros(kernels, device, op, slots, pool_size):
    """The pool is an offset view, as the vLLM plug-in passes it, with a slot on each side that must stay as it is."""
    key, slots = key_of(op), slots.to(device)
    t, live = named_inputs(key, device), (slots >= 0) & (slots < pool_size)
    whole, wanted = t["pool"], t["pool"].clone()
    t |= {"pool": whole[1 : 1 + pool_size], "slots": slots}
    before = copies_of(t.values())
    # A server leaves whatever it likes in padded rows.
    for name in t.keys() & {"q", "k", "v", "g", "beta", "x", "a", "b"}:
        t[name][~live] = torch.nan
    got = call(getattr(kernels, op), key, list(t.values()))
    assert_right(op, got, before)
    assert not any(output[~live].any() for output in got[:-1])
    wanted[slots[live] + 1] = whole[slots[live] + 1]
    assert torch.equal(whole, wanted)


@each_op
def test_a_pool_may_be_part_of_pages_that_hold_more(kernels, device, op):
    """vLLM keeps both of a layer's states in one page for each slot."""
    key = key_of(op)
    t = named_inputs(key, device)
    pool, length = t["pool"], t["pool"][0].numel()
    pages = pool.new_full((len(pool), length + 128), 7)
    t["pool"] = pages.as_strided(pool.shape, (pages.stride(0), *pool.stride()[1:]), 64).copy_(pool)
    assert_serves(kernels, key, list(t.values()))
    assert (pages[:, :64] == 7).all() and (pages[:, -64:] == 7).all()


@pytest.mark.parametrize("op", [CONV, INPUTS])
def test_both_orders_of_a_convolutions_pool_give_the_same_bits(kernels, device, op):
    key = key_of(op)
    t = named_inputs(key, device)
    assert t["pool"].stride(1) == 1
    of_contiguous = call(getattr(kernels, op), key, list((t | {"pool": t["pool"].contiguous()}).values()))
    assert all(map(torch.equal, assert_serves(kernels, key, list(t.values())), of_contiguous))


@pytest.mark.parametrize("op", [CONV, INPUTS])
def test_a_pool_of_another_width_is_refused(kernels, device, op):
    t = named_inputs(key_of(op), device)
    with pytest.raises(ArgumentError, match=r"\b(pool|weight) has"):
        getattr(kernels, op)(**t | {"pool": t["pool"].new_zeros(*t["pool"].shape[:2], 4)})


def odd_key(op, dtype, *sizes, **options):
    names = [dim.name for dim in known_ops()[op].dims]
    return Key(op, dtype, tuple(options.items()), tuple(zip(names, (3, *sizes), strict=True)))


ODD_KEYS = [
    odd_key(RULE, "bfloat16", 1, 2, 264, 19),
    odd_key(RULE, "float16", 1, 1, 1, 1),
    odd_key(RULE, "bfloat16", 1, 2, 128, 128, state_dtype="float32"),
    odd_key(CONV, "bfloat16", 1, 1),
    odd_key(CONV, "float16", 333, 2),
    odd_key(CONV, "bfloat16", 520, 7),
    odd_key(INPUTS, "bfloat16", 3, 3, 6, 10, 3),
    odd_key(INPUTS, "float16", 2, 67, 8, 8, 2),
]


@pytest.mark.slow
def test_every_config_is_right_at_odd_sizes(device, target, cache):
    rig = Rig(cache, target, ODD_KEYS)
    for key in ODD_KEYS:
        inputs = inputs_at(key, device)
        for scalars in scalars_to_check(known_ops()[key.op], key):
            for got in rig.results_on_copies(key, inputs, **scalars):
                assert_right(key.op, got, inputs, **scalars)


@on_gpu
@pytest.mark.parametrize(
    ("op", "peer"),
    [(op, peer) for op in (RULE, CONV) for peer in known_ops()[op].reference().peers],
    ids=lambda each: getattr(each, "name", each),
)
def test_a_peer_computes_what_the_op_does(kernels, device, op, peer):
    pytest.importorskip(peer.module)
    key, declared = key_in(op, "bfloat16"), known_ops()[op]
    inputs = next(declared.reference().workloads["unpadded"](key, torch.Generator(device).manual_seed(0)).sets)
    for scalars in scalars_to_check(declared, key):
        ours = getattr(kernels, op)(*with_copies(declared, inputs), **scalars)
        assert_near(peer.make()(*inputs, **scalars), ours, "bfloat16")


@on_gpu
@each_op
def test_a_graph_follows_slots_that_the_kernel_before_it_writes(cache_for, kernels, device, target, op):
    key, add = key_of(op), kernelforge.load(cache_for(target, "add")).add
    t = named_inputs(key, device)
    # `add` signals early, so the op guesses from slots that are about to change. Small ones pass through it as floats.
    staged, upcoming, zeros = torch.zeros(3, 2, 64, device=device)
    t["slots"], graph = staged.view(torch.int32)[0, :5], torch.cuda.CUDAGraph()
    upcoming.view(torch.int32)[0, :5] = torch.arange(5)
    add(upcoming, zeros, out=staged), getattr(kernels, op)(**t)
    with torch.cuda.graph(graph):
        add(upcoming, zeros, out=staged)
        got = call(getattr(kernels, op), key, list(t.values()))
    for seed in range(20):
        # Those from 7 on are padding.
        slots = torch.randperm(9, generator=torch.Generator().manual_seed(seed), dtype=torch.int32)[:5].to(device)
        upcoming.view(torch.int32)[0, :5] = slots
        before = copies_of((t | {"slots": slots}).values())
        graph.replay()
        assert_right(op, got, before)
