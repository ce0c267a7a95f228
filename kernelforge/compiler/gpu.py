"""The GPU present, found without torch and without initialising CUDA, which can take a second.

Every build asks, so this calls NVIDIA's library directly. Importing its Python binding, nvidia-ml-py, would add a tenth
to a build with nothing to do, and torch would import it too in every server.
"""

import ctypes
import os
from typing import NamedTuple


class Gpu(NamedTuple):
    model: str
    capability: tuple[int, int]


def present_gpu() -> Gpu | None:
    """The first GPU that CUDA_VISIBLE_DEVICES lets through, as NVIDIA's management library describes it."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    if not (first.isdecimal() or first.startswith(("GPU-", "MIG-"))):
        return None
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    if nvml.nvmlInit_v2():
        return None
    try:
        device, name = ctypes.c_void_p(), ctypes.create_string_buffer(96)
        major, minor = ctypes.c_int(), ctypes.c_int()
        if first.isdecimal():
            failed = nvml.nvmlDeviceGetHandleByIndex_v2(int(first), ctypes.byref(device))
        else:
            failed = nvml.nvmlDeviceGetHandleByUUID(first.encode(), ctypes.byref(device))
        if failed or nvml.nvmlDeviceGetName(device, name, len(name)):
            return None
        if first.startswith("MIG-"):
            nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device, ctypes.byref(device))
        if nvml.nvmlDeviceGetCudaComputeCapability(device, ctypes.byref(major), ctypes.byref(minor)):
            return None
        return Gpu(name.value.decode(), (major.value, minor.value))
    finally:
        nvml.nvmlShutdown()


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed else (version.value // 1000, version.value % 1000 // 10)
