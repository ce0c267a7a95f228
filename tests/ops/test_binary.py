import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kernelforge
from kernelforge import ArgumentError, KernelMissError
from tests.helpers import build, write_spec

OPS = ["add", "sub", "mul", "div", "pow", "maximum", "minimum"]
EDGES = [0.0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, torch.inf, -torch.inf, torch.nan]


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_any_bits_give_what_torch_gives(kernels, device, op, dtype):
    """Random bits hold subnormals, overflows and NaNs of every kind."""
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randint(256, (2, 64, 3420 * dtype.itemsize), dtype=torch.uint8, generator=generator).view(dtype)
    a[0, : len(EDGES) ** 2], b[0, : len(EDGES) ** 2] = torch.cartesian_prod(*[torch.tensor(EDGES)] * 2).T
    # A signalling NaN is left out: the C library's pow treats it unlike a quiet one, and torch does not always.
    a, b = (torch.where(each.isnan(), torch.nan, each).to(device) for each in (a, b))
    y = getattr(kernels, op)(a, b)
    if op == "pow":
        # No float32 pow is rounded correctly, so it is held to the 4 units in the last place that CUDA states.
        wanted, limits = torch.pow(a.double(), b.double()).to(dtype), torch.finfo(dtype)
        units = max(limits.eps, 4 * 2**-23)
        torch.testing.assert_close(y, wanted, atol=limits.smallest_normal * units, rtol=units, equal_nan=True)
    else:
        wanted = getattr(torch, op)(a, b)
        torch.testing.assert_close(y, wanted, atol=0, rtol=0, equal_nan=True)
    # Which zero is the larger of the two differs between torch's own devices.
    signed = ~wanted.isnan() & ((a != b) | (op not in ("maximum", "minimum")))
    assert torch.equal(y.signbit()[signed], wanted.signbit()[signed])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_16_bit_pow_is_all_but_correctly_rounded(kernels, device, dtype):
    """Every positive base, with powers that spread its results over the whole range."""
    limits = torch.finfo(dtype)
    a = torch.arange(2**15, dtype=torch.int16).view(dtype).repeat(7)[: 64 * 3420].view(64, 3420)
    exponents = (2 * torch.rand(a.shape, generator=torch.Generator().manual_seed(0)) - 1) * math.log2(limits.max)
    b = (exponents / a.double().log2()).to(dtype)
    exact = a.double() ** b.double()
    normal = (exact >= limits.smallest_normal) & (exact <= limits.max)
    error = (kernels.pow(a.to(device), b.to(device)).cpu() - exact).abs() / (exact.log2().floor().exp2() * limits.eps)
    assert normal.float().mean() > 0.9 and error[normal].max() <= 0.51


@pytest.mark.parametrize("cols", [3, 64, 1234])
@pytest.mark.parametrize("leading", [(), (1,), (7,), (2, 5), (0, 2)], ids=str)
def test_a_row_a_column_and_one_element_broadcast(kernels, device, leading, cols):
    a = torch.randn(*leading, cols, device=device).bfloat16()
    for shape in [(cols,), (*leading, 1), (), (1,), (1,) * a.dim()]:
        b = torch.randn(shape, device=device).bfloat16()
        assert torch.equal(kernels.add(a, b), a + b)


def test_a_broadcast_over_a_slice_of_each_sequence(kernels, device):
    a, b = torch.randn(2, 3, 7, 64, device=device)[:, :, 2:]
    for part in (b[0, 0], b[..., 5:6], b[..., :1].contiguous(), b[1, 2, 3]):
        assert torch.equal(kernels.add(a, part), a + part)


@pytest.mark.parametrize("shape", [(3, 64), (1, 64), (3, 1), (2, 1, 1), (2, 1, 64), (1, 1, 1, 1), (32,)], ids=str)
def test_other_broadcasts_are_refused(kernels, device, shape):
    a, b = torch.ones(2, 3, 64, device=device), torch.ones(shape, device=device)
    with pytest.raises(ArgumentError, match=r"b has shape .*; it may also be \[cols\] or \[\.\.\., 1\] or one element"):
        kernels.add(a, b)
    with pytest.raises(ArgumentError, match="b has shape"):
        kernels.add(b, a)


def test_mixed_dtypes_and_python_numbers_are_refused(kernels, device):
    a = torch.ones(3, 64, device=device)
    with pytest.raises(ArgumentError, match="b is float16; it must be float32, since a is float32"):
        kernels.mul(a, a[0, 0].half())
    with pytest.raises(ArgumentError, match=r"b must be a torch\.Tensor, not int"):
        kernels.pow(a, 2)


