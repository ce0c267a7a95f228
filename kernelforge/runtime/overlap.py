"""The rules of the launcher's overlap.c, for an op that has no library: an invalid call must never fall back."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from kernelforge.signature import Signature


class _View(NamedTuple):
    address: int
    item: int
    #: The size and the step in bytes of each axis that has more than one element.
    axes: tuple[tuple[int, int], ...]

    @staticmethod
    def of(tensor: torch.Tensor) -> "_View":
        item, axes = tensor.element_size(), zip(tensor.shape, tensor.stride(), strict=True)
        return _View(tensor.data_ptr(), item, tuple((size, stride * item) for size, stride in axes if size > 1))

    def extent(self, pitch: int = 0) -> int:
        """The bytes that it spans, but for the axes that step by multiples of a pitch."""
        return self.item + sum((size - 1) * step for size, step in self.axes if not pitch or step % pitch)

    def overlaps_itself(self) -> bool:
        reach = 0
        for size, step in sorted(self.axes, key=lambda axis: axis[1]):
            if step <= reach:
                return True
            reach += (size - 1) * step
        return False

    def overlaps(self, other: "_View") -> bool:
        gap = other.address - self.address
        if gap >= self.extent() or -gap >= other.extent():
            return False
        pitches = {step for view in (self, other) for _, step in view.axes if step}
        return not any(self.extent(pitch) <= gap % pitch <= pitch - other.extent(pitch) for pitch in pitches)


def may_overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(first.numel() and second.numel()) and _View.of(first).overlaps(_View.of(second))


def find_overlap(signature: Signature, tensors: Sequence[torch.Tensor | None]) -> tuple[int, int] | None:
    """The places of a written tensor and of one that it may share memory with, which can be itself."""
    views = {place: _View.of(each) for place, each in enumerate(tensors) if each is not None and each.numel()}
    written = [place for place in views if signature.tensors[place] in signature.results]
    for place in written:
        if views[place].overlaps_itself():
            return place, place
        for other, view in views.items():
            is_allowed = other == place or (signature.tensors[other] in signature.out_may_be and view == views[place])
            if not is_allowed and not (other in written and other > place) and views[place].overlaps(view):
                return place, other
    return None
