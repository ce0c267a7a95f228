import pytest
import torch

from kernelforge import ArgumentError
from kernelforge.frontend.loader import known_ops
from kernelforge.keys import Key
from kernelforge.targets import TARGETS
from tests.helpers import assert_right, inputs_at, key_of
from tests.ops.rig import Rig

both_ops = pytest.mark.parametrize("op", ["linear", "gated_linear"])


def key_at(op, dtype, rows, n, k):
    return Key(op, dtype, (), (("rows", rows), ("n", n), ("k", k)))


@pytest.mark.slow
@both_ops
@pytest.mark.parametrize(("dtype", "n", "k"), [("bfloat16", 4100, 2312), ("float16", 40_003, 136)])
def test_every_config_is_right_for_any_rows(op, dtype, n, k, device, target, cache):
    n = n if device == "cuda" else n // 100
    rig = Rig(cache, target, [key_at(op, dtype, 1, n, k)])
    for rows in (1, 2, 7, 9, 17, 33, 64, 65, 301):
        key = key_at(op, dtype, rows, n, k)
        x, *others = inputs_at(key, device)
        # What lies past the last row and past the end of each must not reach the result.
        x = x.new_full((rows + 64, k + 8), torch.nan)[:rows, :k].copy_(x)
        for y in rig.results(key, [x, *others]):
            assert_right(op, y, [x, *others])


@both_ops
def test_an_infinity_stays_in_its_row_and_a_nan_in_its_column(kernels, device, op):
    for rows in (1, 5, 70):
        x, weight, *_ = inputs_at(key_of(op, rows=rows), device)
        x[rows // 2, 40], weight[7, 1000] = torch.inf, torch.nan
        want = known_ops()[op].reference().compute(x, weight)
        assert torch.equal(getattr(kernels, op)(x, weight).isfinite(), want.isfinite())


@both_ops
def test_x_may_have_any_leading_axes(kernels, device, op):
    x, weight, *_ = inputs_at(key_of(op, rows=12), device)
    function, reference = getattr(kernels, op), known_ops()[op].reference().compute
    for each in (x[0], x.view(3, 4, -1), x.view(3, 4, -1)[:, :3], x.view(2, 2, 3, -1)):
        torch.testing.assert_close(function(each, weight), reference(each, weight))


def test_the_bias_is_added_before_rounding(kernels, device):
    x, weight, bias = inputs_at(key_of("linear", rows=3), device)
    x.zero_()[:, :2], weight[:, 0], weight[:, 1], bias[:] = 1, 256, 0.25, -256
    assert (kernels.linear(x, weight, bias) == 0.25).all()
    assert (kernels.linear(x, weight) == 256).all()


def test_gate_rows_come_first(kernels, device):
    x, weight = inputs_at(key_of("gated_linear", rows=3), device)
    gate, up = weight.float().chunk(2)
    want = torch.nn.functional.silu(x.float() @ gate.T) * (x.float() @ up.T)
    torch.testing.assert_close(kernels.gated_linear(x, weight), want.to(x.dtype), atol=1e-3, rtol=2**-7)
    with pytest.raises(ArgumentError, match="weight has shape"):
        kernels.gated_linear(x, weight[1:])


@both_ops
@pytest.mark.parametrize("target", [name for name, each in TARGETS.items() if each.is_cuda])
def test_any_shape_has_a_default_among_few_configs(op, target):
    declared = known_ops()[op]
    for n in (1, 8, 577, 2048, 4096, 6144, 28672, 262_144):
        for k in (1, 8, 100, 896, 4096, 53_248):
            for rows in (1, 2, 8, 9, 33, 64, 10_000):
                key = key_at(op, "bfloat16", rows, n, k)
                configs = declared.configs(declared.signature.family(key), TARGETS[target])
                assert declared.untuned(key, TARGETS[target]) in configs and len(configs) <= 32
