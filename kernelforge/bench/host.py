"""What an eager call costs the host: checks, allocation, dispatch and the launch."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from kernelforge.frontend.declaration import Op
from kernelforge.keys import Key
from kernelforge.tuner.expected import timed_settings
from kernelforge.tuner.race import Sample, medians

# Few enough that the driver's queue of launches never fills, which would make the host wait for the GPU.
CALLS = 200
_ROUNDS = 41


class HostTime(NamedTuple):
    key: Key
    #: "allocating", "out=" or "in place".
    call: str
    microseconds: float
    #: None where the op's torch reference waits for the device, or takes no `out`.
    torch_microseconds: float | None


def measure_host(op: Op, served: Callable[..., Any], key: Key, device: torch.device) -> list[HostTime]:
    """On a CPU this includes the kernel itself, which runs before the call returns."""
    reference = op.reference()
    inputs = reference.inputs(key, torch.Generator(device).manual_seed(0))
    calls, rounds = (CALLS, _ROUNDS) if device.type == "cuda" else (3, 5)
    arguments, settings = op.signature.arrange_for_user(inputs, timed_settings(op, key))
    forms = {"allocating" if op.outputs else "in place": settings}
    if op.takes_out:
        forms["out="] = {**settings, "out": served(*arguments, **settings)}
    functions = {"ours": served}
    if not reference.synchronises:
        functions["torch"] = reference.compute
    samples = {
        (call, name): host_sample(function, arguments, keywords, calls, device)
        for call, keywords in forms.items()
        for name, function in functions.items()
        if name == "ours" or call != "out=" or reference.takes_out
    }
    times = medians(samples, rounds)
    return [HostTime(key, call, times[call, "ours"], times.get((call, "torch"))) for call in forms]


def host_sample(
    function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any], calls: int, device: torch.device
) -> Sample:
    def sample() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            function(*arguments, **keywords)
        return (time.perf_counter() - start) * 1e6 / calls

    return sample
