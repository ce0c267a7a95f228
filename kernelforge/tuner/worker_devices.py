"""The devices that measure: the one here, or every one of a model in a cluster. Each has a worker to itself."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

from kernelforge.compiler.choose import names_model
from kernelforge.compiler.gpu import Gpu, present_gpu
from kernelforge.errors import BuildError, printable, quote
from kernelforge.keys import Config
from kernelforge.targets import CPU, Target, best_target
from kernelforge.tuner import tasks
from kernelforge.tuner.jobs import Job, Machine, Measured
from kernelforge.workers.pool import call_again_if_killed
from kernelforge.workers.process import LocalWorker, Worker, WorkerLostError

if TYPE_CHECKING:
    from kernelforge.workers.cluster import Cluster

Place = TypeVar("Place")
#: A process keeps a descriptor open for each library that it has loaded.
_JOBS_A_PROCESS = 500


class DeviceWorker:
    """The worker that has one device."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._jobs = worker, 0
        self.close = worker.close

    def describe(self, target: Target | None) -> Machine:
        return call_again_if_killed(self._worker, tasks.describe, target)

    def measure(self, job: Job, fatal: dict[Config, str]) -> Measured:
        """A config that takes the worker down is added to `fatal`, and a new worker measures the rest."""
        self._jobs += 1
        if not self._jobs % _JOBS_A_PROCESS:
            self._worker.restart()
        while True:
            rejected = {config: fatal[config] for config in job.configs if config in fatal}
            if not (rest := tuple(config for config in job.configs if config not in rejected)):
                return Measured((), rejected)
            try:
                measured = call_again_if_killed(self._worker, tasks.measure, job._replace(configs=rest))
            except WorkerLostError as lost:
                if lost.subject is None:
                    raise BuildError(f"{lost} in the reference of {job.key.op} at {job.key}") from None
                config, case = cast(tuple[Config, str], lost.subject)
                fatal[config] = f"at {case}, it {lost.reason}"
            else:
                return measured._replace(rejected=rejected | measured.rejected)


class Devices(NamedTuple):
    machine: Machine
    #: Some may still be waiting for their GPU, or turn out to have another model.
    workers: Sequence[DeviceWorker]


def _gpu_of_node() -> Gpu | None:
    """Ray hides the GPUs from a task that has not asked for one."""
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    return present_gpu()


def choose_places(gpus: Mapping[Place, Gpu | None], target: Target | None, model: str | None) -> list[Place]:
    """The nodes of the one GPU model that is meant."""

    def fits(gpu: Gpu) -> bool:
        runs = target.runs_on(gpu.capability) if target else best_target(gpu.capability) is not None
        return runs and (model is None or names_model(model, gpu.model))

    found = sorted({gpu.model for gpu in gpus.values() if gpu})
    fitting = sorted({gpu.model for gpu in gpus.values() if gpu and fits(gpu)})
    fitting = [name for name in fitting if name.lower() == (model or "").lower()] or fitting
    if len(fitting) > 1:
        raise BuildError(f"the cluster has {printable(' and '.join(fitting))}; name one with --gpu")
    if not fitting:
        wanted = f" named {quote(model)}" if model else ""
        wanted += f" that runs {target.name}" if target else ""
        raise BuildError(f"the cluster has no GPU{wanted}; it has {printable(', '.join(found)) or 'none'}")
    return [place for place, gpu in gpus.items() if gpu and gpu.model == fitting[0]]


def _cluster_workers(
    cluster: "Cluster", target: Target | None, model: str | None
) -> tuple[list[Worker], Target | None]:
    nodes = cluster.nodes()
    if target == CPU or not (target or model or any(node.gpus for node in nodes)):
        return [cluster.worker_on(node, tasks.PRELOADED, gpus=0) for node in nodes if node.cores], CPU
    gpus = {}
    for node in (node for node in nodes if node.gpus):
        with contextlib.closing(cluster.worker_on(node, __name__, gpus=0)) as probe:
            gpus[node] = probe.call(_gpu_of_node)
    chosen = choose_places(gpus, target, model)
    target = target or best_target(cast(Gpu, gpus[chosen[0]]).capability)
    return [cluster.worker_on(node, tasks.PRELOADED, gpus=1) for node in chosen for _ in range(node.gpus)], target


@contextlib.contextmanager
def open_devices(cluster: "Cluster | None", target: Target | None, model: str | None) -> Iterator[Devices]:
    """With no target, that of the GPU present, or else cpu. This returns once one worker is ready."""
    processes: Sequence[Worker] = [LocalWorker(tasks.PRELOADED)]
    if cluster:
        processes, target = _cluster_workers(cluster, target, model)
    if not (workers := list(map(DeviceWorker, processes))):
        raise BuildError("the cluster has no node with a core")
    threads = ThreadPoolExecutor(len(workers))
    try:
        first = next(as_completed([threads.submit(worker.describe, target) for worker in workers]))
        machine = first.result()
        if model and not names_model(model, machine.model):
            raise BuildError(f"--gpu names {quote(model)}, and the device is {printable(machine.model)}")
        yield Devices(machine, workers)
    finally:
        for worker in workers:
            worker.close()
        threads.shutdown()
