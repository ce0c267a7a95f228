"""Checking and timing the configs of one tuning point. This runs in a worker, which a config may take down."""

import contextlib
import signal
from collections.abc import Iterator, Sequence

import torch

from kernelforge.errors import LaunchError
from kernelforge.frontend.checks import WrongResultError
from kernelforge.frontend.declaration import Kernel
from kernelforge.frontend.number_formats import bits
from kernelforge.frontend.reference import Scalars
from kernelforge.keys import Config, Key
from kernelforge.runtime.arguments import allocate
from kernelforge.store.tuning import Timing
from kernelforge.tuner.case import Case, StrayWriteError
from kernelforge.tuner.device import find_device
from kernelforge.tuner.expected import scalars_to_check
from kernelforge.tuner.jobs import Job, Measured
from kernelforge.tuner.pinned import Trials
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
        kernels = [Kernel(family, config, job.target) for family in families for config in job.library.configs]
        self._trials = Trials.of(self._op, job.library.binary, kernels)
        # TVM-FFI's handler prints a long trace, and may hang in it.
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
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
                for scalars in scalars_to_check(self._op, key):
                    self._check(key, scalars)
            times = race(self.samples(), job.classes, job.holder) if self._errors else {}
            best = self._soaked(list(times)) if times else {}
        timings = tuple(Timing(each, round(times[each], 3), round(self._errors[each], 3)) for each in best.values())
        return Measured(timings, self._rejected)

    @contextlib.contextmanager
    def _running(self, config: Config, where: Key | Case, timeout: float) -> Iterator[None]:
        """Whatever ends the process within this is blamed on the config."""
        with watched((config, str(where)), timeout):
            try:
                yield
                if self._job.target.is_cuda:
                    torch.cuda.synchronize()
            except torch.AcceleratorError as fault:
                give_up(f"faulted: {str(fault).splitlines()[0]}")
            except StrayWriteError as stray:
                give_up(str(stray).removeprefix("it "))

    def _kernel(self, key: Key, config: Config) -> Kernel:
        return Kernel(self._op.signature.family(key), config, self._job.target)

    def _check(self, key: Key, scalars: Scalars) -> None:
        case = Case(self._op, key, self._device.torch, scalars)
        for config in list(self._errors):
            self._passes(case, config, 2)

    def _soaked(self, ranked: Sequence[Config]) -> dict[str, Config]:
        """For each strategy, the first config that also passes many more runs."""
        case, best = Case(self._op, self._job.key, self._device.torch), {}
        for config in ranked:
            if config.strategy not in best and self._passes(case, config, self._soak):
                best[config.strategy] = config
        return best

    def _passes(self, case: Case, config: Config, repeats: int) -> bool:
        kernel = self._kernel(case.key, config)
        launch = self._trials.launcher(kernel, scalars=case.scalars, workspace=case.workspace)

        def run(*tensors: Sequence[torch.Tensor]) -> None:
            # The time limit is for each run.
            with self._running(config, case, self._run_timeout):
                launch(*tensors)

        with self._running(config, case, self._check_timeout):
            try:
                error = case.check(run, repeats)
                self._errors[config] = max(self._errors[config], error)
            except StrayWriteError:
                raise
            except (WrongResultError, LaunchError) as wrong:
                self._rejected[config] = f"at {case}, {wrong}"
                del self._errors[config]
        return config in self._errors

    def samples(self) -> dict[Config, Sample]:
        """One for each config that is still in. It starts from the same values of the written inputs but pools."""
        op, key, device = self._op, self._job.key, self._device.torch
        workload = find_workload(op, key, device)
        stopwatch = Stopwatch(device, workload.bytes_moved)
        sets = [(inputs, allocate(op.signature, key, inputs)) for inputs in stopwatch.input_sets(workload)]
        restored = [op.inputs.index(name) for name in op.mutates if name not in op.signature.pools]
        written = [bits(inputs[place]) for inputs, _ in sets for place in restored]
        initial = [tensor.clone() for tensor in written]
        scalars = scalars_to_check(op, key)[0]

        def sampler(config: Config) -> Sample:
            launch = self._trials.launcher(self._kernel(key, config), scalars=scalars)
            with self._running(config, key, self._run_timeout):
                take = stopwatch.sampler(lambda index: launch(*sets[index]))

            def sample() -> float:
                for tensor, values in zip(written, initial, strict=True):
                    tensor.copy_(values)
                with self._running(config, key, self._run_timeout):
                    return take()

            return sample

        return {config: sampler(config) for config in self._errors}
