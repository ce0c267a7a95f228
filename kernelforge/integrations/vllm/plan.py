"""What the plug-in will do to one worker. All is decided before anything is done, so a failure changes nothing."""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from kernelforge.keys import Span
from kernelforge.runtime.kernels import Kernels

#: The batch sizes that something serves.
Rows = frozenset[int]
#: Given a batch size, the tensors of a call.
Arguments = Callable[[int], Sequence[torch.Tensor | None]]


class LeftToVllm(Exception):
    """Its message is the reason, for the log."""


def most_product_rows(weight: torch.Tensor) -> int:
    """Above this many rows, cuBLAS can be faster than `linear` and `gated_linear`."""
    return 64 if weight.nbytes >= 16 << 20 else 16


def spans(rows: Iterable[int]) -> str:
    """Such as "1..64, 128"."""
    runs = [[size for _, size in run] for _, run in itertools.groupby(enumerate(sorted(rows)), lambda p: p[1] - p[0])]
    return ", ".join(str(Span(run[0], run[-1])) for run in runs)


def _layout(tensor: torch.Tensor | None) -> Hashable:
    return None if tensor is None else (tensor.dtype, tensor.device, tensor.shape, tensor.stride())


class Plan:
    def __init__(self, kernels: Kernels, most_rows: int) -> None:
        self.kernels = kernels
        #: Every size that a decode batch can have.
        self.batches: Rows = frozenset(range(1, most_rows + 1))
        self.counts: Counter[str] = Counter()
        self._served: dict[Hashable, Rows] = {}
        self._changes: list[tuple[object, str, object]] = []
        self._notes: Counter[tuple[str, str]] = Counter()

    def counted(self, op: str) -> Callable[..., Any]:
        counts, kernels = self.counts, self.kernels

        def call(*args: Any, **kwargs: Any) -> Any:
            counts[op] += 1
            return getattr(kernels, op)(*args, **kwargs)

        return call

    def served(self, op: str, arguments: Arguments, most: int | None = None, **keywords: Any) -> Rows:
        """The batch sizes up to `most` at which the release has a kernel for a call. Like layers share one answer."""
        if op not in dir(self.kernels):
            return frozenset()
        key = op, most, tuple(map(_layout, arguments(2))), tuple(keywords.items())
        if key not in self._served:
            self._served[key] = frozenset(
                rows for rows in self._up_to(most) if self.kernels.supports(op, *arguments(rows), **keywords)
            )
        return self._served[key]

    def _up_to(self, most: int | None) -> Rows:
        return frozenset(rows for rows in self.batches if most is None or rows <= most)

    def replace(self, owner: object, name: str, value: object) -> None:
        self._changes.append((owner, name, value))

    def apply(self) -> None:
        for owner, name, value in self._changes:
            setattr(owner, name, value)

    def note_left(self, kind: str, reason: object) -> None:
        self._notes[kind, f"left to vLLM: {reason}"] += 1

    def note(
        self,
        kind: str,
        op: str,
        shape: str,
        served: Rows,
        reached: Rows | None = None,
        besides: Rows = frozenset(),
        most: int | None = None,
    ) -> None:
        """Say what an op took of one layer.

        The layer is called outside Inductor at the sizes `reached`, by default all. Another op does its work at those
        `besides`. `most` is as in `served`.
        """
        taken = served if reached is None else served & reached
        allowed = self._up_to(most)
        left = {
            f"the release has no {op} for {shape}": allowed - served,
            "the decode step is vLLM's": served - taken,
            f"{op} takes at most {most} rows": self.batches - allowed,
        }
        parts = [f"{op} took batches of {spans(taken - besides)}"] if taken - besides else []
        parts += [f"left {spans(rows - besides)} to vLLM: {reason}" for reason, rows in left.items() if rows - besides]
        if parts:
            self._notes[kind, "; ".join(parts)] += 1

    def lines(self) -> list[str]:
        return [f"{kind}{f' (x{count})' if count > 1 else ''}: {text}" for (kind, text), count in self._notes.items()]


def words(dtype: torch.dtype, **sizes: int) -> str:
    """A shape as a spec would name it."""
    return " ".join([str(dtype).removeprefix("torch."), *(f"{name}={size}" for name, size in sizes.items())])
