import numpy
import pytest
import torch

import kernelforge
from kernelforge import ArgumentError, KernelMissError
from kernelforge.ops.rope.reference import rotary_embedding
from kernelforge.tuner.check import compare
from tests.helpers import build, write_spec

both_pairings = pytest.mark.parametrize("is_neox", [True, False])


def exact(x, angles, is_neox):
    """The definition, as a product of complex numbers, for x of [tokens, heads, size] and angles of [tokens, pairs]."""
    pairs, y = angles.shape[1], x.double().clone()
    u, v = (
        (y[..., :pairs], y[..., pairs : 2 * pairs]) if is_neox else (y[..., : 2 * pairs : 2], y[..., 1 : 2 * pairs : 2])
    )
    turned = torch.complex(u, v) * torch.polar(torch.ones_like(angles), angles)[:, None]
    u.copy_(turned.real), v.copy_(turned.imag)
    return y


def angles_at(positions, rotary_dim):
    exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float64, device=positions.device) / rotary_dim
    return positions[:, None] * 10000**-exponents


def halves(device, *shape):
    return torch.randn(shape, device=device, generator=torch.Generator(device).manual_seed(shape[-1])).bfloat16()


@both_pairings
def test_rope_counts_positions_from_zero_in_each_sequence_of_a_longer_table(kernels, device, is_neox):
    x, angles = halves(device, 3, 17, 5, 64), angles_at(torch.arange(17, device=device), 64)
    y = kernels.rope(x, kernelforge.rope_table(500, 64, device=device), is_neox=is_neox)
    assert compare("y", y, torch.stack([exact(each, angles, is_neox) for each in x])) <= 1


def test_rope_takes_heads_before_positions_as_a_view(kernels, device):
    x, table = halves(device, 2, 5, 17, 64).transpose(1, 2), kernelforge.rope_table(17, 64, device=device)
    assert torch.equal(kernels.rope(x, table), kernels.rope(x.contiguous(), table))


@pytest.mark.parametrize(
    ("x", "table", "message"),
    [
        ((9, 128), (8, 128), r"x has shape \[9, 128\] and table has shape \[8, 128\], but seq_len=9 must be at most"),
        ((9, 7), (9, 7), "head_dim=7 must be a multiple of 2"),
        ((9, 128), (9, 64), "so head_dim=64, but x has head_dim=128"),
        ((9, 1, 128), (9, 128), r"must be \[seq_len, head_dim\] or \[batch, seq_len, heads, head_dim\]"),
    ],
)
def test_rope_names_a_shape_that_cannot_work(kernels, device, x, table, message):
    with pytest.raises(ArgumentError, match=message):
        kernels.rope(halves(device, *x), halves(device, *table))


def test_out_has_the_rank_of_x(kernels, device):
    x, table, out = halves(device, 3, 9, 128)
    with pytest.raises(ArgumentError, match=r"out has shape \[1, 9, 1, 128\], but x has \[9, 128\]"):
        kernels.rope(x, table, out=out[None, :, None])


def test_a_table_is_float32_or_of_the_datas_dtype(kernels, device):
    x = halves(device, 9, 128)
    with pytest.raises(ArgumentError, match="table is float16; it must be bfloat16 or float32, since x is bfloat16"):
        kernels.rope(x, x.half())


@pytest.mark.parametrize("is_neox", ["true", 1, None, torch.tensor(True)], ids=repr)
def test_is_neox_must_be_a_bool(kernels, device, is_neox):
    with pytest.raises(ArgumentError, match="is_neox must be one of True, False, not"):
        kernels.rope(*halves(device, 2, 9, 128), is_neox=is_neox)


@both_pairings
def test_is_neox_may_be_numpys(kernels, device, is_neox):
    x, table = halves(device, 2, 9, 128)
    assert torch.equal(*(kernels.rope(x, table, is_neox=each) for each in (is_neox, numpy.bool_(is_neox))))


#: Each gives positions of [2, 4], and a query and a key of [2, 4, heads, 64] or [2, 4, heads * 64].
BATCHED = {
    "fused": lambda p, t: (p, t[:2, :4, :320], t[:2, :4, 320:448]),
    "split heads": lambda p, t: (p, t[:2, :4, :320].unflatten(2, (5, 64)), t[:2, :4, 320:448]),
    "sequence first": lambda p, t: (p, t[:4, :2, :320].transpose(0, 1), t[:4, :2, 320:448].transpose(0, 1)),
    "heads first": lambda p, t: (p, t[:2, :5, :256].unflatten(2, (4, 64)).transpose(1, 2), None),
    "shared positions": lambda p, t: (p[:1].expand(2, 4), t[:2, :4, 1:321], t[:2, :4, 321:449]),
}


