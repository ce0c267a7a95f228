"""Mapping a library into the process. This is the first step that may initialise CUDA, so it waits for a call."""

import ctypes
import os
from collections.abc import Callable
from typing import NamedTuple

from kernelforge.errors import CacheError
from kernelforge.runtime.locks import fork_safe_lock

# The first argument of a native call, as in the launcher's call.c.
PDL = 1
DRY_RUN = 2

_CLOSE_ON_EXEC = 1


def selecting(selector: int) -> int:
    """The mode bits that stand for the values of an op's keywords."""
    return selector << 2


def pinned(kernel: int) -> int:
    """The mode bits that run one kernel of a library, whatever dispatch would pick."""
    return (kernel + 1) << 8


class Native(NamedTuple):
    """A library's entry points. Each returns None, or text that starts with the kind of failure."""

    call: Callable[..., str | None]
    preload: Callable[[int], str | None]


_mapped: dict[bytes, Native] = {}
_mapping = fork_safe_lock()


def _memory_file(name: str) -> int:
    """A Python that was built for an old glibc, as conda's is, has no `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def map_library(name: str, binary: bytes) -> Native:
    """Map bytes that have passed their checksum. They come from memory, so the cache's files no longer matter."""
    import tvm_ffi

    with _mapping:
        if binary not in _mapped:
            try:
                # The descriptor stays open: the dynamic loader knows a library by its path, so that must not be reused.
                descriptor = _memory_file(name)
                with open(descriptor, "wb", closefd=False) as file:
                    file.write(binary)
                library = ctypes.CDLL(f"/proc/self/fd/{descriptor}")
            except OSError as error:
                raise CacheError(f"cannot load {name} on this machine: {error}") from None
            addresses = (ctypes.cast(library[f"__tvm_ffi_{entry}"], ctypes.c_void_p).value for entry in Native._fields)
            _mapped[binary] = Native(*map(tvm_ffi.Function.__from_extern_c__, addresses))
        return _mapped[binary]
