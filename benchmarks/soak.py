"""A million calls over changing shapes from 8 threads, with every result checked and the memory watched.

Usage: python -m benchmarks.soak [CALLS]

A shape's first result is checked against the float64 reference. Each later one must equal it, bit for bit.
"""

import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

import kernelforge
from benchmarks.common import build, resident_megabytes
from kernelforge.frontend.loader import known_ops
from kernelforge.keys import Key
from kernelforge.tuner.check import compare, in_float64, results

THREADS, SIZES, STAGES = 8, 64, 10
#: Each op's dimensions, but for the first, which runs from 1 to SIZES.
SHAPES = {
    "add": {"cols": 1234},
    "silu_and_mul": {"cols": 512},
    "rope": {"head_dim": 64, "batch": 1, "heads": 1},
    "gla_decode": {"heads": 2, "dim_k": 32, "dim_v": 32},
    "grouped_gemm": {"groups": 4, "n": 64, "k": 64},
}
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def dims_of(op: str, first: object) -> dict[str, Any]:
    return {known_ops()[op].dims[0].name: first, **SHAPES[op]}


def checked_case(kernels: kernelforge.Kernels, name: str, size: int) -> tuple[Any, Any]:
    """Inputs, and their results."""
    op, key = known_ops()[name], Key(name, "bfloat16", (), tuple(dims_of(name, size).items()))
    inputs = op.reference().inputs(key, torch.Generator(DEVICE).manual_seed(size))
    got = results(op, getattr(kernels, name)(*inputs), inputs)
    for output, ours, exact in zip(op.outputs, got, in_float64(op, inputs), strict=True):
        compare(output, ours, exact, op.reference().slack(key))
    return inputs, got


def memory() -> str:
    if DEVICE.type == "cpu":
        return f"host {resident_megabytes():,.1f} MB"
    free, total = torch.cuda.mem_get_info()
    in_tensors = f"{torch.cuda.memory_allocated() / 1e6:,.1f} MB of it in tensors"
    return f"host {resident_megabytes():,.1f} MB, device {(total - free) / 1e6:,.1f} MB, {in_tensors}"


def main(calls: int) -> None:
    entries = [{"op": op, "dtypes": "bfloat16", "shapes": dims_of(op, f"1..{SIZES}")} for op in SHAPES]
    kernels = kernelforge.load(build(f"kernels: {entries}"))
    cases = {op: [checked_case(kernels, op, size) for size in range(1, SIZES + 1)] for op in SHAPES}
    rounds = -(-calls // (STAGES * THREADS * len(SHAPES) * SIZES))
    streams = [torch.cuda.Stream() if DEVICE.type == "cuda" else None for _ in range(THREADS)]
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()

    def work(thread: int, stage: int) -> int:
        chance, made = random.Random(stage * THREADS + thread), 0
        with torch.cuda.stream(streams[thread]):
            for op in chance.sample(list(SHAPES) * rounds, len(SHAPES) * rounds):
                function, chosen = getattr(kernels, op), chance.sample(cases[op], SIZES)
                got = [results(known_ops()[op], function(*inputs), inputs) for inputs, _ in chosen]
                for ours, wanted in zip(zip(*got, strict=True), zip(*(c[1] for c in chosen), strict=True), strict=True):
                    if not torch.equal(torch.cat(ours), torch.cat(wanted)):
                        raise AssertionError(f"a result of {op} changed")
                made += len(got)
        return made

    made, start = 0, time.perf_counter()
    with ThreadPoolExecutor(THREADS) as pool:
        for stage in range(STAGES):
            made += sum(pool.map(work, range(THREADS), [stage] * THREADS))
            print(f"{made:9,} calls right after {time.perf_counter() - start:5.1f} s: {memory()}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