@pytest.mark.parametrize("form", BATCHED)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_batched_and_int32_positions_give_the_bits_of_the_plain_form(kernels, device, form, dtype):
    table, buffer = kernelforge.rope_table(20, 64, device=device), halves(device, 4, 5, 576)
    positions, wanted = torch.tensor([[5, 0, 19, 3], [20, 7, -1, 1]], dtype=dtype, device=device), buffer.clone()
    given, query, key = BATCHED[form](positions, wanted)
    flat = [None if each is None else each.reshape(8, -1).clone() for each in (query, key)]
    kernels.rotary_embedding(given.flatten().long(), *flat, 64, table, True)
    for tensor, rotated in zip((query, key), flat, strict=True):
        if tensor is not None:
            tensor.copy_(rotated.view(tensor.shape))
    exactly = buffer.double()
    rotary_embedding(*BATCHED[form](positions, exactly), 64, table, True)
    kernels.rotary_embedding(*BATCHED[form](positions, buffer), 64, table, True)
    assert torch.equal(buffer, wanted)
    assert compare("buffer", buffer, exactly) <= 1


@pytest.mark.parametrize(("positions", "query"), [((2, 4), (4, 2, 320)), ((2, 4), (8, 320)), ((3, 8), (8, 5, 64))])
def test_positions_must_have_the_querys_leading_axes(kernels, device, positions, query):
    zeros, table = torch.zeros(positions, dtype=torch.int64, device=device), halves(device, 2, 64)
    with pytest.raises(ArgumentError, match=r"query has shape .* positions has"):
        kernels.rotary_embedding(zeros, halves(device, *query), None, 64, table, True)


@both_pairings
def test_query_and_key_with_strides_of_their_own(kernels, device, is_neox):
    buffers = halves(device, 8 * 16384), halves(device, 8 * 2624)
    layouts = ((8, 64, 64), (16384, 256, 1), 192), ((8, 1, 64), (2624, 64, 1), 2560)
    positions, wanted = torch.tensor([5, 0, 99, 3, 3, 17, 64, 1], device=device), [each.clone() for each in buffers]
    query, key = (buffer.as_strided(*layout) for buffer, layout in zip(buffers, layouts, strict=True))
    table = kernelforge.rope_table(100, 64, device=device)
    assert kernels.rotary_embedding(positions, query, key, 64, table, is_neox) is None
    for got, buffer, before, layout in zip((query, key), buffers, wanted, layouts, strict=True):
        assert compare("got", got, exact(before.as_strided(*layout), angles_at(positions, 64), is_neox)) <= 1
        before.as_strided(*layout).copy_(got)
        assert torch.equal(buffer, before)


@both_pairings
@pytest.mark.parametrize("rotary_dim", [6, 32])
def test_heads_that_interleave_and_lanes_past_rotary_dim(kernels, device, is_neox, rotary_dim):
    """GPT-NeoX keeps each head's query, key and value together."""
    fused, positions = halves(device, 9, 3, 3, 80), torch.arange(9, device=device) + 1
    fused[..., rotary_dim:], before = torch.nan, fused.clone()
    table = kernelforge.rope_table(10, rotary_dim, device=device)
    kernels.rotary_embedding(positions, fused[:, :, 0], fused[:, :, 1], 80, table, is_neox)
    for part in range(2):
        wanted = exact(before[:, :, part, :rotary_dim], angles_at(positions, rotary_dim), is_neox)
        assert compare("part", fused[:, :, part, :rotary_dim], wanted) <= 1
    assert fused[..., rotary_dim:].isnan().all() and torch.equal(
        fused[:, :, 2, :rotary_dim], before[:, :, 2, :rotary_dim]
    )


