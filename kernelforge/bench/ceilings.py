"""The most that a device gives in practice."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from kernelforge.frontend.declaration import Op
from kernelforge.keys import Key
from kernelforge.tuner.timing import Stopwatch


class Ceilings(NamedTuple):
    #: Bytes read and written by a large copy.
    copy_gb_per_second: float
    #: A large square matrix product: bfloat16 on a GPU, float32 on a CPU.
    matmul_tflops: float
    #: The same in FP8. It is measured only beside an op that multiplies in FP8.
    fp8_matmul_tflops: float | None


def multiplies_in_fp8(op: Op, key: Key) -> bool:
    """Whether it has FP8 inputs to multiply by each other, and no 16-bit ones to widen them for."""
    inputs = op.signature.form(key.dtype, key.options).tensors[: len(op.inputs)]
    dtypes = [tensor.dtype for tensor in inputs]
    return sum(dtype.startswith("float8") for dtype in dtypes) > 1 and not {"float16", "bfloat16"} & set(dtypes)


def measure_ceilings(device: torch.device, *, in_fp8: bool) -> Ceilings:
    nbytes, side, dtype = (1 << 30, 8192, torch.bfloat16) if device.type == "cuda" else (1 << 26, 1024, torch.float32)
    source = torch.randn(nbytes // 4, device=device)
    destination = torch.zeros_like(source)
    # A graph turns copy_ into a memcpy node, which may be slower than a kernel that moves the same bytes.
    copies = {"memcpy": lambda _: destination.copy_(source), "kernel": lambda _: torch.neg(source, out=destination)}
    copy = min(Stopwatch(device, 2 * nbytes).measure(copies, 11).values())

    def tflops(product: Callable[[], object]) -> float:
        return 2 * side**3 / Stopwatch(device, 2 * nbytes).measure({"": lambda _: product()}, 5)[""] / 1e6

    a, b, c = torch.randn(3, side, side, dtype=dtype, device=device)
    matmul, fp8_matmul = tflops(lambda: torch.mm(a, b, out=c)), None
    if in_fp8:
        left, right, one = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn).T, torch.ones((), device=device)
        fp8_matmul = tflops(lambda: torch._scaled_mm(left, right, one, one, out_dtype=dtype, use_fast_accum=True))
    return Ceilings(2 * nbytes / copy / 1e3, matmul, fp8_matmul)
