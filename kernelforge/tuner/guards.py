"""A copy of a tensor whose every byte, and those around it, can be checked after a kernel has run."""

import torch

_GUARD_BYTES = 1 << 16
_ALIGNMENT = 64
# Around an input is NaN, so that a stray read spoils the result. Around a result it must be something else, or a kernel
# that ran past the ends of both would write just what was there.
_AROUND_INPUTS, _AROUND_RESULTS = 0xFF, 0xA5
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_INTEGERS[tensor.element_size()])


class Guarded:
    """It has the original's strides and alignment, and the same bytes in any gaps between its rows."""

    def __init__(self, original: torch.Tensor, *, is_written: bool) -> None:
        shape, strides = original.shape, original.stride()
        span = sum((size - 1) * step for size, step in zip(shape, strides, strict=True)) + 1 if original.numel() else 0
        start = _GUARD_BYTES + original.data_ptr() % _ALIGNMENT
        end = start + span * original.element_size()

        def inside(buffer: torch.Tensor) -> torch.Tensor:
            return buffer[start:end].view(original.dtype)

        filler = _AROUND_RESULTS if is_written else _AROUND_INPUTS
        self._buffer = torch.full(((end + _GUARD_BYTES) // 8 * 8,), filler, dtype=torch.uint8, device=original.device)
        inside(self._buffer).copy_(original.as_strided((span,), (1,)))
        self._before = self._buffer.clone()
        self.tensor, self._initial = (inside(each).as_strided(shape, strides) for each in (self._buffer, self._before))

    def reset(self) -> None:
        """Undo what was written to the tensor's own elements."""
        bits(self.tensor).copy_(bits(self._initial))

    def repair(self) -> int:
        """Undo every change. Returns how many bytes had changed."""
        if torch.equal(self._buffer.view(torch.int64), self._before.view(torch.int64)):
            return 0
        changed = int((self._buffer != self._before).count_nonzero())
        self._buffer.copy_(self._before)
        return changed
