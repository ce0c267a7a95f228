import torch

from kernelforge.keys import Key
from kernelforge.ops.reference import Reference, normal


def _inputs(key: Key, generator: torch.Generator) -> tuple[torch.Tensor, ...]:
    shape = (key.size("rows"), key.size("cols"))
    return normal(shape, key.dtype, generator), normal(shape, key.dtype, generator)


REFERENCES = {"add": Reference(torch.add, _inputs)}
