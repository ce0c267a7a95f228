"""The tolerance of each dtype, and the helpers for those that torch has few operators for."""

import pytest
import torch

from kernelforge.frontend.number_formats import bits
from kernelforge.plugin.reference import WrongResultError, normal, pack_fp4, unpack_fp4, widen, within
from kernelforge.signature import DTYPES
from kernelforge.tuner.check import compare

FP8 = [name for name in DTYPES if name.startswith("float8")]
FP4_SIZES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


@pytest.mark.parametrize("dtype", [name for name, each in DTYPES.items() if each.kind in ("int", "uint")])
def test_integers_must_be_equal(device, dtype):
    values = DTYPES[dtype].integers

    def tensor(*numbers):
        return torch.tensor(numbers, dtype=getattr(torch, dtype)).to(device)

    want = tensor(values[0], values[-1])
    assert compare("y", tensor(values[0], values[-1]), want) == 0
    with pytest.raises(WrongResultError, match=rf"1 of 2 elements .* y\[1\] is {values[-2]}, not {values[-1]}$"):
        compare("y", tensor(values[0], values[-2]), want)
    for other in (torch.int64, torch.float64):
        assert compare("y", tensor(100), torch.tensor([100], dtype=other, device=device)) == 0
        with pytest.raises(WrongResultError):
            compare("y", tensor(100), torch.tensor([100 + 2**32], dtype=other, device=device))


def test_a_float_cannot_vouch_for_a_neighbouring_64_bit_integer():
    for wrong in (2.0**60, torch.nan):
        with pytest.raises(WrongResultError):
            compare("y", torch.tensor([2**60 + 1]), torch.tensor([wrong], dtype=torch.float64))


def test_a_boolean_is_a_byte_of_0_or_1(device):
    want = torch.tensor([True, False], device=device)
    assert compare("y", want.clone(), want) == 0
    for wrong in ([1, 1], [2, 0]):
        with pytest.raises(WrongResultError, match="1 of 2 elements"):
            compare("y", torch.tensor(wrong, dtype=torch.uint8, device=device).view(torch.bool), want)


@pytest.mark.parametrize("dtype", FP8)
def test_fp8_may_be_one_step_away_and_never_two(device, dtype):
    every = torch.arange(256, dtype=torch.uint8).view(getattr(torch, dtype))
    ordered = every.double()[every.double().isfinite()].unique()
    got, want = ordered.to(every.dtype).to(device), ordered.to(device)
    assert compare("y", got, got, 0) == 0
    assert compare("y", got[1:], want[:-1], 0) == compare("y", got[:-1], want[1:], 0) == 1
    for ours, exact in ((got[2:], want[:-2]), (got[:-2], want[2:])):
        with pytest.raises(WrongResultError, match=rf"^{len(ours)} of {len(ours)} elements"):
            compare("y", ours, exact, 0)
    with pytest.raises(WrongResultError, match="is nan"):
        compare("y", every[bits(every) == bits(torch.tensor(torch.nan).to(every.dtype))].to(device), want[:1])


def test_float64_has_its_own_slack_unless_one_is_given():
    want = torch.linspace(1, 2, 100, dtype=torch.float64)
    assert compare("y", want + 1e-14, want) <= 1
    assert compare("y", want + 1e-11, want, 1e-10) <= 1
    for scale in (1, 1e200):
        with pytest.raises(WrongResultError, match=r"100 of 100 elements .* is 1\.00000000001"):
            compare("y", (want + 1.1e-11) * scale, want * scale)


def test_fp4_has_its_first_number_in_the_low_half_of_a_byte(device):
    every = torch.arange(256, dtype=torch.uint8, device=device)
    numbers = FP4_SIZES + [-size for size in FP4_SIZES]
    unpacked = unpack_fp4(every.view(torch.float4_e2m1fn_x2))
    assert unpacked.tolist() == [each for high in numbers for low in numbers for each in (low, high)]
    assert torch.equal(bits(pack_fp4(unpacked)), every)


def test_fp4_rounds_ties_to_even_and_saturates():
    values = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 5.1, 0.26, 100, -torch.inf, -2.6])
    assert widen(pack_fp4(values)).tolist() == [0, 1, 1, 2, 2, 4, 4, 6, 0.5, 6, -6, -3]
    with pytest.raises(ValueError, match="even size"):
        pack_fp4(torch.ones(3))
    with pytest.raises(TypeError, match=r"not torch\.uint8"):
        unpack_fp4(torch.ones(2, dtype=torch.uint8))


def test_few_fp4_numbers_may_be_one_step_away_and_none_two(device):
    def twos_but(count, value):
        return pack_fp4(torch.tensor([value] * count + [2.0] * (160 - count), device=device))

    assert compare("y", twos_but(10, 3), twos_but(0, 2)) <= 1
    with pytest.raises(WrongResultError, match=r"11 of 160 .* only 1 in 16"):
        compare("y", twos_but(11, 3), twos_but(0, 2))
    with pytest.raises(WrongResultError, match=r"y\[0\] is 1, not 2"):
        compare("y", twos_but(1, 1), twos_but(0, 2))


@pytest.mark.parametrize("dtype", [name for name, each in DTYPES.items() if each.kind == "float"])
def test_normal_makes_every_float_dtype(device, dtype):
    generator = torch.Generator(device).manual_seed(0)
    tensor = normal((50, 40), dtype, generator)
    assert (tensor.shape, tensor.dtype, tensor.is_contiguous()) == ((50, 40), getattr(torch, dtype), True)
    assert 0.8 < widen(tensor).square().mean() < 1.3
    if tensor.itemsize == 1:
        assert widen(normal((50,), dtype, generator, std=1e6)).isfinite().all()


def test_normal_makes_no_integers():
    with pytest.raises(ValueError, match="not int8"):
        normal((1,), "int8", torch.Generator())


def test_within_is_a_plain_tolerance():
    check, want = within(rtol=0.25, atol=1), torch.tensor([4.0, 0, -torch.inf])
    assert check(want + torch.tensor([1, 0.25, 0]), want) == 0.5
    assert within()(want, want) == 0
    for wrong in ([6.5, 0, -torch.inf], [4, torch.nan, -torch.inf], [4.0, 0, 0]):
        with pytest.raises(WrongResultError, match="1 of 3 elements are wrong"):
            check(torch.tensor(wrong), want)
    with pytest.raises(ValueError, match="shapes"):
        check(want[:1], want)
    for bad in (-1, torch.nan, torch.inf, "1"):
        with pytest.raises(ValueError, match="atol must be a finite number"):
            within(atol=bad)
