import pytest
import torch

from kernelforge import ArgumentError
from kernelforge.keys import Key
from kernelforge.ops.gla.reference import flash_linear_attention
from tests.helpers import assert_right, inputs_at

TOLERANCES = {"float32": 5e-4, "float16": 1e-2, "bfloat16": 2e-2}
#: Bounds on the norm of the error over the norm of the result, which the tolerances above are too loose to give.
RELATIVE_ERRORS = {"float32": 1e-6, "float16": 1e-3, "bfloat16": 5e-3}

every_dtype = pytest.mark.parametrize("dtype", TOLERANCES)
every_head = pytest.mark.parametrize(("heads", "dim"), [(4, 64), (32, 128)])


def inputs(dtype, device, heads=4, dim=64, seed=0):
    dims = (("batch", 2), ("heads", heads), ("dim_k", dim), ("dim_v", dim))
    return inputs_at(Key("gla_decode", dtype, (), dims), device, seed)


def exact_step(q, k, v, gk, state):
    """The definition, written apart from the op's own reference."""
    q, k, v, gk, state = (tensor.double() for tensor in (q, k, v, gk, state))
    new_state = torch.einsum("bhk,bhkv->bhkv", gk.exp(), state) + torch.einsum("bhk,bhv->bhkv", k, v)
    return torch.einsum("bhk,bhkv->bhv", q, new_state) / q.shape[-1] ** 0.5, new_state


def assert_close(results, wanted, dtype):
    for got, want in zip(results, wanted, strict=True):
        got, want = got.double(), want.double()
        torch.testing.assert_close(got, want, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])
        assert (got - want).norm() / want.norm() < RELATIVE_ERRORS[dtype]


@every_head
@every_dtype
def test_one_step(kernels, device, dtype, heads, dim):
    given = inputs(dtype, device, heads, dim)
    assert_close(kernels.gla_decode(*given), exact_step(*given), dtype)


@every_head
@every_dtype
def test_eight_steps_from_a_zero_state(kernels, device, dtype, heads, dim):
    state = exact_state = torch.zeros_like(inputs(dtype, device, heads, dim)[4])
    for step in range(8):
        token = inputs(dtype, device, heads, dim, seed=step)[:4]
        o, state = kernels.gla_decode(*token, state)
        exact_o, exact_state = exact_step(*token, exact_state)
        assert_close((o, state), (exact_o, exact_state), dtype)


@pytest.mark.parametrize(("scale", "meaning"), [(None, 0.125), (0, 0.125), (-1.0, 0.125), (0.3, 0.3), (2, 2.0)])
def test_scale(kernels, device, scale, meaning):
    given = inputs("float32", device)
    assert_right("gla_decode", kernels.gla_decode(*given, scale=scale), given, scale=meaning)


@pytest.mark.parametrize("scale", [1e-60, 5e-324])
def test_a_scale_too_small_for_float32_is_not_the_default(kernels, device, scale):
    *token, pool, slots = pool_inputs(device, [1, 0], 2, "float32")
    assert not kernels.gla_decode(*token, pool, scale=scale)[0].any()
    assert not kernels.gla_decode_inplace(*token, pool, slots, scale=scale).any()


@pytest.mark.parametrize("scale", ["1", True, torch.tensor(1.0), 1j, [1.0]], ids=repr)
def test_a_scale_that_is_no_number_is_refused(kernels, device, scale):
    with pytest.raises(ArgumentError, match="scale must be a number"):
        kernels.gla_decode(*inputs("float32", device), scale=scale)


def test_o_comes_from_the_unrounded_state(kernels, device):
    q, k, v, gk, state = (torch.zeros_like(tensor) for tensor in inputs("bfloat16", device))
    # Rows 0 and 1 become 1 + 2**-10 and 1, which bfloat16 cannot tell apart.
    state[:, :, :2], k[..., 0], v[...], q[..., 0], q[..., 1] = 1, 2**-10, 1, 1, -1
    o, new_state = kernels.gla_decode(q, k, v, gk, state, scale=1)
    assert torch.equal(new_state, state)
    assert (o == 2**-10).all()


