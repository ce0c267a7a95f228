import pytest
import torch

import kernelforge
from kernelforge import ArgumentError, KernelMissError
from kernelforge.tuner.check import compare
from tests.helpers import assert_serves, inputs_at, specs_of

OP = "sigmoid_gate"
KEYS = {request.variant.dtype: request.variant.highest for spec in specs_of([OP]) for request in spec.requests}
FULL, BY_ROW = KEYS["bfloat16"], KEYS["float16"]
both_gates = pytest.mark.parametrize("key", [FULL, BY_ROW], ids=["full", "row"])


@pytest.fixture(scope="module")
def kernels(cache_for, target):
    return kernelforge.load(cache_for(target, OP))


@both_gates
def test_it_is_x_times_the_sigmoid_of_the_gate_plus_any_addend(kernels, device, key):
    x, gate, addend = inputs_at(key, device)
    gated = x.double() / (1 + (-gate.double()).exp())
    assert compare("y", kernels.sigmoid_gate(x, gate), gated) <= 1
    assert compare("y", kernels.sigmoid_gate(x, gate, addend), gated + addend) <= 1


@both_gates
def test_a_large_gate_is_shut_or_open_and_nan_stays_nan(kernels, device, key):
    x, gate, addend = inputs_at(key, device)
    gate[:5] = gate.new_tensor([-torch.inf, -1e4, 1e4, torch.inf, torch.nan])[:, None]
    y = kernels.sigmoid_gate(x, gate, addend)
    assert torch.equal(y[:2], addend[:2]) and torch.equal(y[2:4], (x + addend)[2:4])
    assert y[4].isnan().all() and y[5:].isfinite().all()


def test_the_gate_may_be_the_second_half_of_each_head_of_a_projection(kernels, device):
    x, gate, _ = (each.view(3, 16, 256) for each in inputs_at(FULL, device))
    view = x.new_full((3, 18, 512), torch.nan)[:, :16, 256:].copy_(gate)
    assert_serves(kernels, FULL, [x, view, None], out=x)


def test_a_gate_for_each_row_may_be_a_column_of_a_wider_tensor(kernels, device):
    x, gate, addend = inputs_at(BY_ROW, device)
    column = x.new_full((len(x), 513), torch.nan)[:, 512:].copy_(gate)
    assert_serves(kernels, BY_ROW, [x, column, addend], out=addend)


def test_each_shape_of_gate_needs_its_option_and_no_other_is_broadcast(kernels, device):
    x, gate, _ = inputs_at(FULL, device)
    with pytest.raises(KernelMissError, match="gate=row"):
        kernels.sigmoid_gate(x, gate[:, :1])
    for wrong in (gate[:1], gate[0], gate[:, :2]):
        with pytest.raises(ArgumentError, match="gate has shape"):
            kernels.sigmoid_gate(x, wrong)
