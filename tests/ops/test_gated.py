import functools

import pytest
import torch
from torch.nn import functional

from kernelforge import ArgumentError
from tests.helpers import assert_right

ACTIVATIONS = {
    "silu_and_mul": functional.silu,
    "gelu_and_mul": functional.gelu,
    "gelu_tanh_and_mul": functools.partial(functional.gelu, approximate="tanh"),
}
every_activation = pytest.mark.parametrize("op", ACTIVATIONS)


@every_activation
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_value_of_the_gate(kernels, device, op, dtype):
    """That takes in NaN, both infinities, subnormals, and the values whose exponential overflows."""
    gate = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(64, 1024)
    wanted = ACTIVATIONS[op](gate.double()) * -0.5
    got = getattr(kernels, op)(torch.cat([gate, torch.full_like(gate, -0.5)], 1).to(device)).cpu()
    # Where GELU's 1 + erf cancels, float32 leaves this much.
    torch.testing.assert_close(got.double(), wanted, atol=2e-7, rtol=torch.finfo(dtype).eps, equal_nan=True)


@every_activation
def test_float32_is_right_to_two_units_in_the_last_place_of_the_gate(kernels, device, op):
    gate = torch.cat([torch.linspace(-12, 12, 63 * 1024), torch.logspace(1, 38, 512), -torch.logspace(1, 38, 512)])
    gate = gate.view(64, 1024)
    got = getattr(kernels, op)(torch.cat([gate, torch.ones_like(gate)], 1).to(device)).cpu()
    assert ((got - ACTIVATIONS[op](gate.double())).abs() <= 2 * 2**-23 * gate.abs()).all()


@every_activation
def test_nan_and_infinity_in_the_second_half(kernels, device, op):
    x = torch.ones(1, 2048, device=device)
    x[0, :3], x[0, 1024:1027] = torch.tensor([1, -1, 0]), torch.tensor([torch.nan, torch.inf, torch.inf])
    wanted = torch.tensor([torch.nan, -torch.inf, torch.nan], device=device)
    torch.testing.assert_close(getattr(kernels, op)(x)[0, :3], wanted, equal_nan=True)


@pytest.mark.parametrize("leading", [(), (2, 3), (2, 1, 3, 2), (3, 0)], ids=str)
def test_leading_dimensions_count_as_rows(kernels, device, leading):
    x = torch.randn(*leading, 2048, device=device)
    assert_right("silu_and_mul", kernels.silu_and_mul(x), [x])


def test_a_slice_of_each_sequence_needs_no_copy(kernels, device):
    x = torch.randn(3, 7, 2048, device=device, dtype=torch.bfloat16)[:, 2:]
    assert_right("silu_and_mul", kernels.silu_and_mul(x), [x])


def test_an_odd_width_and_an_out_inside_x_are_refused(kernels, device):
    x = torch.randn(3, 2048, device=device)
    with pytest.raises(ArgumentError, match=r"x has shape \[3, 2047\]; it must be \[\.\.\., 2\*cols\]"):
        kernels.silu_and_mul(x[:, 1:])
    with pytest.raises(ArgumentError, match=r"out overlaps x in memory$"):
        kernels.silu_and_mul(x, out=x[:, :1024])
