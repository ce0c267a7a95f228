"""Timing calls on a device."""

import collections
import functools
import itertools
import math
import time
from collections.abc import Callable, Mapping

import torch

from kernelforge.frontend.declaration import Op
from kernelforge.frontend.reference import Inputs, Workload
from kernelforge.keys import Key
from kernelforge.tuner.race import Name, Sample, medians

#: Makes one call on the set of tensors with that index, and returns any that it allocates.
Rival = Callable[[int], object]

_L2_MULTIPLE = 4
_MOST_SETS = 256
_BYTES_A_REPLAY = 3 << 30
_CPU_SAMPLE_SECONDS = 0.002
#: The share of a GPU's memory at which no more sets of inputs are made.
_SETS_SHARE = 1 / 8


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
        self.sets, self._room = 1, math.inf
        if device.type == "cuda":
            gpu = torch.cuda.get_device_properties(device)
            self._l2_bytes, self._room = gpu.L2_cache_size, _SETS_SHARE * gpu.total_memory
            self.sets = min(max(math.ceil(_L2_MULTIPLE * self._l2_bytes / nbytes), 2), _MOST_SETS)
            self._calls = self.sets * max(min(_BYTES_A_REPLAY // nbytes, _MOST_SETS) // self.sets, 1)

    def input_sets(self, workload: Workload) -> list[Inputs]:
        """A pool takes far more memory than a call moves, so fewer sets may fit than would outgrow L2.

        A replay then uses each set only once, which still keeps every call's data out of L2.
        """
        sets: list[Inputs] = []
        held: dict[int, int] = {}
        for inputs in itertools.islice(workload.sets, self.sets):
            sets.append(inputs)
            storages = [each.untyped_storage() for each in inputs if each is not None]
            held |= {storage.data_ptr(): storage.nbytes() for storage in storages}
            if sum(held.values()) > self._room and 2 <= len(sets) < self.sets:
                self.sets = self._calls = len(sets)
                break
        return sets

    def measure(self, rivals: Mapping[Name, Rival], rounds: int) -> dict[Name, float]:
        """Each rival's median microseconds a call."""
        return self.race({name: self.sampler(rival) for name, rival in rivals.items()}, rounds)

    def race(self, samples: Mapping[Name, Sample], rounds: int) -> dict[Name, float]:
        """As `measure`, for what `sampler` has made of the rivals."""
        return medians(samples, rounds if self._device.type == "cuda" else min(rounds, 3))

    def sampler(self, rival: Rival) -> Sample:
        return self._in_graph(rival, self._filler) if self._device.type == "cuda" else _on_cpu(rival)

    @functools.cached_property
    def _filler(self) -> torch.Tensor:
        return torch.zeros(_L2_MULTIPLE * self._l2_bytes // 4, device=self._device)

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

        # A graph holds only addresses. The rival holds the tensors, whose memory would otherwise be given out again.
        def sample(_kept: Rival = rival) -> float:
            # Reading leaves no dirty lines, and keeps the GPU busy while the host launches the graph.
            filler.sum()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end)) * 1e3 / self._calls

        return sample


def _on_cpu(rival: Rival) -> Sample:
    # As on a GPU, a first call is not timed, and a rival that cannot run fails here.
    rival(0)

    def sample() -> float:
        start, calls = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < _CPU_SAMPLE_SECONDS or not calls:
            rival(0)
            calls += 1
        return elapsed * 1e6 / calls

    return sample
