import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernelforge import ArgumentError, KernelMissError


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_any_bits_add_as_in_torch(kernels, device, dtype):
    """Random bits hold subnormals, overflows and NaNs of every kind."""
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randint(256, (2, 64, 3420 * dtype.itemsize), dtype=torch.uint8, generator=generator).view(dtype)
    a[0, :4], b[0, :4] = torch.tensor([torch.inf, torch.inf, -0.0, 0]), torch.tensor([-torch.inf, 1, -0.0, -0.0])
    a, b = a.to(device), b.to(device)
    y = kernels.add(a, b)
    torch.testing.assert_close(y, a + b, atol=0, rtol=0, equal_nan=True)
    assert y[0, 2:4].signbit().tolist() == [True, False]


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


def test_a_wrong_out_is_named(kernels, device):
    a = torch.randn(3, 64, device=device)
    for out, problem in [(a[:2].clone(), "has shape"), (a.half(), "is float16"), (3, "must be a torch.Tensor")]:
        with pytest.raises(ArgumentError, match=f"out {problem}"):
            kernels.add(a, a, out=out)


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
