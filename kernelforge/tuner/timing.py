"""Timing rivals side by side, in rounds that each run them all."""

import collections
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from kernelforge.keys import Key
from kernelforge.ops.declaration import Op
from kernelforge.ops.reference import Inputs, Workload

Name = TypeVar("Name")
#: Makes one call on the set of tensors with that index, and returns any that it allocates.
Rival = Callable[[int], object]
#: Returns the microseconds of one call.
Sample = Callable[[], float]

_L2_MULTIPLE = 4
_MOST_SETS = 256
_BYTES_A_REPLAY = 3 << 30
_CPU_SAMPLE_SECONDS = 0.002


def medians(samples: Mapping[Name, Sample], rounds: int) -> dict[Name, float]:
    """Each order is followed by its reverse, then by a new one: a chip at its power limit favours some neighbours."""
    taken: dict[Name, list[float]] = {name: [] for name in samples}
    order, chance = list(samples), random.Random(0)
    for number in range(rounds):
        for name in order:
            taken[name].append(samples[name]())
        if number % 2:
            chance.shuffle(order)
        else:
            order.reverse()
    return {name: statistics.median(values) for name, values in taken.items()}


def workload_name(op: Op, wanted: str | None) -> str | None:
    """The wanted workload if the op has it, else its first, if any."""
    workloads = op.reference().workloads
    return wanted if wanted in workloads else next(iter(workloads), None)


def find_workload(op: Op, key: Key, device: torch.device, wanted: str | None = None) -> Workload:
    reference, generator = op.reference(), torch.Generator(device).manual_seed(1)
    if name := workload_name(op, wanted):
        return reference.workloads[name](key, generator)
    return Workload(op.bytes_moved(key), (reference.inputs(key, generator) for _ in itertools.count()))


class Stopwatch:
    """Times calls that each move `nbytes`.

    On a GPU that is a CUDA graph's replay, per call, so it includes the gap between launches. The calls go round
    `sets` sets of tensors, and L2 is flushed before each replay, so that they read from device memory.
    """

    def __init__(self, device: torch.device, nbytes: int) -> None:
        self._device = device
        self.sets = 1
        if device.type == "cuda":
            self._l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
            self.sets = min(max(math.ceil(_L2_MULTIPLE * self._l2_bytes / nbytes), 2), _MOST_SETS)
            self._calls = self.sets * max(min(_BYTES_A_REPLAY // nbytes, _MOST_SETS) // self.sets, 1)

    def input_sets(self, workload: Workload) -> list[Inputs]:
        return list(itertools.islice(workload.sets, self.sets))

    def measure(self, rivals: Mapping[Name, Rival], rounds: int) -> dict[Name, float]:
        """Each rival's median microseconds a call."""
        if self._device.type != "cuda":
            return medians({name: _on_cpu(rival) for name, rival in rivals.items()}, min(rounds, 3))
        filler = torch.zeros(_L2_MULTIPLE * self._l2_bytes // 4, device=self._device)
        return medians({name: self._in_graph(rival, filler) for name, rival in rivals.items()}, rounds)

    def _in_graph(self, rival: Rival, filler: torch.Tensor) -> Sample:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            rival(0)
            stream.synchronize()
            # Results are held for a full turn, or the allocator would hand every call the same memory, still in L2.
            results: collections.deque[object] = collections.deque(maxlen=self.sets)
            graph.capture_begin()
            try:
                results.extend(rival(call % self.sets) for call in range(self._calls))
            finally:
                graph.capture_end()
        graph.replay()
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

        def sample() -> float:
            # Reading leaves no dirty lines, and keeps the GPU busy while the host launches the graph.
            filler.sum()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end)) * 1e3 / self._calls

        return sample


def _on_cpu(rival: Rival) -> Sample:
    def sample() -> float:
        start, calls = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < _CPU_SAMPLE_SECONDS or not calls:
            rival(0)
            calls += 1
        return elapsed * 1e6 / calls

    return sample
