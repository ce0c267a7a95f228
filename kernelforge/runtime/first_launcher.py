"""Serving a library that was linked with the first launcher. What later launchers check is checked here, more slowly.

That launcher takes a tensor's memory on trust, rounds a tiny scalar to the 0 that stands for None, and launches in the
device's primary context, whichever is the caller's.
"""

import ctypes
import functools
from typing import Any

import torch

from kernelforge.runtime.arguments import has_memory
from kernelforge.runtime.native import NativeCall
from kernelforge.signature import Signature

#: float32 rounds this, and all that is nearer to 0, to 0.
_LOST_IN_FLOAT32 = 2.0**-150
#: The handles that name one of the current context's default streams.
_DEFAULT_STREAMS = (0, 1, 2)


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def _primary_context(index: int) -> int | None:
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _driver().cuDeviceGet(ctypes.byref(device), index)
    _driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    return context.value


def _would_change_streams(device: torch.device) -> bool:
    """Whether the caller is on the default stream of another context of the device than its primary one."""
    current = ctypes.c_void_p()
    _driver().cuCtxGetCurrent(ctypes.byref(current))
    if current.value in (None, _primary_context(device.index)) or torch.cuda.current_device() != device.index:
        return False
    return torch.cuda.current_stream(device).cuda_stream in _DEFAULT_STREAMS


def guarded(call: NativeCall, signature: Signature, device: torch.device) -> NativeCall:
    """The library's entry point, with the arguments and the answers of a later one's."""
    tensors, is_cuda = len(signature.tensors), device.type == "cuda"
    taken = tensors + len(signature.scalars) + len(signature.sizes)
    without_default = [name for name, scalar in signature.typed_scalars.items() if scalar.optional]

    def checked(mode: int, *values: Any) -> str | None:
        for tensor in values[: len(values) - taken]:
            if tensor is not None and not has_memory(tensor):
                return "invalid"
        for name, number in zip(without_default, values[tensors:], strict=False):
            if number and abs(number) <= _LOST_IN_FLOAT32:
                return f"outdated cannot tell so small a {name} from None"
        if is_cuda and _would_change_streams(device):
            return "outdated cannot launch on the default stream of a green context, or of any but the primary one"
        return call(mode, *values[:taken])

    return checked
