"""Running a CUDA library against the recording stand-in, whether or not the machine has a real driver."""

import ctypes
import itertools
import json
import subprocess
from pathlib import Path

import torch
import tvm_ffi

from kernelforge.compiler import toolchain
from kernelforge.runtime.native import map_library

REAL_NAME = b"libcuda.so.1"
_serials = itertools.count()


def compile_driver(folder):
    nvcc = Path(toolchain.nvcc()).resolve()
    include = next(path for path in (nvcc.parent.parent / "include", Path("/usr/local/cuda/include")) if path.is_dir())
    command = ["g++", "-shared", "-fPIC", f"-I{include}", "-x", "c", Path(__file__).with_suffix(".c")]
    subprocess.run([*command, f"-Wl,-soname,{REAL_NAME.decode()}", "-o", folder / "driver.so"], check=True)
    return (folder / "driver.so").read_bytes()


class Driver:
    """A fresh copy of the stand-in. It and the libraries that use it get a new name in place of the driver's."""

    def __init__(self, binary, folder):
        self._name = f"libt{next(_serials):05}.so".encode()
        path = folder / self._name.decode()
        path.write_bytes(binary.replace(REAL_NAME, self._name))
        self.library = ctypes.CDLL(str(path))

    def attach(self, binary):
        return map_library("under-test", binary.replace(REAL_NAME, self._name))

    def set(self, name, value):
        ctypes.c_int.in_dll(self.library, name).value = value

    def fail(self, function):
        (ctypes.c_char * 64).in_dll(self.library, "failing").value = function.encode()

    def calls(self, name=None):
        journal = (ctypes.c_char * (1 << 20)).in_dll(self.library, "journal").value
        return [call for call in map(json.loads, journal.splitlines()) if name in (None, call["call"])]

    @property
    def launches(self):
        return self.calls("cuLaunchKernelEx")


def on_gpu(tensor, index=0):
    """A CPU tensor that claims to be on a GPU."""
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    # The device follows the data pointer.
    (ctypes.c_int32 * 2).from_address(address + 8)[:] = [2, index]
    return tvm_ffi.from_dlpack(capsule)
