import torch

from kernelforge.ops.binary.op import OPS
from kernelforge.plugin import Key
from kernelforge.plugin.reference import Inputs, Reference, normal


def _inputs(key: Key, generator: torch.Generator) -> Inputs:
    rows, cols = key.size("rows"), key.size("cols")
    shapes = {"none": (rows, cols), "row": (cols,), "column": (rows, 1), "scalar": ()}
    a = normal((rows, cols), key.dtype, generator)
    b = normal(shapes[dict(key.options).get("broadcast", "none")], key.dtype, generator)
    # Results must be finite in float16, and of like size, for every element's error to count.
    if key.op == "div":
        b += b.new_full((), 0.25).copysign(b)
    if key.op == "pow":
        a.uniform_(0.25, 3, generator=generator)
    return a, b


REFERENCES = {op.name: Reference(getattr(torch, op.name), _inputs) for op in OPS}
