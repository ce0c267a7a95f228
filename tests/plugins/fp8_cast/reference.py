import torch

from kernelforge.plugin.reference import Reference, normal, widen, within


def compute(x):
    groups = widen(x).unflatten(1, (-1, 128))
    scales = groups.abs().amax(2).clamp(min=1e-10) / 448
    return (groups / scales[..., None]).flatten(1).to(torch.float8_e4m3fn), scales


def is_nearest(q, _, call):
    """With the kernel's own scales, each value is within half a step of x."""
    scaled = call.inputs["x"].double() / call.got["scales"].double().repeat_interleave(128, 1)
    return within(rtol=2**-4, atol=2**-10)(widen(q), scaled)


REFERENCES = {
    "fp8_cast": Reference(
        compute,
        lambda key, generator: (normal((key.size("rows"), key.size("cols")), key.dtype, generator),),
        checks={"q": is_nearest},
    )
}