def test_out_may_not_be_a_tensor_that_holds_the_broadcast_b(kernels, device):
    a = torch.ones(3, 64, device=device)
    for b in (a[0], a[:, :1], a[2, 5]):
        with pytest.raises(ArgumentError, match="out overlaps b"):
            kernels.add(a, b, out=a)


@pytest.mark.parametrize("form", ["none", "row", "column", "scalar"])
def test_a_call_that_fits_several_forms_is_served_by_any(cache, tmp_path, form):
    entry = f"op: sub, dtypes: float32, options: {{broadcast: {form}}}, shapes: {{rows: 1, cols: 1}}"
    build(cache, write_spec(tmp_path, "one", entry))
    a, b = torch.tensor([5.0]), torch.tensor([3.0])
    assert kernelforge.load(cache).sub(a, b, out=b).tolist() == [2]


@pytest.mark.parametrize("shape", [(64,), (2, 3, 64), (2, 1, 3, 2, 64), (0, 3, 64), (5, 0)], ids=str)
def test_leading_dimensions_count_as_rows(kernels, device, shape):
    a, b = torch.randn(2, *shape, device=device)
    assert torch.equal(kernels.add(a, b), a + b)


def test_out_is_returned_itself_and_counts_as_changed(kernels, device):
    a, b, out = (torch.randn(3, 64, device=device) for _ in range(3))
    version = out._version
    assert kernels.supports("add", a, b, out=out)
    assert out._version == version and not torch.equal(out, a + b)
    assert kernels.add(a, b, out=out) is out
    assert out._version > version and torch.equal(out, a + b)


@pytest.mark.parametrize("cols", [64, 1234, 100])
def test_out_may_be_an_input(kernels, device, cols):
    a, b = torch.randn(2, 5, cols, device=device)
    wanted = a + b
    assert torch.equal(kernels.add(a, b, out=a), wanted)
    assert torch.equal(kernels.add(a, a, out=a), 2 * wanted)


def test_slices_of_one_buffer_are_apart(kernels, device):
    fused = torch.randn(2, 5, 4 * 64, device=device)
    wanted = fused.clone()
    wanted[..., 64:128] = fused[..., :64] + fused[..., 128:192]
    kernels.add(fused[..., :64], fused[..., 128:192], out=fused[..., 64:128])
    assert torch.equal(fused, wanted)


def test_other_overlaps_are_refused(kernels, device):
    buffer, b = torch.randn(65, 64, device=device), torch.randn(64, 64, device=device)
    before = buffer.clone()
    for out in (buffer[1:], buffer[:64].T):
        with pytest.raises(ArgumentError, match="out overlaps a in memory; it may be exactly a or b"):
            kernels.add(buffer[:64], b, out=out)
    with pytest.raises(ArgumentError, match="elements of out may share memory"):
        kernels.add(b, b, out=buffer[:1].expand(64, 64))
    assert torch.equal(buffer, before)


def test_a_view_with_three_uneven_leading_dimensions_is_named(kernels, device):
    b = torch.randn(3, 3, 3, 64, device=device)[:, :2, :2]
    with pytest.raises(ArgumentError, match=r"no kernel takes b with shape \[3, 2, 2, 64\] and strides"):
        kernels.add(b.contiguous(), b)


@given(st.data())
def test_any_views_of_one_buffer_give_the_right_result_or_an_error(kernels, device, data):
    shape = (*data.draw(st.lists(st.integers(1, 3), max_size=3)), data.draw(st.sampled_from([1, 64])))
    leading = st.sampled_from([0, 1, 3, 64, 72, 128, 192, 256, 576, 768])
    strides = st.tuples(*[leading] * (len(shape) - 1), st.sampled_from([1, 1, 1, 0, 2]))
    offsets = st.sampled_from([0, 1, 8, 64, 128, 5000, 10000])
    layouts = [(shape, data.draw(strides), data.draw(offsets)) for _ in range(3)]
    buffer = torch.randn(16000, device=device, generator=torch.Generator(device).manual_seed(0)).half()
    wanted = buffer.clone()
    a, b, out = (buffer.as_strided(*layout) for layout in layouts)
    total = a + b
    try:
        kernels.add(a, b, out=out)
    except ArgumentError:
        pass
    else:
        wanted.as_strided(*layouts[2]).copy_(total)
    assert torch.equal(buffer, wanted)


def test_bucket_edges(kernels, device):
    for rows in (0, 1, 16, 17, 24, 33, 64):
        a, b = torch.randn(2, rows, 1234, device=device)
        assert torch.equal(kernels.add(a, b), a + b)
    with pytest.raises(KernelMissError, match="rows=65"):
        kernels.add(*torch.randn(2, 65, 1234, device=device))
