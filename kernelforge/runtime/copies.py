"""The copies that a graph makes for an op's sake. They are torch ops, since Inductor may drop a plain clone.

The copy of a pool warns when it runs and not when it is traced, so that a graph from a cache warns too.
"""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from kernelforge.errors import PoolCopyWarning

NAME = "_copy"
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def copy_bits(destination: Tensor, source: Tensor) -> Tensor:
    """Unlike `copy_`, it takes every dtype on every device."""
    if destination.itemsize in _INTEGER_OF_SIZE:
        integer = _INTEGER_OF_SIZE[destination.itemsize]
        destination.view(integer).copy_(source.view(integer))
    else:
        destination.copy_(source)
    return destination


def empty_twin(tensor: Tensor, pool: str = "") -> Tensor:
    """It has the same strides, and starts its own storage."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def warn_of_copy(pool: str) -> None:
    """`pool` is the op's name and the pool's, as in "gla_decode_inplace: pool"."""
    text = (
        f"{pool} is a pool, but this graph copies it at every call. Compile with Inductor, read none of its old values"
        " after the call, and detach it, clone it or view it as another dtype only outside the compiled function"
    )
    warnings.warn(text, PoolCopyWarning, stacklevel=1)


def _copy(tensor: Tensor, pool: str = "") -> Tensor:
    if pool:
        warn_of_copy(pool)
    return copy_bits(empty_twin(tensor), tensor)


OVERLOADS: dict[str, Callable[..., Tensor]] = {
    f"{NAME}.apart(Tensor x) -> Tensor": _copy,
    f"{NAME}.of_pool(Tensor x, str pool) -> Tensor": _copy,
}


def opaque_copy(tensor: Tensor, pool: str | None) -> Tensor:
    """A copy that no compiler sees through. `pool` is as for `warn_of_copy`, where the tensor holds one."""
    overloads = getattr(torch.ops.kernelforge, NAME)
    copy: Tensor = overloads.of_pool(tensor, pool) if pool else overloads.apart(tensor)
    return copy
