import pytest
import torch
from torch.nn import functional

import kernelforge
from kernelforge import ArgumentError
from kernelforge.compiler.build import Builder
from kernelforge.frontend.loader import known_ops
from kernelforge.keys import Key
from kernelforge.store.cache import Cache
from kernelforge.targets import TARGETS
from kernelforge.tuner.check import compare
from kernelforge.tuner.pinned import build_trials
from kernelforge.tuner.timing import Stopwatch, find_workload
from tests.helpers import assert_right, assert_serves, call, copies_of, inputs_at, keywords_at, specs_of
from tests.ops.rig import every_kernel

OP = known_ops()["rope_and_cache"]
KEYS = {request.variant.dtype: request.variant.highest for spec in specs_of([OP.name]) for request in spec.requests}
WHOLE, PARTIAL = KEYS["float16"], KEYS["bfloat16"]
both_kinds = pytest.mark.parametrize("key", [WHOLE, PARTIAL], ids=["whole heads", "partial, in neighbouring pairs"])


@pytest.fixture(scope="module")
def kernels(cache_for, target):
    return kernelforge.load(cache_for(target, OP.name))


def named_inputs(key, device):
    return dict(zip(OP.inputs, inputs_at(key, device), strict=True))


def serve(kernels, key, named, **more):
    return assert_serves(kernels, key, list(named.values()), **more)


@pytest.mark.parametrize("offset", [0.0, 1.0])
@both_kinds
def test_it_is_a_norm_then_a_rotation_then_a_store(kernels, device, key, offset):
    """Against plain loops and complex numbers, which share nothing with the reference."""
    t, head_size, half = named_inputs(key, device), key.size("head_size"), key.size("rotary_dim") // 2
    is_neox = keywords_at(key)["is_neox"]
    firsts, seconds = (
        (slice(half), slice(half, 2 * half)) if is_neox else (slice(0, 2 * half, 2), slice(1, 2 * half, 2))
    )
    turns = torch.complex(*t["table"].double()[t["positions"], None].chunk(2, -1))
    wanted = {name: t[name].double() for name in ("key_cache", "value_cache")}
    for name, norm in (("query", "q_norm"), ("key", "k_norm")):
        weight = t[norm].double() + offset
        heads = functional.rms_norm(t[name].double().unflatten(1, (-1, head_size)), [head_size], weight, 0.5)
        pairs = torch.complex(heads[..., firsts], heads[..., seconds]) * turns
        heads[..., firsts], heads[..., seconds] = pairs.real, pairs.imag
        wanted[name] = heads.flatten(1)
    for token, slot in enumerate(t["slots"].tolist()):
        if slot >= 0:
            place = divmod(slot, key.size("page_size"))
            wanted["key_cache"][place] = wanted["key"][token].view(-1, head_size)
            wanted["value_cache"][place] = t["value"][token].view(-1, head_size)
    kernels.rope_and_cache(**t, eps=0.5, offset=offset, is_neox=is_neox)
    assert all(compare(name, t[name], each) <= 1 for name, each in wanted.items())


@both_kinds
def test_the_caches_get_the_very_bits_of_key_and_value(kernels, device, key):
    t = named_inputs(key, device)
    t["value"][0, :3] = t["value"].new_tensor([torch.nan, -0.0, torch.inf])
    call(kernels.rope_and_cache, key, list(t.values()))
    for name in ("key", "value"):
        stored = t[f"{name}_cache"].flatten(0, 1)[t["slots"][:-1]].flatten(1)
        assert torch.equal(stored.view(torch.int16), t[name][:-1].view(torch.int16))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)], ids=["NHD", "HND"])
@both_kinds
def test_the_caches_may_be_the_halves_of_one_buffer_in_either_order(kernels, device, key, order):
    t = named_inputs(key, device)
    buffer = torch.cat([t["key_cache"], t["value_cache"]], -1).permute(order).contiguous().permute(order)
    t["key_cache"], t["value_cache"] = buffer.chunk(2, -1)
    serve(kernels, key, t)


@pytest.mark.parametrize("key", OP.signature.expand(PARTIAL), ids=lambda key: str(dict(key.options)))
def test_a_bad_position_is_not_rotated_and_a_bad_slot_is_not_stored(kernels, device, key):
    t = named_inputs(key, device) | {"q_norm": None, "k_norm": None}
    slot_count = t["key_cache"].shape[:2].numel()
    for name, first, end in (("positions", 0, len(t["table"])), ("slots", 2, slot_count)):
        limits = torch.iinfo(t[name].dtype)
        # The last one is 1 in its low 32 bits.
        bad = [-1, end, limits.min, limits.max, min(2**32 + 1, limits.max)]
        t[name][first : first + 5] = t[name].new_tensor(bad)
    before = {name: t[name].clone() for name in OP.mutates}
    serve(kernels, key, t)
    assert all(torch.equal(t[name][:5], before[name][:5]) for name in ("query", "key"))
    for name in ("key_cache", "value_cache"):
        changed = (t[name] != before[name]).flatten(0, 1).flatten(1).any(1).nonzero().flatten()
        assert changed.tolist() == sorted(slot for slot in t["slots"].tolist() if 0 <= slot < slot_count)


