"""How far the default configs are behind the tuned ones, on shapes that have no shipped record.

Usage: python -m benchmarks.untuned UNTUNED TUNED

These are caches of benchmarks/untuned.yaml: one from `kernelforge build`, and one from `kernelforge tune`.
"""

import sys
from pathlib import Path
from typing import Any

import torch

import kernelforge
from kernelforge.frontend.loader import known_ops
from kernelforge.keys import Key
from kernelforge.spec import find_specs
from kernelforge.tuner.timing import Rival, Stopwatch, find_workload

_ROUNDS = 21


def _times(key: Key, releases: dict[str, Any]) -> dict[str, float]:
    device = torch.device("cuda")
    workload = find_workload(known_ops()[key.op], key, device)
    stopwatch = Stopwatch(device, workload.bytes_moved)
    sets = stopwatch.input_sets(workload)

    def rival(kernels: Any) -> Rival:
        return lambda index: getattr(kernels, key.op)(*sets[index])

    return stopwatch.measure({name: rival(kernels) for name, kernels in releases.items()}, _ROUNDS)


def main(untuned: str, tuned: str) -> None:
    releases = {"default": kernelforge.load(untuned), "tuned": kernelforge.load(tuned)}
    (spec,) = find_specs([str(Path(__file__).with_suffix(".yaml"))])
    ratios = []
    for key in (key for request in spec.requests for key in request.keys()):  # noqa: SIM118
        times = _times(key, releases)
        ratios.append(times["default"] / times["tuned"])
        print(f"{key.op} {key}: default {times['default']:.2f} us, tuned {times['tuned']:.2f} us, {ratios[-1]:.3f}")
    print(f"{len(ratios)} points: {sum(ratios) / len(ratios):.3f} on average, and {max(ratios):.3f} at worst")


if __name__ == "__main__":
    main(*sys.argv[1:])