def test_one_tokens_key_may_lie_between_its_query_heads(kernels, device):
    fused, positions = halves(device, 1, 64, 2, 64), torch.ones(1, dtype=torch.int64, device=device)
    wanted = exact(fused[:, 3:4, 1], angles_at(positions, 64), True)
    table = kernelforge.rope_table(2, 64, device=device)
    kernels.rotary_embedding(positions, fused[:, :, 0], fused[:, 3:4, 1], 64, table, True)
    assert compare("key", fused[:, 3:4, 1], wanted) <= 1


@both_pairings
def test_a_long_position_is_right_to_the_rounding_of_bfloat16(kernels, device, is_neox):
    query, positions = halves(device, 1, 5, 64), torch.tensor([131071], device=device)
    wanted = exact(query, angles_at(positions, 64), is_neox)
    kernels.rotary_embedding(positions, query, None, 64, kernelforge.rope_table(131072, 64, device=device), is_neox)
    assert torch.equal(query, wanted.bfloat16())


@pytest.mark.parametrize("rows", [0, 10])
@pytest.mark.parametrize("width", [7 * 64, 7 * 64 + 1], ids=["aligned", "misaligned"])
def test_a_position_outside_the_table_leaves_its_token(kernels, device, rows, width):
    positions = torch.tensor([-1, 9, 10, 2**32 + 1, -(2**63), 1, 2**63 - 1], device=device)
    fused, table = halves(device, 7, width), kernelforge.rope_table(rows, 64, device=device)
    before = fused.clone()
    kernels.rotary_embedding(positions, fused[:, :320], fused[:, 320:448], 64, table, True)
    assert (fused != before).any(1).tolist() == [0 <= position < rows for position in positions.tolist()]


def test_flat_and_split_heads_mix_and_a_key_may_be_none(kernels, device):
    positions, table = torch.arange(9, device=device), kernelforge.rope_table(9, 64, device=device)
    query, key = halves(device, 9, 5, 64), halves(device, 9, 2, 64)
    wanted = query.clone(), key.clone()
    kernels.rotary_embedding(positions, *wanted, 64, table, True)
    alone = query.clone()
    kernels.rotary_embedding(positions, alone.flatten(1), None, 64, table, True)
    kernels.rotary_embedding(
        is_neox=True, cos_sin_cache=table, head_size=64, key=key.flatten(1), query=query, positions=positions
    )
    assert torch.equal(query, wanted[0]) and torch.equal(key, wanted[1]) and torch.equal(alone, query)


@pytest.mark.parametrize(
    ("head_size", "shape", "rotary_dim", "message"),
    [
        (64.0, (320,), 64, "head_size must be an integer, not float"),
        (True, (320,), 64, "head_size must be an integer, not bool"),
        (0, (320,), 64, "head_size must be at least 1"),
        (2**70, (320,), 64, r"query has shape \[2, 320\]; it must be .* with head_size="),
        (48, (320,), 48, r"must be \[tokens, q_heads\*head_size\] or .* with head_size=48"),
        (32, (5, 64), 32, "so head_size=64, but the call has head_size=32"),
        (64, (320,), 128, r"cos_sin_cache has shape \[2, 128\], but rotary_dim=128 must be at most head_size=64"),
        (64, (320,), 7, "rotary_dim=7 must be a multiple of 2"),
    ],
)
def test_rotary_embedding_names_a_size_that_cannot_work(kernels, device, head_size, shape, rotary_dim, message):
    positions, query = torch.arange(2, device=device), halves(device, 2, *shape)
    with pytest.raises(ArgumentError, match=message):
        kernels.rotary_embedding(positions, query, None, head_size, halves(device, 2, rotary_dim), True)


@pytest.mark.slow
def test_the_line_that_a_miss_gives_serves_both_tables_and_a_call_without_a_key(cache, tmp_path):
    build(cache, write_spec(tmp_path, "other", "op: rope, dtypes: float32, shapes: {seq_len: 1, head_dim: 2}"))
    positions, query, table = torch.arange(3), halves("cpu", 3, 2, 8), kernelforge.rope_table(3, 4)
    with pytest.raises(KernelMissError, match=r"options: \{is_neox: false\}, shapes") as miss:
        kernelforge.load(cache).rotary_embedding(positions, query, None, 8, table, False)
    (tmp_path / "more.yaml").write_text("kernels:\n" + str(miss.value).splitlines()[-1])
    build(cache, tmp_path / "more.yaml")
    for each in (table, table.bfloat16()):
        assert kernelforge.load(cache).supports("rotary_embedding", positions, query, None, 8, each, False)
