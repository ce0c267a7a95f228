import math
import random

import pytest
import torch

from kernelforge import ArgumentError
from kernelforge.keys import Key
from kernelforge.ops.attention.reference import inputs_of, paged_attention
from kernelforge.tuner.check import compare
from tests.helpers import assert_right, cli, key_of, write_spec
from tests.ops.rig import Rig

OP = "paged_attention"
#: The dtype, then query heads, key heads, head size and page size.
FAMILIES = [
    ("bfloat16", 32, 8, 64, 16),
    ("float16", 7, 1, 96, 32),
    ("bfloat16", 32, 2, 128, 48),
    ("float16", 16, 1, 256, 17),
    ("bfloat16", 3, 3, 256, 256),
    ("float16", 18, 1, 20, 5),
    # Qwen3-Next. vLLM makes a page as large as the state of one of its other layers.
    ("bfloat16", 16, 2, 256, 544),
]
LENGTHS = {
    "edges": [0, 1, 15, 16, 17, 31, 32, 33, 0, 47, 48, 49, 255, 256, 257, 0],
    "one long among short": [3, 40, 21_013, 1, 0, 170],
    "many": [random.Random(0).choice([0, 1, 9, 16, 40]) + each % 7 for each in range(333)],
    "all empty": [0, 0, 0],
}


def key_at(family, batch):
    dtype, *sizes = family
    names = "batch", "q_heads", "kv_heads", "head_size", "page_size"
    return Key(OP, dtype, (), tuple(zip(names, (batch, *sizes), strict=True)))


def inputs_with(key, lengths, device):
    return list(inputs_of(key.resized(batch=len(lengths)), lengths, torch.Generator(device).manual_seed(0)))


