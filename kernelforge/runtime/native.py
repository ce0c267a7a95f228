"""Mapping a library into the process. This is the first step that may initialise CUDA, so it waits for a call."""

import ctypes
import functools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kernelforge import garbage_collector
from kernelforge.errors import CacheError
from kernelforge.runtime.locks import fork_safe_lock

# The first argument of a native call, as in the launcher's call.c.
PDL = 1
DRY_RUN = 2
_SUPPLIES_WORKSPACE = 1 << 32
PROGRAM = 1 << 33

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

    #: It gets its own workspace on the current GPU. Anywhere else, and when memory runs out, it asks for one.
    entry: NativeCall
    preload: Callable[[int], str | None]
    #: Whether it was linked with the first launcher, which lacks some checks. first_launcher.py makes them for it.
    has_first_launcher: bool
    has_workspace: bool
    library: ctypes.CDLL

    def sources(self, kernel: int) -> tuple[str, str]:
        """A program's source as TileLang generated it, and as it was compiled."""
        import base64
        import json
        import zlib

        self.library.kf_sources.restype = ctypes.c_char_p
        generated, compiled = json.loads(zlib.decompress(base64.b64decode(self.library.kf_sources(kernel))))
        return generated, compiled or generated

    def call(self, *values: Any) -> str | None:
        failure = self.entry(*values)
        return failure and answer_request(self.entry, failure, values)

    def call_with_workspace(self, provide: Callable[[int], Any], mode: int, *values: Any) -> str | None:
        """As `call`, but any workspace comes from `provide`, which is given its size and returns a tensor of bytes."""
        if not self.has_workspace:
            return self.entry(mode, *values)
        mode |= _SUPPLIES_WORKSPACE
        failure = self.entry(mode, *values, None)
        if size := _wanted_workspace(failure):
            return self.entry(mode, *values, provide(size))
        return failure


def _wanted_workspace(failure: str | None) -> int:
    kind, _, size = (failure or "").partition(" ")
    return int(size) if kind == "workspace" else 0


def answer_request(entry: NativeCall, failure: str, values: Sequence[Any]) -> str | None:
    """Where a call failed for want of a workspace, make it again with one. Any other failure is returned."""
    if not (size := _wanted_workspace(failure)):
        return failure
    import torch

    mode, *rest = values
    device = next(each.device for each in rest if each is not None)
    return entry(mode | _SUPPLIES_WORKSPACE, *rest, torch.empty(size, dtype=torch.uint8, device=device))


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
    has_workspace = hasattr(library, "kf_has_workspace") and bool(library.kf_has_workspace())
    # A torch that is built for the CPU alone lacks these.
    if has_workspace and all(hasattr(_libtorch(), name) for name in _ALLOCATOR):
        library.kf_connect_allocator(*(getattr(_libtorch(), name) for name in _ALLOCATOR))
    return Native(call, preload, has_first_launcher=connect is None, has_workspace=has_workspace, library=library)


def map_library(name: str, binary: bytes) -> Native:
    """Map bytes that have passed their checksum. They come from memory, so the cache's files no longer matter."""
    # A library names libtvm_ffi with no path, so that must be loaded first.
    with garbage_collector.paused():
        import tvm_ffi  # noqa: F401

    with _mapping:
        if binary not in _mapped:
            _mapped[binary] = _entry_points(_open(name, binary))
        return _mapped[binary]
