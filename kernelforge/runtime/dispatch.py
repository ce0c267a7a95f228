"""One op of a loaded release: the library for each device, and the exception for each way a call can fail."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kernelforge.errors import ArgumentError, CacheError, KernelMissError, LaunchError
from kernelforge.runtime.arguments import bind
from kernelforge.runtime.misses import describe_miss
from kernelforge.runtime.native import Native, map_library
from kernelforge.signature import Signature
from kernelforge.store.release import Library, Release
from kernelforge.targets import best_target


def capability_of(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


def target_for(release: Release, device: torch.device) -> str:
    """The release's best target for a device. It is a CacheError to have none."""
    capability = capability_of(device)
    built = sorted({library.target for library in release.libraries})
    if target := best_target(capability, built):
        return target.name
    wanted = best_target(capability)
    found = f"{device} is sm_{capability[0]}{capability[1]}" if device.type == "cuda" else "the tensors are on the cpu"
    advice = f"run `kernelforge build --target {wanted.name}`" if wanted else "kernelforge has no target for that GPU"
    raise CacheError(f"release {release.id} was built for {', '.join(built) or 'nothing'}, but {found}; {advice}")


class _Entries(dict[torch.device, Callable[..., str | None]]):
    """The native function for each device, found on the first call there."""

    def __init__(self, find: Callable[[torch.device], Native | None]) -> None:
        self._find = find

    def __missing__(self, device: torch.device) -> Callable[..., str | None]:
        native = self._find(device)
        self[device] = native.call if native else lambda *_: "miss"
        return self[device]


class Dispatcher:
    def __init__(self, signature: Signature, release: Release, binaries: Mapping[str, bytes]) -> None:
        self.signature, self._release, self._binaries = signature, release, binaries
        self._libraries = {library.target: library for library in release.libraries if library.op == signature.op}
        self.entries = _Entries(self._native)

    def _library(self, device: torch.device) -> Library | None:
        target = best_target(capability_of(device), self._libraries)
        return self._libraries[target.name] if target else None

    def _native(self, device: torch.device) -> Native | None:
        target_for(self._release, device)
        if (library := self._library(device)) is None:
            return None
        if library.machine != (machine := os.uname().machine):
            raise CacheError(f"{library.filename} was built for {library.machine} hosts, but this is {machine}")
        return map_library(library.filename, self._binaries[library.checksum])

    def preload(self, device: torch.device) -> None:
        if (native := self._native(device)) and (failure := native.preload(device.index or 0)):
            raise self._device_error(failure)

    def blame(self, arguments: Mapping[str, Any]) -> None:
        """A call raised. If an argument is the cause, say so in place of that exception."""
        try:
            bind(self.signature, arguments)
        except ArgumentError as error:
            raise error from None

    def fail(self, failure: str, arguments: Mapping[str, Any], outputs: Sequence[torch.Tensor]) -> None:
        """Raise the exception for a library's answer. It returns only for an empty result, which needs no kernel."""
        signature = self.signature
        keys = bind(signature, arguments)
        kind, _, details = failure.partition(" ")
        tensors = [*(arguments[name] for name in signature.inputs), *outputs]
        names = [*signature.inputs, *(signature.outputs if arguments.get("out") is None else ["out"])]

        if kind == "miss":
            written = outputs or [arguments[name] for name in signature.mutates if arguments[name] is not None]
            if not any(tensor.numel() for tensor in written):
                return
            library = self._library(tensors[0].device)
            target = library.target if library else target_for(self._release, tensors[0].device)
            raise KernelMissError(describe_miss(signature, keys[0], target, library.served if library else ()))
        if kind == "overlap":
            output, other = (names[int(index)] for index in details.split())
            if output == other:
                raise ArgumentError(f"{signature.op}: the elements of {output} may share memory with one another")
            allowed = f"; it may be exactly {' or '.join(signature.out_may_be)}" if signature.out_may_be else ""
            raise ArgumentError(f"{signature.op}: {output} overlaps {other} in memory{allowed}")
        if kind == "layout":
            index, _, need = details.partition(" ")
            name, tensor = names[int(index)], tensors[int(index)]
            raise ArgumentError(
                f"{signature.op}: no kernel takes {name} with shape {list(tensor.shape)} and strides"
                f" {list(tensor.stride())}: it needs {need}; pass a contiguous copy"
            )
        if kind == "invalid":
            raise ArgumentError(f"{signature.op}: {names[int(details)] if details else 'an argument'} cannot be passed")
        raise self._device_error(failure)

    def _device_error(self, failure: str) -> Exception:
        kind, _, details = failure.partition(" ")
        if kind == "cache":
            return CacheError(f"release {self._release.id} cannot run here: {details}; upgrade the driver")
        return LaunchError(f"{self.signature.op}: {details}")
