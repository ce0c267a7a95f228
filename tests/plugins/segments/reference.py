import torch

from kernelforge.plugin.reference import Reference, normal


def compute(x, cu_seqlens, window, *, negate=False):
    starts, ends = cu_seqlens[:-1, None].long(), cu_seqlens[1:, None].long()
    if window >= 0:
        starts = torch.maximum(starts, ends - window)
    tokens = torch.arange(len(x), device=x.device)
    y = ((starts <= tokens) & (tokens < ends)).to(x.dtype) @ x
    return -y if negate else y


def inputs(key, generator):
    tokens, batch, device = key.size("tokens"), key.size("batch"), generator.device
    cu_seqlens = torch.randint(tokens + 1, (batch + 1,), generator=generator, device=device).sort().values.int()
    cu_seqlens[0], cu_seqlens[-1] = 0, tokens
    return normal((tokens, key.size("cols")), key.dtype, generator), cu_seqlens


SCALARS = [{"window": -1}, {"window": 0}, {"window": 3, "negate": True}]
REFERENCES = {"segment_sum": Reference(compute, inputs, scalars=lambda key: SCALARS)}
