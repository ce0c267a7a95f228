import torch

from kernelforge.plugin.reference import Reference, normal


def _inputs(key, generator):
    return (normal((key.size("rows"), key.size("cols")), key.dtype, generator),)


REFERENCES = {"narrow": Reference(lambda x: x.maximum(torch.nn.functional.pad(x[:, 1:], (0, 1))) / 2, _inputs)}
