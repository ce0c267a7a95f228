"""TileLang helpers for a kernel's parameters. Plugins get them from `kernelforge.plugin.dsl`."""

from collections.abc import Sequence
from typing import Any

import tilelang.language as T

# TileLang builds these objects at run time and publishes no static types for them.
Expr = Any
Buffer = Any
PrimFunc = Any


def size(name: str) -> Expr:
    """A run-time size or stride."""
    return T.dynamic(name, "int64")


def strided(name: str, shape: Sequence[Expr], dtype: str, free: int) -> Buffer:
    """A tensor parameter whose first `free` strides are run-time values, and which is contiguous within those."""
    strides: list[Expr] = []
    step: Expr = 1
    for axis in reversed(range(len(shape))):
        strides.insert(0, size(f"{name}_stride{axis}") if axis < free else step)
        step = step * shape[axis]
    return T.StridedTensor(tuple(shape), tuple(strides), dtype)


@T.macro
def _assume_multiple(value: Expr, of: int) -> None:
    T.assume(value % of == 0)


def assume_multiples(values: Sequence[Expr], of: int) -> None:
    """Promise that run-time sizes or strides are multiples. The launcher checks this before it picks the kernel."""
    for value in values:
        if of > 1 and isinstance(value, T.Var):
            _assume_multiple(value, of)


def assume_aligned(buffers: Sequence[Buffer], elements: int) -> None:
    """Let rows be read as vectors of `elements`. Without this, a run-time stride silently makes loads scalar."""
    assume_multiples([stride for buffer in buffers for stride in buffer.strides[:-1]], elements)


def wide(value: Expr) -> Expr:
    return T.cast(value, "float32")
