"""Mapping a library into the process. This is the first step that may initialise CUDA, so it waits for a call."""

import ctypes
import functools
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from kernelforge.errors import CacheError
from kernelforge.runtime.locks import fork_safe_lock

# The first argument of a native call, as in the launcher's call.c.
PDL = 1
DRY_RUN = 2
_SUPPLIES_WORKSPACE = 1 << 32

_ALLOCATOR = (
    "aoti_torch_get_current_device_index",
    "aoti_torch_cuda_caching_allocator_raw_alloc",
    "aoti_torch_cuda_caching_allocator_raw_delete",
)
_CLOSE_ON_EXEC = 1
_DESCRIPTORS = "/proc/self/fd"


def selecting(selector: int) -> int:
    """The mode bits that stand for the values of an op's keywords."""
    high, low = divmod(selector, 64)
    return low << 2 | high << 40


def pinned(kernel: int) -> int:
    """The mode bits that run one kernel of a library, whatever dispatch would pick."""
    return (kernel + 1) << 8


NativeCall = Callable[..., str | None]


class Native(NamedTuple):
    """A library's entry points. Each returns None, or text that starts with the kind of failure."""

    call: NativeCall
    preload: Callable[[int], str | None]
    #: Whether it was linked with the first launcher, which lacks some checks. first_launcher.py makes them for it.
    has_first_launcher: bool
    #: The entry point itself, where some kernel has a workspace. `call` then wraps it.
    asking_for_workspace: NativeCall | None = None

    def call_with_workspace(self, provide: Callable[[int], Any], mode: int, *values: Any) -> str | None:
        """As `call`, but any workspace comes from `provide`, which is given its size and returns a tensor of bytes."""
        if self.asking_for_workspace is None:
            return self.call(mode, *values)
        mode |= _SUPPLIES_WORKSPACE
        failure = self.asking_for_workspace(mode, *values, None)
        if size := _wanted_workspace(failure):
            return self.asking_for_workspace(mode, *values, provide(size))
        return failure


def _wanted_workspace(failure: str | None) -> int:
    kind, _, size = (failure or "").partition(" ")
    return int(size) if kind == "workspace" else 0


def _allocating_workspace(call: NativeCall) -> NativeCall:
    """A library gets its own workspace on the current GPU. Anywhere else, and when memory runs out, it asks for one."""
    import torch

    def call_and_allocate(*values: Any) -> str | None:
        failure = call(*values)
        if failure is not None and (size := _wanted_workspace(failure)):
            mode, first, *rest = values
            workspace = torch.empty(size, dtype=torch.uint8, device=first.device)
            return call(mode | _SUPPLIES_WORKSPACE, first, *rest, workspace)
        return failure

    return call_and_allocate


_mapped: dict[bytes, Native] = {}
_mapping = fork_safe_lock()


def _memory_file(name: str) -> int:
    """A Python that was built for an old glibc, as conda's is, has no `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _new_path(descriptor: int) -> str:
    """A spelling of the descriptor's path that no library has had.

    The dynamic loader answers a path that it knows with the library that it loaded from there, though the descriptor
    has since been closed and its number used again.
    """
    steps = "".join("./" if bit == "1" else "/" for bit in f"{int.from_bytes(os.urandom(8), 'big'):064b}")
    return f"{_DESCRIPTORS}/{steps}{descriptor}"


def _open(name: str, binary: bytes) -> ctypes.CDLL:
    if not os.path.isdir(_DESCRIPTORS):
        raise CacheError(f"cannot load {name}: libraries are mapped through {_DESCRIPTORS}, so /proc must be mounted")
    try:
        with open(_memory_file(name), "wb") as file:
            file.write(binary)
            file.flush()
            return ctypes.CDLL(_new_path(file.fileno()))
    except OSError as error:
        reason = re.sub(f"{_DESCRIPTORS}[./]*[0-9]+", name, str(error))
        raise CacheError(f"cannot load {name} on this machine: {reason}") from None


@functools.cache
def _libtorch() -> ctypes.CDLL:
    import torch

    return ctypes.CDLL(torch._C.__file__)


def _entry_points(library: ctypes.CDLL) -> Native:
    import tvm_ffi

    if connect := getattr(library, "kf_connect", None):
        connect(_libtorch().aoti_torch_get_storage_offset, _libtorch().aoti_torch_get_storage_size)
    addresses = (ctypes.cast(library[f"__tvm_ffi_{entry}"], ctypes.c_void_p).value for entry in ("call", "preload"))
    call, preload = map(tvm_ffi.Function.__from_extern_c__, addresses)
    if not (hasattr(library, "kf_has_workspace") and library.kf_has_workspace()):
        return Native(call, preload, has_first_launcher=connect is None)
    # A torch that is built for the CPU alone lacks these.
    if all(hasattr(_libtorch(), name) for name in _ALLOCATOR):
        library.kf_connect_allocator(*(getattr(_libtorch(), name) for name in _ALLOCATOR))
    return Native(_allocating_workspace(call), preload, has_first_launcher=False, asking_for_workspace=call)


def map_library(name: str, binary: bytes) -> Native:
    """Map bytes that have passed their checksum. They come from memory, so the cache's files no longer matter."""
    # A library names libtvm_ffi with no path, so that must be loaded first.
    import tvm_ffi  # noqa: F401

    with _mapping:
        if binary not in _mapped:
            _mapped[binary] = _entry_points(_open(name, binary))
        return _mapped[binary]
