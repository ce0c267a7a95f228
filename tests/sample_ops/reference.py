import torch

from kernelforge.ops.reference import Reference, normal


def _inputs(key, generator):
    return (normal((key.size("rows"), key.size("cols")), key.dtype, generator),)


REFERENCES = {"twice": Reference(lambda x, out=None: torch.mul(x, 2, out=out), _inputs)}
