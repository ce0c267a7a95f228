import gc
import weakref

import torch

from kernelforge.tuner.timing import Stopwatch


def test_a_sampler_keeps_the_tensors_that_it_times(device):
    tensor = torch.ones(1 << 22, device=device)
    alive = weakref.ref(tensor)
    sample = Stopwatch(torch.device(device), tensor.nbytes).sampler(lambda _, tensor=tensor: tensor.sum())
    del tensor
    gc.collect()
    assert alive() is not None and sample() > 0
