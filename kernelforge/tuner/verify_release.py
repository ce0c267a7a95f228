"""Running each library of a release that this device can run, and adding up what was found."""

from collections.abc import Sequence
from typing import NamedTuple

from kernelforge.errors import printable
from kernelforge.frontend.declaration import Op
from kernelforge.progress import Progress
from kernelforge.runtime.dispatch import capability_of, target_for
from kernelforge.store.cache import Cache
from kernelforge.store.release import Release
from kernelforge.targets import CPU, Target
from kernelforge.tuner.device import find_device
from kernelforge.tuner.verify_numerics import accept


class Numerics(NamedTuple):
    device: str
    #: How many kernels ran, and how many took none of the tensors that they were offered.
    kernels: int
    unreached: int
    #: The largest error, as a share of the tolerance.
    error: float
    failures: list[str]


def verify_release(
    cache: Cache, release: Release, target: Target | None, plugins: Sequence[Op], progress: Progress
) -> Numerics:
    device = find_device(target)
    if device.target != CPU and release.targets == [CPU.name]:
        progress.notice("this release is for cpu alone; --target cpu checks it there")
    # This raises if nothing at all was built for the device.
    target_for(release, device.torch)
    if recordings := sorted({library.recording for library in release.libraries if library.recording}):
        progress.notice(
            f"a recording has no inputs and no reference, so this does not run {printable(', '.join(recordings))}"
        )
    libraries = []
    for op in dict.fromkeys(library.op for library in release.op_libraries):
        if library := release.library_for(op, capability_of(device.torch)):
            libraries.append(library)
        else:
            progress.notice(f"{op} was built only for targets that do not run on {device.model}")
    with progress.task("checking", sum(len(library.routes) for library in libraries)) as advance:
        found = [accept(library, cache.read_library(library), plugins, device, advance) for library in libraries]
    return Numerics(
        device=device.model,
        kernels=sum(each.kernels for each in found),
        unreached=sum(each.unreached for each in found),
        error=max((each.error for each in found), default=0),
        failures=[failure for each in found for failure in each.failures],
    )