@every_dtype
def test_a_nan_stays_in_its_column(kernels, device, dtype):
    given = inputs(dtype, device)
    given[4][1, 2, 3, 4] = torch.nan
    o, new_state = kernels.gla_decode(*given)
    assert o.isnan().nonzero().tolist() == [[1, 2, 4]]
    assert new_state.isnan().nonzero().tolist() == [[1, 2, 3, 4]]


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@every_dtype
def test_agrees_with_flash_linear_attention(kernels, device, dtype):
    given = inputs(dtype, device, 32, 128)
    assert_close(kernels.gla_decode(*given), flash_linear_attention()(*given), dtype)


def pool_inputs(device, slots, pool_size, dtype="bfloat16"):
    token = [tensor.repeat(4, 1, 1)[: len(slots)] for tensor in inputs(dtype, device)[:4]]
    pool = torch.randn(pool_size, 4, 64, 64, device=device).to(token[0].dtype)
    return *token, pool, torch.tensor(slots, dtype=torch.int32, device=device)


@pytest.mark.parametrize("misaligned", [False, True])
@pytest.mark.parametrize(
    ("slots", "pool_size"),
    [([3, -1, 0, -1], 5), ([5, 4, 2**31 - 1, -(2**31)], 5), ([0, -1], 0), ([999], 1000)],
    ids=str,
)
def test_padding_touches_no_state_and_gives_zeros(kernels, device, slots, pool_size, misaligned):
    q, k, v, gk, pool, on_device = pool_inputs(device, slots, pool_size)
    if misaligned:
        pool = pool.new_empty(pool.numel() + 1)[1:].view(pool.shape).copy_(pool)
    live = torch.tensor([0 <= slot < pool_size for slot in slots], device=device)
    # A server leaves whatever it likes in padded rows.
    for tensor in (q, k, v, gk):
        tensor[~live] = torch.nan
    used, wanted = on_device[live].long(), pool.clone()
    o = kernels.gla_decode_inplace(q, k, v, gk, pool, on_device)
    assert (o[~live] == 0).all()
    assert_right("gla_decode", (o[live], pool[used]), (q[live], k[live], v[live], gk[live], wanted[used]))
    wanted[used] = pool[used]
    assert torch.equal(pool, wanted)


def test_int64_slots_give_the_same_bits_and_are_read_whole(kernels, device):
    *token, pool, slots = pool_inputs(device, [3, -1, 0, -1], 5)
    wide, other = torch.tensor([3, 2**32 + 1, 0, 2 - 2**32], device=device), pool.clone()
    assert torch.equal(*(kernels.gla_decode_inplace(*token, *each) for each in ((pool, slots), (other, wide))))
    assert torch.equal(pool, other)


@every_dtype
def test_steps_in_place_follow_those_that_return_a_state(kernels, device, dtype):
    *_, pool, slots = pool_inputs(device, [4, 1], 6, dtype)
    state = pool[slots]
    for step in range(8):
        token = inputs(dtype, device, seed=step)[:4]
        o, state = kernels.gla_decode(*token, state, scale=0.3)
        assert_close((kernels.gla_decode_inplace(*token, pool, slots, scale=0.3), pool[slots]), (o, state), dtype)


def test_a_float32_state_keeps_what_bfloat16_would_lose(kernels, device):
    q, k, gk = torch.zeros(3, 1, 2, 24, dtype=torch.bfloat16, device=device)
    v, pool = q.new_ones(1, 2, 264), torch.ones(1, 2, 24, 264, device=device)
    k += 2**-20
    _, state = kernels.gla_decode(q, k, v, gk, pool)
    kernels.gla_decode_inplace(q, k, v, gk, pool, torch.zeros(1, dtype=torch.int32, device=device))
    assert (state == 1 + 2**-20).all() and torch.equal(pool, state)
