"""The memory that a kernel is checked in: tensors and workspaces, with bytes around them that it must not write."""

import torch

from kernelforge.frontend.number_formats import bits

_GUARD_BYTES = 1 << 16
_ALIGNMENT = 64
# Around an input is NaN, so that a stray read spoils the result. Around a result it must be something else, or a kernel
# that ran past the ends of both would write just what was there.
_AROUND_INPUTS, _AROUND_RESULTS = 0xFF, 0xA5


def repeated(byte: int, tensor: torch.Tensor) -> int:
    """What `bits` shows for an element of the tensor that has this value in every byte."""
    size = tensor.element_size()
    return int.from_bytes(bytes([byte]) * size, "little", signed=size > 1)


class Guarded:
    """A copy of a tensor. It has the original's strides and alignment, and the same bytes between its rows."""

    def __init__(self, original: torch.Tensor, *, is_written: bool) -> None:
        shape, strides = original.shape, original.stride()
        span = sum((size - 1) * step for size, step in zip(shape, strides, strict=True)) + 1 if original.numel() else 0
        start = _GUARD_BYTES + original.data_ptr() % _ALIGNMENT
        end = start + span * original.element_size()

        def inside(buffer: torch.Tensor) -> torch.Tensor:
            return buffer[start:end].view(original.dtype)

        filler = _AROUND_RESULTS if is_written else _AROUND_INPUTS
        self._buffer = torch.full(((end + _GUARD_BYTES) // 8 * 8,), filler, dtype=torch.uint8, device=original.device)
        bits(inside(self._buffer)).copy_(bits(original).as_strided((span,), (1,)))
        self._before = self._buffer.clone()
        self.tensor, self.initial = (inside(each).as_strided(shape, strides) for each in (self._buffer, self._before))

    def reset(self) -> None:
        """Undo what was written to the tensor's own elements."""
        bits(self.tensor).copy_(bits(self.initial))

    def repair(self) -> int:
        """Undo every change. Returns how many bytes had changed."""
        if torch.equal(self._buffer.view(torch.int64), self._before.view(torch.int64)):
            return 0
        changed = int((self._buffer != self._before).count_nonzero())
        self._buffer.copy_(self._before)
        return changed


class PoisonedWorkspace:
    """Gives a call a workspace in which every byte, and those around it, is `poison`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: list[torch.Tensor] = []
        self.poison = 0

    def __call__(self, nbytes: int) -> torch.Tensor:
        buffer = torch.full((nbytes + 2 * _GUARD_BYTES,), self.poison, dtype=torch.uint8, device=self._device)
        self._buffers.append(buffer)
        return buffer[_GUARD_BYTES:-_GUARD_BYTES]

    @property
    def is_in_use(self) -> bool:
        return bool(self._buffers)

    def take_back(self) -> int:
        """Free what was given out. Returns how many bytes around it had changed."""
        buffers, self._buffers = self._buffers, []
        guards = [guard for buffer in buffers for guard in (buffer[:_GUARD_BYTES], buffer[-_GUARD_BYTES:])]
        return sum(int((guard != self.poison).count_nonzero()) for guard in guards)
