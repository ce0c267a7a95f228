"""The most that a device gives in practice."""

from typing import NamedTuple

import torch

from kernelforge.tuner.timing import Stopwatch


class Ceilings(NamedTuple):
    #: Bytes read and written by a large copy.
    copy_gb_per_second: float
    #: A large square matrix product: bfloat16 on a GPU, float32 on a CPU.
    matmul_tflops: float


def measure_ceilings(device: torch.device) -> Ceilings:
    nbytes, side, dtype = (1 << 30, 8192, torch.bfloat16) if device.type == "cuda" else (1 << 26, 1024, torch.float32)
    source = torch.randn(nbytes // 4, device=device)
    destination = torch.zeros_like(source)
    # A graph turns copy_ into a memcpy node, which may be slower than a kernel that moves the same bytes.
    copies = {"memcpy": lambda _: destination.copy_(source), "kernel": lambda _: torch.neg(source, out=destination)}
    copy = min(Stopwatch(device, 2 * nbytes).measure(copies, 11).values())
    a, b, c = torch.randn(3, side, side, dtype=dtype, device=device)
    matmul = Stopwatch(device, 2 * nbytes).measure({"": lambda _: torch.mm(a, b, out=c)}, 5)[""]
    return Ceilings(2 * nbytes / copy / 1e3, 2 * side**3 / matmul / 1e6)
