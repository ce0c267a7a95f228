import pytest
import torch
from torch.nn import functional

import kernelforge
from kernelforge.frontend.loader import known_ops
from kernelforge.keys import Key
from kernelforge.targets import TARGETS
from kernelforge.tuner.check import compare
from tests.helpers import assert_right, assert_serves, call, copies_of, inputs_at

NORMS = ("rms_norm", "fused_add_rms_norm")
both = pytest.mark.parametrize("op", NORMS)


@pytest.fixture(scope="module")
def kernels(cache_for, target):
    return kernelforge.load(cache_for(target, *NORMS, "gated_rms_norm"))


def key_at(op, rows=6, cols=1024, dtype="bfloat16"):
    return Key(op, dtype, (), (("rows", rows), ("cols", cols)))


@pytest.mark.parametrize("settings", [{}, {"eps": 0.5}, {"eps": 0.0, "offset": 1.0}], ids=str)
@both
def test_it_is_torchs_norm_with_a_shifted_weight(kernels, device, op, settings):
    *rows, weight = inputs = inputs_at(key_at(op, dtype="float32"), device)
    total = sum(each.double() for each in rows)
    wanted = functional.rms_norm(total, [1024], weight.double() + settings.get("offset", 0), settings.get("eps", 1e-6))
    returned = getattr(kernels, op)(*inputs, **settings)
    assert compare("y", returned if op == "rms_norm" else rows[0], wanted) <= 1


def test_the_fused_norm_is_of_the_sum_before_it_is_rounded(kernels, device):
    """1 + 2^-8 rounds to 1. A norm of that would be 1 throughout, while the exact one rounds to the number below 1."""
    residual = torch.ones(1, 1024, dtype=torch.bfloat16, device=device)
    x = torch.full_like(residual, 2**-8)
    x[0, 0] = 0
    kernels.fused_add_rms_norm(x, residual, torch.ones_like(x[0]), eps=0.0)
    assert (residual == 1).all()
    assert x[0, :2].tolist() == [1 - 2**-8, 1]


@pytest.mark.parametrize("cols", [96, 1234, 33000])
def test_the_residual_is_torchs_sum_bit_for_bit(kernels, device, cols):
    x, residual, weight = inputs_at(key_at("fused_add_rms_norm", cols=cols), device)
    wanted = x + residual
    kernels.fused_add_rms_norm(x, residual, weight)
    assert torch.equal(residual, wanted)


@pytest.mark.parametrize("cols", [96, 33000])
def test_out_may_be_x_also_where_a_row_is_read_twice(kernels, device, cols):
    key = key_at("rms_norm", cols=cols)
    x, weight = inputs_at(key, device)
    assert_serves(kernels, key, [x, weight], out=x)


@both
def test_the_heads_in_a_slice_of_a_fused_buffer_are_rows(kernels, device, op):
    key = key_at(op, rows=35, cols=96)
    *rows, weight = inputs_at(key, device)
    buffers = [each.new_zeros(7, 9, 96) for each in rows]
    views = [buffer[:, 1:6].copy_(each.view(7, 5, 96)) for buffer, each in zip(buffers, rows, strict=True)]
    assert_serves(kernels, key, [*views, weight])
    assert not any(buffer[:, :1].any() or buffer[:, 6:].any() for buffer in buffers)


@both
def test_squares_may_pass_the_range_of_float16(kernels, device, op):
    key = key_at(op, dtype="float16")
    *rows, weight = inputs_at(key, device)
    assert_serves(kernels, key, [*(each * 1000 for each in rows), weight])


@pytest.mark.parametrize("cols", [96, 1024])
@both
def test_a_row_of_zeros_gives_zeros_and_a_nan_spoils_only_its_own_row(kernels, device, op, cols):
    key = key_at(op, cols=cols)
    *rows, weight = inputs = inputs_at(key, device)
    for each in rows:
        each[1] = 0
    before = copies_of(rows)
    rows[0][3, 5] = torch.nan
    got, others = call(getattr(kernels, op), key, inputs), [0, 1, 2, 4, 5]
    assert got[0][3].isnan().all() and not got[0][1].any()
    assert_right(op, [each[others] for each in got], [*(each[others] for each in before), weight])


@pytest.mark.parametrize("eps", [1e-6, 0.5])
def test_the_gated_norm_is_torchs_norm_times_the_silu_of_the_gate(kernels, device, eps):
    x, gate, weight = inputs_at(key_at("gated_rms_norm", cols=128, dtype="float32"), device)
    gate[0, :2] = gate.new_tensor([-1e4, 0])
    wanted = functional.rms_norm(x.double(), [128], weight.double(), eps) * gate.double() * gate.double().sigmoid()
    assert compare("y", kernels.gated_rms_norm(x, gate, weight, eps=eps), wanted) <= 1


def test_the_gate_may_be_a_slice_of_each_head_of_a_projection(kernels, device):
    """In Qwen3-Next, each key head's part of the projection ends with the gates of its two value heads."""
    key = key_at("gated_rms_norm", rows=96, cols=128)
    x, gate, weight = inputs_at(key, device)
    projection = x.new_full((3, 16, 6, 128), torch.nan)
    assert_serves(kernels, key, [x.view(3, 16, 2, 128), projection[:, :, 4:].copy_(gate.view(3, 16, 2, 128)), weight])


def test_the_gated_norms_out_may_be_x_where_a_row_is_read_twice(kernels, device):
    key = key_at("gated_rms_norm", rows=3, cols=33000, dtype="float16")
    inputs = inputs_at(key, device)
    assert_serves(kernels, key, inputs, out=inputs[0])


@pytest.mark.parametrize("op", [*NORMS, "gated_rms_norm"])
def test_the_default_is_one_of_a_few_configs_at_any_shape(op):
    declared, target = known_ops()[op], TARGETS["sm_90a"]
    for cols in (1, 7, 64, 128, 576, 1234, 4096, 5120, 16384, 2**20 + 1):
        assert len(declared.configs(declared.signature.family(key_at(op, cols=cols)), target)) <= 6
        for rows in (1, 64, 8192):
            knobs = dict(declared.untuned(key_at(op, rows, cols), target).knobs)
            assert cols % knobs["lanes"] == knobs["threads"] % knobs["team"] == knobs["threads"] % 32 == 0
