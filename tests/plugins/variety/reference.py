import torch

from kernelforge.plugin.reference import Reference, normal, pack_fp4, unpack_fp4


def reverse(x):
    if x.dtype == torch.float4_e2m1fn_x2:
        return pack_fp4(unpack_fp4(x).view(-1, 2).flip(0).flatten())
    return x.view(torch.uint8).view(len(x), -1).flip(0).flatten().view(x.dtype)


def inputs(key, generator):
    dtype, n = getattr(torch, key.dtype), key.size("n")
    if dtype.is_floating_point:
        return (normal((n,), key.dtype, generator),)
    values = 2 if dtype == torch.bool else 256
    raw = torch.randint(values, (n * dtype.itemsize,), dtype=torch.uint8, generator=generator, device=generator.device)
    return (raw.view(dtype),)


REFERENCES = {"reverse": Reference(reverse, inputs)}
