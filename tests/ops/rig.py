"""Every config of some families, to run on inputs that are meant to break them."""

import torch

from kernelforge.compiler.build import Builder
from kernelforge.frontend.declaration import Kernel
from kernelforge.frontend.loader import known_ops
from kernelforge.runtime.arguments import allocate
from kernelforge.store.cache import Cache
from kernelforge.targets import TARGETS
from kernelforge.tuner.check import results, with_copies
from kernelforge.tuner.pinned import build_trials


def every_kernel(key, target):
    op, chip = known_ops()[key.op], TARGETS[target]
    family = op.signature.family(key)
    return [Kernel(family, config, chip) for config in (*op.configs(family, chip), *op.view_configs(family, chip))]


class Rig:
    def __init__(self, cache, target, keys):
        self._target, wanted = target, {}
        for key in keys:
            wanted.setdefault(known_ops()[key.op], []).extend(every_kernel(key, target))
        self._trials = build_trials(Builder(Cache(cache)), TARGETS[target], wanted)

    def results(self, key, inputs, **scalars):
        """Each kernel's one output, which starts as NaN."""
        op = known_ops()[key.op]
        for kernel in every_kernel(key, self._target):
            (out,) = allocate(op.signature, key, inputs)
            self._trials[op].launcher(kernel, scalars=scalars)(inputs, [out.fill_(torch.nan)])
            yield out

    def results_on_copies(self, key, inputs, **scalars):
        """For an op that writes to its inputs: each kernel's outputs, and then its own copies of those inputs."""
        op = known_ops()[key.op]
        for kernel in every_kernel(key, self._target):
            copies = with_copies(op, inputs)
            outputs = [output.fill_(torch.nan) for output in allocate(op.signature, key, inputs)]
            self._trials[op].launcher(kernel, scalars=scalars)(copies, outputs)
            yield results(op, outputs, copies)
