"""The functions that the tuner runs in a worker. They import torch there, so that the command itself never does."""

from kernelforge.targets import Target
from kernelforge.tuner.jobs import Job, Machine, Measured

PRELOADED = "kernelforge.tuner.measuring"


def describe(target: Target | None) -> Machine:
    import torch

    from kernelforge.tuner.device import find_device

    device = find_device(target)
    return Machine(device.model, device.target, str(torch.__version__))


def measure(job: Job) -> Measured:
    from kernelforge.tuner.measuring import Measurement

    return Measurement(job).run()
