"""Working with the dtypes that torch has few operators for: FP8, packed FP4 and the wide unsigned integers."""

import torch

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
PACKED_FP4 = torch.float4_e2m1fn_x2


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """A view as integers of the same size, which torch can copy, fill and compare whatever the dtype."""
    return tensor.view(_INTEGERS[tensor.element_size()])


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    return bits(tensor).clone().view(tensor.dtype)


def unpack_fp4(packed: torch.Tensor) -> torch.Tensor:
    """The numbers of a `float4_e2m1fn_x2` tensor in float32, with a last axis twice as long. Low halves come first."""
    if packed.dtype != PACKED_FP4:
        raise TypeError(f"unpack_fp4 takes float4_e2m1fn_x2, not {packed.dtype}; bytes can be viewed as that")
    pairs = torch.atleast_1d(bits(packed))
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
    # The eight magnitudes are 0, 0.5, 1, 1.5, then 2, 3, then 4, 6.
    steps = (codes & 7).float()
    magnitudes = torch.where(steps < 4, steps / 2, torch.where(steps < 6, steps - 2, 2 * steps - 8))
    return torch.where(codes < 8, magnitudes, -magnitudes)


def pack_fp4(values: torch.Tensor) -> torch.Tensor:
    """Round to the nearest FP4 numbers, with ties to even and at most 6 in magnitude, and pack the last axis."""
    if not values.dim() or values.shape[-1] % 2:
        raise ValueError(f"pack_fp4 needs a last axis of even size, and the shape is {list(values.shape)}")
    # FP4 has no NaN. CUDA's conversion also makes it the largest number.
    sizes = values.abs().nan_to_num(6).clamp(max=6)
    steps = torch.where(
        sizes < 2, (2 * sizes).round(), torch.where(sizes < 4, sizes.round() + 2, (sizes / 2).round() + 4)
    )
    codes = (steps + 8 * values.signbit()).to(torch.uint8)
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous().view(PACKED_FP4)


def widen(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's numbers in float32, or in float64 if it is that. Packed FP4 is unpacked."""
    if tensor.dtype == PACKED_FP4:
        return unpack_fp4(tensor)
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def as_float64(tensor: torch.Tensor) -> torch.Tensor:
    return (unpack_fp4(tensor) if tensor.dtype == PACKED_FP4 else tensor).double()
