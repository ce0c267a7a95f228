"""Large products beside their peers, each running long enough to settle at the clock that its own power draw allows.

Usage: python -m benchmarks.sustained_gemm [CACHE] [--fp8]

It times grouped_gemm, for which the cache must hold the built-in spec of that name. With --fp8 it times gemm_fp8, and
the cache must hold the spec fp8. `kernelforge bench` switches rivals every few milliseconds, so they share one
clock and the one with the fewest cycles wins. Here the one that takes the least energy does.
"""

import argparse
import functools
import importlib.util
import math
from collections.abc import Callable

import torch

import kernelforge
from kernelforge.frontend.loader import known_ops
from kernelforge.frontend.reference import Inputs
from kernelforge.keys import Key
from kernelforge.ops.quantize.reference import quantize_fp8
from kernelforge.tuner.race import Sample, medians
from kernelforge.tuner.timing import find_workload

OP = known_ops()["grouped_gemm"]
GRAPH_MICROSECONDS = 10_000
SETTLING, TIMED = 5, 8  # replays
ROUNDS = 9
CASES = [
    *(
        (dtype, workload, layout, 16384)
        for dtype, workload in (("float16", "even"), ("bfloat16", "uneven"))
        for layout in OP.options["layout"]
    ),
    # A contiguous b with rows of odd length, which TMA cannot read.
    ("float16", "even", "tt", 16383),
]
FP8_ROWS = 4096
#: The n and k of the four products of a layer of Qwen3-8B.
FP8_SHAPES = [(6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288)]


def replaying(call: Callable[[], object], calls: int) -> Sample:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            call()

    # A graph holds only addresses. The call holds the tensors, such as a peer's own copy of the scales.
    def sample(_kept: Callable[[], object] = call) -> float:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(SETTLING + TIMED)]
        for event in events:
            graph.replay()
            event.record()
        events[-1].synchronize()
        return float(events[SETTLING - 1].elapsed_time(events[-1])) * 1e3 / (TIMED * calls)

    return sample


def sustained(call: Callable[[], object]) -> Sample:
    """A run is as long for a short product as for a long one, since the clock takes the same time to settle."""
    return replaying(call, math.ceil(GRAPH_MICROSECONDS / replaying(call, 1)()))


def race(kernels: kernelforge.Kernels, key: Key, inputs: Inputs, rounds: int) -> str:
    """Our time and rate, and each peer's time."""
    op = known_ops()[key.op]
    installed = [peer for peer in op.reference().peers if importlib.util.find_spec(peer.module)]
    rivals = {peer.name: peer.make() for peer in installed if peer.takes(key, inputs)}
    calls: dict[str, Callable[..., object]] = {"kernelforge": getattr(kernels, key.op), **rivals}
    settings = op.signature.settings(key)
    samples = {name: sustained(functools.partial(call, *inputs, **settings)) for name, call in calls.items()}
    times = medians(samples, rounds)
    ours = times.pop("kernelforge")
    peers = ", ".join(f"{name} {time:,.0f} ({time / ours:.2f}x)" for name, time in times.items())
    return f"{ours:,.0f} µs, {op.flops(key) / ours / 1e6:.0f} TFLOP/s; {peers or 'no peer is installed'}"


def grouped(kernels: kernelforge.Kernels) -> None:
    for dtype, workload, layout, rows in CASES:
        dims = (("rows", rows), ("groups", 4), ("n", 4864), ("k", 4096))
        key = Key(OP.name, dtype, OP.key_options({"layout": layout}), dims)
        inputs = tuple(
            tensor.contiguous() for tensor in next(find_workload(OP, key, torch.device("cuda"), workload).sets)
        )
        result = race(kernels, key, inputs, ROUNDS if rows % 2 == 0 else 1)
        print(f"{dtype} {workload} {layout} rows={rows}: {result}")


def in_fp8(kernels: kernelforge.Kernels) -> None:
    """Ours runs on both orders of a's scales. Each peer always has the order that it wants."""
    for n, k in FP8_SHAPES:
        key = Key("gemm_fp8", "bfloat16", (), (("rows", FP8_ROWS), ("n", n), ("k", k)))
        _, _, b, b_scales = next(find_workload(known_ops()[key.op], key, torch.device("cuda")).sets)
        # The power that a product draws depends on its bits, so these are as a quantiser gives them.
        a, a_scales = quantize_fp8(torch.randn(FP8_ROWS, k, device="cuda"))
        for order, scales in (("rows", a_scales), ("columns", a_scales.T.contiguous().T)):
            print(f"{key}, scales by {order}: {race(kernels, key, (a, scales, b, b_scales), ROUNDS)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cache", nargs="?")
    parser.add_argument("--fp8", action="store_true")
    arguments = parser.parse_args()
    (in_fp8 if arguments.fp8 else grouped)(kernelforge.load(arguments.cache))


if __name__ == "__main__":
    main()