@pytest.mark.parametrize("emptied", [["table"], ["key_cache", "value_cache"]], ids=["table", "caches"])
def test_a_table_or_caches_with_no_rows_leave_the_rest_of_the_work(kernels, device, emptied):
    t = named_inputs(WHOLE, device)
    serve(kernels, WHOLE, t | {name: t[name][:0] for name in emptied})


def test_without_a_norm_the_lanes_past_the_table_keep_their_bits(kernels, device):
    t = named_inputs(PARTIAL, device) | {"q_norm": None, "k_norm": None}
    rests = [
        t[name].unflatten(1, (-1, PARTIAL.size("head_size")))[..., t["table"].shape[1] :] for name in ("query", "key")
    ]
    before = copies_of(rests)
    serve(kernels, PARTIAL, t)
    assert all(map(torch.equal, rests, before))


def test_tokens_may_be_two_axes_that_do_not_merge_and_heads_an_axis_of_their_own(kernels, device):
    key = WHOLE.resized(tokens=12)
    t = named_inputs(key, device)
    for name in ("positions", "query", "key", "value", "slots"):
        t[name] = t[name].unflatten(0, (3, 4))[:, :3]
    serve(kernels, key, t | {name: t[name].unflatten(-1, (-1, 128)) for name in ("key", "value")})


@pytest.mark.slow
def test_every_config_takes_a_query_with_a_gate_after_each_head(device, target, cache):
    """As Qwen3-Next has it, with the page size that vLLM gives that model."""
    sizes = {"tokens": 37, "q_heads": 16, "kv_heads": 2, "head_size": 256, "page_size": 544, "rotary_dim": 64}
    key = Key(OP.name, "bfloat16", (), tuple(sizes.items()))
    trials = build_trials(Builder(Cache(cache)), TARGETS[target], {OP: every_kernel(key, target)})[OP]
    for kernel in every_kernel(key, target):
        t = named_inputs(key, device)
        gated = t["query"].unflatten(1, (16, 256)).repeat(1, 1, 2).flatten(1)
        heads = torch.cat([gated, t["key"], t["value"]], 1).split([16 * 512, 512, 512], 1)
        (t["query"], gate), t["key"], t["value"] = heads[0].unflatten(1, (16, 512)).chunk(2, -1), *heads[1:]
        before = copies_of(t.values())
        trials.launcher(kernel, scalars={"offset": 1.0})(list(t.values()), [])
        assert_right(OP.name, [t[name] for name in OP.mutates], before, offset=1.0)
        assert torch.equal(gate, before[1])


def test_flat_heads_must_fit_the_head_size_of_the_caches(kernels, device):
    t = named_inputs(WHOLE, device)
    with pytest.raises(ArgumentError, match=r"query has shape \[37, 632\].* with head_size=128"):
        kernels.rope_and_cache(**t | {"query": t["query"][:, 8:]})
    with pytest.raises(ArgumentError, match=r"value has shape \[37, 128\]"):
        kernels.rope_and_cache(**t | {"value": t["value"][:, 128:]})


def test_a_compiled_call_may_leave_out_a_norm_and_write_to_views_of_two_buffers(kernels, device):
    t = named_inputs(WHOLE, device) | {"q_norm": None}
    before = copies_of(t.values())

    @torch.compile(fullgraph=True)
    def step(qkv, caches):
        heads = qkv.split([640, 256, 256], 1)
        kernels.rope_and_cache(t["positions"], *heads, t["table"], *caches.chunk(2, -1), t["slots"], k_norm=t["k_norm"])

    step(t["query"]._base, t["key_cache"]._base)
    assert_right(OP.name, [t[name] for name in OP.mutates], before)


@pytest.mark.parametrize(
    ("name", "elements"), [("plain", 3 * 2 * 32 + 3 * (88 + 32) + 3 * 3 * 88), ("normed", 3 * 7 * 88)]
)
def test_a_workload_counts_the_bytes_that_a_call_must_move(kernels, device, name, elements):
    """`elements` are those of one token's heads, as they are read, written and stored."""
    workload = find_workload(OP, PARTIAL, torch.device(device), name)
    of_norms = 2 * 88 if name == "normed" else 0
    assert workload.bytes_moved == 2 * (37 * (elements + 32) + of_norms) + 37 * 2 * 8
    (inputs, *_) = Stopwatch(torch.device(device), 2**30).input_sets(workload)
    assert [each is None for each in inputs[-2:]] == [name == "plain"] * 2
    assert_serves(kernels, PARTIAL, inputs)
