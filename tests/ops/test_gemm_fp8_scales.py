"""gemm_fp8 where the product of two scales does not fit float32, and the result does."""

import itertools
import sys

import pytest
import torch

from kernelforge.frontend.loader import known_ops
from kernelforge.keys import Key
from kernelforge.tuner.check import in_float64
from tests.helpers import assert_sanitized, inputs_at, key_of
from tests.ops.rig import Rig

OP = known_ops()["gemm_fp8"]
#: A value of both matrices, a scale of a, and one of b.
EXTREMES = {
    "both huge": (2.0**-9, 3e19, -3e19),
    "a's huge": (2.0**-9, -3e38, 4.0),
    "b's huge": (2.0**-9, 4.0, 3e38),
    "both tiny": (448.0, 1e-22, 1e-22),
    "a's tiny": (448.0, 1e-41, 1e-3),
    "b's tiny": (448.0, 1e-3, -1e-41),
    "huge, of zeros": (0.0, 3e38, 3e38),
    "zero and huge": (448.0 / 2**17, 0.0, 3e38),
}
every_extreme = pytest.mark.parametrize("extreme", EXTREMES)
#: The Hopper kernel copies the first of these in pairs, and the others singly.
ORDERS = {
    "by rows": lambda scales: scales,
    "by rows, off 8 bytes": lambda scales: scales.new_empty(scales.numel() + 1)[1:].view_as(scales).copy_(scales),
    "by columns": lambda scales: scales.T.contiguous().T,
}


def key_at(rows, n, k):
    return Key(OP.name, "bfloat16", (), (("rows", rows), ("n", n), ("k", k)))


#: On a GPU each block takes several tiles, and the sums go round the pipeline's stages.
KEYS = {"cpu": key_at(9, 264, 384), "cuda": key_at(1100, 7432, 1536)}


@pytest.fixture(scope="module", params=["long sums", "one step"])
def key(request, device):
    return KEYS[device] if request.param == "long sums" else KEYS[device].resized(k=128)


@pytest.fixture(scope="module")
def rig(key, target, tmp_path_factory):
    return Rig(tmp_path_factory.mktemp("rig"), target, [key])


def with_one_pair(key, device, extreme, row, block, step, order="by rows"):
    """Inputs with ordinary scales but for one pair, which is all that its row adds up. Every sum is exact."""
    a, a_scales, b, b_scales = inputs_at(key, device)
    value, a_scale, b_scale = EXTREMES[extreme]
    a.fill_(value), b.fill_(value), a_scales.fill_(1), b_scales.fill_(1)
    a_scales[row] = 0
    a_scales[row, step], b_scales[block, step] = a_scale, b_scale
    return a, ORDERS[order](a_scales), b, ORDERS[order](b_scales)


def assert_each_to_its_own_size(results, inputs):
    (wanted,) = in_float64(OP, inputs, dtype=torch.bfloat16)
    for c in results:
        torch.testing.assert_close(c.double(), wanted, rtol=torch.finfo(c.dtype).eps, atol=0)


@every_extreme
def test_one_pair_among_ordinary_scales_is_served_rightly(kernels, device, extreme):
    for rows, corner in itertools.product((1, 130), (0, -1)):
        inputs = with_one_pair(key_of(OP.name, rows=rows), device, extreme, corner, corner, corner)
        assert_each_to_its_own_size([kernels.gemm_fp8(*inputs)], inputs)


@pytest.mark.slow
@every_extreme
@pytest.mark.parametrize("order", ORDERS)
def test_every_config_finds_the_pair_wherever_it_lies(rig, key, device, extreme, order):
    rows, n, k = (size for _, size in key.dims)
    # These fall in each block of a cluster, on each side of the tiles' edges, and in odd and even steps.
    for row, block, step in ((0, 0, 0), (127, 1, 5), (128, 2, 2), (255, 4, 7), (700, 31, 9), (-1, -1, -1)):
        place = row % rows, block % -(-n // 128), step % (k // 128)
        inputs = with_one_pair(key, device, extreme, *place, order)
        assert_each_to_its_own_size(rig.results(key, inputs), inputs)


@pytest.mark.slow
@pytest.mark.parametrize("order", ["by rows, off 8 bytes", "by columns"])
def test_the_order_of_the_scales_changes_no_bit(rig, key, device, order):
    a, a_scales, b, b_scales = inputs = inputs_at(key, device)
    moved = rig.results(key, (a, ORDERS[order](a_scales), b, ORDERS[order](b_scales)))
    assert all(torch.equal(c, plain) for c, plain in zip(moved, rig.results(key, inputs), strict=True))


@pytest.mark.slow
def test_an_extreme_row_leaves_the_bits_of_the_others_alone(rig, key, device):
    inputs = inputs_at(key, device)
    before = list(rig.results(key, inputs))
    inputs[1][0] = 1e-41
    assert all(torch.equal(c[1:], plain[1:]) for c, plain in zip(rig.results(key, inputs), before, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_finds_nothing(device, target, tmp_path, tool):
    Rig(tmp_path, target, [KEYS[device]])
    assert_sanitized(tool, [OP.name], __name__, tmp_path, target)


if __name__ == "__main__":
    built, few = Rig(*sys.argv[1:], [KEYS["cuda"]]), KEYS["cuda"].resized(rows=33)
    for order in ORDERS:
        given = with_one_pair(few, "cuda", "a's tiny", -1, -1, -1, order)
        assert_each_to_its_own_size(built.results(few, given), given)
    print("sanitized")