def poison_the_rest(inputs, window=0):
    """NaN in every token that no sequence attends to, and wild pages past the end of each row of the table."""
    _, keys, values, table, lengths = inputs
    page_size, is_used = keys.shape[1], torch.zeros(keys.shape[:2], dtype=torch.bool, device=keys.device)
    for row, length in zip(table, lengths.tolist(), strict=True):
        tokens = torch.arange(max(length - window, 0) if window else 0, length, device=keys.device)
        is_used[row[tokens // page_size], tokens % page_size] = True
        row[math.ceil(length / page_size) :] = 2**30
    keys[~is_used] = values[~is_used] = torch.nan


def with_infinities(key, device):
    """Each sequence's columns 1 to 5 get: infinity, its negative, both, NaN, and infinity for every token."""
    inputs = inputs_with(key, [1, 2, 16, 41, 600], device)
    _, keys, values, table, lengths = inputs
    page_size, chance = keys.shape[1], random.Random(0)
    for row, length in zip(table, lengths.tolist(), strict=True):
        for column, value in [(1, math.inf), (2, -math.inf), (3, math.inf), (3, -math.inf), (4, math.nan)]:
            page, offset = divmod(chance.randrange(length), page_size)
            values[row[page], offset, :, column] = value
    values[..., 5] = values[table[-1, 0], 0, :, -1] = math.inf
    poison_the_rest(inputs)
    return inputs


def assert_infinities_are_right(o, inputs, scale):
    wanted = paged_attention(*(each.double() for each in inputs[:3]), *inputs[3:], scale=scale)
    is_finite = wanted.isfinite()
    assert wanted[..., [1, 2, 5]].isinf().all()
    torch.testing.assert_close(o[~is_finite].double(), wanted[~is_finite], equal_nan=True)
    assert compare("o", o[is_finite], wanted[is_finite]) <= 1


def scales_for_infinities(key):
    """With 0, a weight is exact in 16 bits. With the last, many are below float16's range."""
    return 0.0, None, 3 * key.size("head_size") ** -0.5


def test_an_infinite_value_stays_that_infinity(kernels, device):
    key = key_of(OP)
    inputs = with_infinities(key, device)
    for scale in scales_for_infinities(key):
        assert_infinities_are_right(kernels.paged_attention(*inputs, scale=scale), inputs, scale)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_every_config_is_right_for_any_mix_of_lengths_and_for_infinite_values(family, device, target, cache):
    rig = Rig(cache, target, [key_at(family, 1)])
    for lengths in LENGTHS.values():
        if device == "cpu":
            lengths = [min(length, 700) for length in lengths[:40]]
        key = key_at(family, len(lengths))
        for window in (0, 1, 100):
            inputs = inputs_with(key, lengths, device)
            poison_the_rest(inputs, window)
            for o in rig.results(key, inputs, window=window):
                assert_right(OP, o, inputs, window=window)
    key = key_at(family, 5)
    inputs = with_infinities(key, device)
    for scale in scales_for_infinities(key):
        for o in rig.results(key, inputs, scale=scale):
            assert_infinities_are_right(o, inputs, scale)


def test_the_reference_is_torchs_attention():
    query, keys, values, table, lengths = inputs_with(key_at(("float32", 6, 2, 32, 16), 1), [41], "cpu")
    k, v = (cache[table[0]].flatten(0, 1)[41 - 30 : 41].transpose(0, 1) for cache in (keys, values))
    want = torch.nn.functional.scaled_dot_product_attention(query[0, :, None], k, v, enable_gqa=True)
    torch.testing.assert_close(paged_attention(query, keys, values, table, lengths, window=30)[0], want[:, 0])


def test_a_length_of_zero_gives_zeros(kernels, device):
    inputs = inputs_with(key_of(OP), [0, 50, 0], device)
    poison_the_rest(inputs)
    o = kernels.paged_attention(*inputs)
    assert not o[::2].any() and o[1].any()
    query, keys, values, table, lengths = inputs
    assert not kernels.paged_attention(query, keys, values, table[:, :0], lengths).any()
    assert not kernels.paged_attention(query, keys[:0], values[:0], table, lengths).any()


@pytest.mark.parametrize("scale", [None, 0.0, -0.0, 1e-60, -0.3, 1.0])
def test_only_none_means_the_default_scale(kernels, device, scale):
    inputs = inputs_with(key_of(OP), [70, 3], device)
    assert_right(OP, kernels.paged_attention(*inputs, scale=scale), inputs, scale=scale)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_bad_page_is_left_out_and_a_bad_length_ends_with_the_table(kernels, device, dtype):
    *floats, table, lengths = inputs_with(key_of(OP), [100] * 6, device)
    table, lengths, limits = table.to(dtype), lengths.to(dtype), torch.iinfo(dtype)
    table[0, 0], table[1, 3], table[1, 4], table[2] = -1, len(floats[1]), limits.max - 1, limits.min
    lengths[3], lengths[4], lengths[5] = -5, limits.max, limits.min
    inputs = [*floats, table, lengths]
    o = kernels.paged_attention(*inputs)
    assert_right(OP, o, inputs)
    assert not o[[2, 3, 5]].any()


def test_a_nan_that_is_attended_to_reaches_only_its_own_heads(kernels, device):
    inputs = inputs_with(key_of(OP), [300, 300], device)
    _, keys, _, table, _ = inputs
    keys[table[0, 7], 2, 0, 5] = torch.nan
    assert torch.equal(kernels.paged_attention(*inputs).isnan(), paged_attention(*inputs).isnan())


def test_many_small_weights_still_count_in_float16(kernels, device):
    """Each is below float16's least number, and together they make a thousandth of the result."""
    inputs = inputs_with(key_at(("float16", 12, 1, 96, 24), 1), [24], device)
    query, keys, values, table, _ = inputs
    query.zero_()[..., 0], keys[..., 0], values[:] = 1, -17.5, 100
    keys[table[0, 0], 0, :, 0], values[table[0, 0], 0] = 0, 0
    inputs[3:] = table[:, :1].expand(1, 2000), torch.tensor([48_000], dtype=torch.int32, device=device)
    o = kernels.paged_attention(*inputs, scale=1.0)
    torch.testing.assert_close(o, torch.full_like(o, 100 * 23 * math.exp(-17.5)), rtol=0.01, atol=0)


def test_query_heads_must_share_the_key_heads_evenly(kernels, device, tmp_path):
    query, *others = inputs_with(key_of(OP), [5], device)
    with pytest.raises(ArgumentError, match="q_heads=7 must be a multiple of kv_heads=2"):
        kernels.paged_attention(query[:, :7], *others)
    shape = "{batch: 1, q_heads: 7, kv_heads: 2, head_size: 64, page_size: 16}"
    spec = write_spec(tmp_path, "uneven", f"op: {OP}, dtypes: float16, shapes: {shape}")
    assert "q_heads=7 must be a multiple of kv_heads=2" in cli("check", spec, status=2).stderr


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_one_graph_serves_any_lengths_which_the_kernel_before_it_writes(kernels, device):
    inputs = inputs_with(key_of(OP), [3000] * 9, device)
    *floats, table, lengths = inputs
    # `add` signals early, so attention guesses from lengths and pages that are about to change.
    staged = torch.zeros(2, 64, device=device)
    staged_lengths, next_lengths = staged.view(torch.int32)[0, :9], torch.zeros_like(staged)
    zeros, graph = torch.zeros_like(staged), torch.cuda.CUDAGraph()
    kernels.add(next_lengths, zeros), kernels.paged_attention(*inputs)
    with torch.cuda.graph(graph):
        kernels.add(next_lengths, zeros, out=staged)
        o = kernels.paged_attention(*floats, table, staged_lengths)
    chance = random.Random(0)
    for _ in range(20):
        lengths.copy_(torch.tensor([chance.choice([0, 1, 17, 400, 3000]) for _ in range(9)]))
        next_lengths.view(torch.int32)[0, :9] = lengths
        table.copy_(table.roll(1, 0))
        graph.replay()
        assert_right(OP, o, inputs)
