"""grouped_gemm beside its peers, each running long enough to settle at the clock that its own power draw allows.

Usage: python -m benchmarks.sustained_gemm [CACHE]

The cache must hold the built-in grouped_gemm spec. `kernelforge bench` switches rivals every few milliseconds, so they
share one clock and the one with the fewest cycles wins. Here the one that takes the least energy does.
"""

import functools
import sys
from collections.abc import Callable

import torch

import kernelforge
from kernelforge.frontend.loader import known_ops
from kernelforge.keys import Key
from kernelforge.tuner.race import Sample, medians
from kernelforge.tuner.timing import find_workload

OP = known_ops()["grouped_gemm"]
CALLS = 10  # in a graph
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


def sustained(call: Callable[[], object]) -> Sample:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS):
            call()

    def sample() -> float:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(SETTLING + TIMED)]
        for event in events:
            graph.replay()
            event.record()
        events[-1].synchronize()
        return float(events[SETTLING - 1].elapsed_time(events[-1])) * 1e3 / (TIMED * CALLS)

    return sample


def main() -> None:
    kernels = kernelforge.load(*sys.argv[1:2])
    for dtype, workload, layout, rows in CASES:
        dims = (("rows", rows), ("groups", 4), ("n", 4864), ("k", 4096))
        key = Key(OP.name, dtype, OP.key_options({"layout": layout}), dims)
        inputs = tuple(
            tensor.contiguous() for tensor in next(find_workload(OP, key, torch.device("cuda"), workload).sets)
        )
        rivals = {peer.name: peer.make() for peer in OP.reference().peers if peer.takes(key, inputs)}
        calls: dict[str, Callable[..., object]] = {"kernelforge": kernels.grouped_gemm, **rivals}
        samples = {name: sustained(functools.partial(call, *inputs, layout=layout)) for name, call in calls.items()}
        times = medians(samples, ROUNDS if rows % 2 == 0 else 1)
        ours = times.pop("kernelforge")
        peers = ", ".join(f"{name} {time:,.0f} ({time / ours:.2f}x)" for name, time in times.items())
        rate = OP.flops(key) / ours / 1e6
        print(f"{dtype} {workload} {layout} rows={rows}: {ours:,.0f} µs, {rate:.0f} TFLOP/s; {peers}")


if __name__ == "__main__":
    main()
