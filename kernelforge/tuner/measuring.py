"""Checking and timing the configs of one tuning point. This runs in a worker, which a config may take down."""

import contextlib
import signal
from collections.abc import Iterator, Sequence

import torch

from kernelforge.errors import LaunchError
from kernelforge.frontend.declaration import Kernel
from kernelforge.keys import Config, Key
from kernelforge.runtime.arguments import allocate
from kernelforge.runtime.native import map_library
from kernelforge.store.tuning import Timing
from kernelforge.tuner.case import Case, StrayWriteError
from kernelforge.tuner.check import WrongResultError
from kernelforge.tuner.device import find_device
from kernelforge.tuner.jobs import Job, Measured
from kernelforge.tuner.pinned import Launch, Trials
from kernelforge.tuner.race import Sample, race
from kernelforge.tuner.timing import Stopwatch, find_workload
from kernelforge.workers.server import give_up, watched

#: FLOPs and bytes a second of a good kernel, roughly.
_SPEEDS = {"cpu": (1e10, 1e9), "cuda": (1e14, 1e12)}
#: A config that is to be recorded runs this often, but fewer times where a good kernel would take longer than that.
#: One that goes wrong in 3% of calls passes 200 runs once in 400 times.
_MOST_RUNS, _FEWEST_RUNS, _SOAK_SECONDS = 200, 8, 0.05
#: A config hangs if it takes this many seconds more than this many times as long as a good kernel.
_PATIENCE, _SLOWNESS = 30, 1000


class Measurement:
    def __init__(self, job: Job) -> None:
        self._job, self._op, self._device = job, job.op.open(), find_device(job.target)
        signature = self._op.signature
        families = signature.expand(signature.family(job.key))
        kernels = sorted(Kernel(family, config, job.target) for family in families for config in job.library.configs)
        native = map_library(f"{self._op.name}-candidates", job.library.binary)
        # TVM-FFI's handler prints a long trace, and may hang in it.
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        self._trials = Trials(self._op, native, {kernel: index for index, kernel in enumerate(kernels)})
        flops, traffic = _SPEEDS[self._device.torch.type]
        seconds = self._op.flops(job.key) / flops + self._op.bytes_moved(job.key) / traffic
        default_timeout = round(_PATIENCE + _SLOWNESS * seconds)
        self._run_timeout = job.timeout or default_timeout
        # Checking results takes torch's time, not the config's, so a short timeout does not apply to it.
        self._check_timeout = max(self._run_timeout, default_timeout)
        self._soak = max(int(_SOAK_SECONDS / max(seconds, _SOAK_SECONDS / _MOST_RUNS)), _FEWEST_RUNS)
        self._errors, self._rejected = dict.fromkeys(job.configs, 0.0), dict[Config, str]()

    def run(self) -> Measured:
        job = self._job
        with self._device.measuring(self._op, job.key):
            for key in (each for end in job.ends for each in self._op.signature.expand(end)):
                self._check(key, list(self._errors))
            times = race(self.samples(), job.classes, job.holder) if self._errors else {}
            best: dict[str, Config] = {}
            case = Case(self._op, job.key, self._device.torch) if times else None
            for config in times:
                if case and config.strategy not in best and self._passes(case, job.key, config, self._soak):
                    best[config.strategy] = config
        timings = tuple(Timing(each, round(times[each], 3), round(self._errors[each], 3)) for each in best.values())
        return Measured(timings, self._rejected)

    @contextlib.contextmanager
    def _running(self, config: Config, key: Key, timeout: float) -> Iterator[None]:
        """Whatever ends the process within this is blamed on the config."""
        with watched((config, key), timeout):
            try:
                yield
                if self._job.target.is_cuda:
                    torch.cuda.synchronize()
            except torch.AcceleratorError as fault:
                give_up(f"faulted: {str(fault).splitlines()[0]}")
            except StrayWriteError as stray:
                give_up(str(stray).removeprefix("it "))

    def _launcher(self, key: Key, config: Config) -> Launch:
        return self._trials.launcher(Kernel(self._op.signature.family(key), config, self._job.target))

    def _check(self, key: Key, configs: Sequence[Config]) -> None:
        case = Case(self._op, key, self._device.torch)
        for config in configs:
            self._passes(case, key, config, 2)

    def _passes(self, case: Case, key: Key, config: Config, repeats: int) -> bool:
        launch = self._launcher(key, config)

        def run(*tensors: Sequence[torch.Tensor]) -> None:
            # The time limit is for each run.
            with self._running(config, key, self._run_timeout):
                launch(*tensors)

        with self._running(config, key, self._check_timeout):
            try:
                error = case.check(run, repeats)
                self._errors[config] = max(self._errors[config], error)
            except StrayWriteError:
                raise
            except (WrongResultError, LaunchError) as wrong:
                self._rejected[config] = f"at {key}, {wrong}"
                del self._errors[config]
        return config in self._errors

    def samples(self) -> dict[Config, Sample]:
        """One for each config that is still in. It starts from the same values of the inputs that the op writes."""
        op, key, device = self._op, self._job.key, self._device.torch
        workload = find_workload(op, key, device)
        stopwatch = Stopwatch(device, workload.bytes_moved)
        sets = [(inputs, allocate(op.signature, key, inputs)) for inputs in stopwatch.input_sets(workload)]
        written = [inputs[op.inputs.index(name)] for inputs, _ in sets for name in op.mutates]
        initial = [tensor.clone() for tensor in written]

        def sampler(config: Config) -> Sample:
            launch = self._launcher(key, config)
            with self._running(config, key, self._run_timeout):
                take = stopwatch.sampler(lambda index: launch(*sets[index]))

            def sample() -> float:
                for tensor, values in zip(written, initial, strict=True):
                    tensor.copy_(values)
                with self._running(config, key, self._run_timeout):
                    return take()

            return sample

        return {config: sampler(config) for config in self._errors}
