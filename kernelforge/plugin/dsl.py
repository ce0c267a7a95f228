"""What a plugin's `kernel.py` imports, beside TileLang."""

import math

import tilelang.language as T
from tilelang import tvm

from kernelforge.frontend.declaration import Kernel
from kernelforge.frontend.dsl import Buffer, PrimFunc, assume_aligned, assume_multiples, size, strided, wide
from kernelforge.frontend.program import MEMSET, Program

__all__ = ["Kernel", "PrimFunc", "Program", "assume_aligned", "assume_multiples", "memset", "size", "strided", "wide"]


def memset(buffer: Buffer, byte: int = 0) -> None:
    """Outside `T.Kernel`: set every byte of a contiguous tensor or buffer of the workspace, as a step of the call."""
    if not (isinstance(byte, int) and 0 <= byte <= 255):
        raise ValueError(f"memset takes a byte from 0 to 255, not {byte!r}")
    analyzer = tvm.arith.Analyzer()
    for axis, stride in enumerate(buffer.strides):
        if not analyzer.can_prove_equal(stride, math.prod(buffer.shape[axis + 1 :])):
            raise ValueError(f"memset takes a contiguous tensor, and {buffer.name} has the strides {buffer.strides}")
    elements = math.prod((T.cast(extent, "int64") for extent in buffer.shape), start=T.int64(1))
    bits = int(buffer.dtype.bits * buffer.dtype.lanes)
    length = T.ceildiv(elements * bits, 8) if bits % 8 else elements * (bits // 8)
    T.evaluate(T.call_packed(MEMSET, buffer.data, byte, length))
