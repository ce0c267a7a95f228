"""One op of a loaded release: the library for each device, and what follows from each way that a call can fail."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kernelforge.errors import ArgumentError, CacheError, KernelMissError, LaunchError
from kernelforge.runtime.advice import describe_fallback, describe_miss
from kernelforge.runtime.arguments import bind
from kernelforge.runtime.fallback import NoFallbackError, find_reference, run_reference
from kernelforge.runtime.miss_log import MissedKey
from kernelforge.runtime.misses import Misses
from kernelforge.runtime.native import Native, map_library
from kernelforge.runtime.overlap import find_overlap
from kernelforge.signature import Signature
from kernelforge.store import host
from kernelforge.store.release import Library, Release
from kernelforge.targets import best_target


def capability_of(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


def target_for(release: Release, device: torch.device) -> str:
    """The release's best target for a device. It is a CacheError to have only others."""
    capability = capability_of(device)
    built = release.targets
    if target := best_target(capability, built):
        return target.name
    wanted, chip = best_target(capability), f"sm_{capability[0]}{capability[1]}"
    if not built:
        return wanted.name if wanted else chip
    found = f"{device} is {chip}" if device.type == "cuda" else "the tensors are on the cpu"
    advice = f"run `kernelforge build --target {wanted.name}`" if wanted else "kernelforge has no target for that GPU"
    raise CacheError(f"release {release.id} was built for {', '.join(built)}, but {found}; {advice}")


class _Entries(dict[torch.device, Callable[..., str | None]]):
    """The native function for each device, found on the first call there."""

    def __init__(self, find: Callable[[torch.device], Native | None]) -> None:
        self._find = find

    def __missing__(self, device: torch.device) -> Callable[..., str | None]:
        native = self._find(device)
        self[device] = native.call if native else lambda *_: "miss"
        return self[device]


class Dispatcher:
    def __init__(self, signature: Signature, release: Release, binaries: Mapping[str, bytes], misses: Misses) -> None:
        self.signature, self._release, self._binaries, self._misses = signature, release, binaries, misses
        self._libraries = {library.target: library for library in release.libraries if library.op == signature.op}
        self.entries = _Entries(self._native)

    def _library(self, device: torch.device) -> Library | None:
        return self._release.library_for(self.signature.op, capability_of(device))

    def _native(self, device: torch.device) -> Native | None:
        target_for(self._release, device)
        if (library := self._library(device)) is None:
            return None
        if problem := host.misfit(library):
            raise CacheError(problem)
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
        if missed := self._diagnose(failure, arguments, outputs):
            raise KernelMissError(describe_miss(self.signature, missed, self._libraries))

    def recover(self, failure: str, arguments: Mapping[str, Any], outputs: Sequence[torch.Tensor]) -> None:
        """As `fail`, but a miss is recorded, and where the release falls back, torch fills the outputs."""
        if not (missed := self._diagnose(failure, arguments, outputs)):
            return
        signature, libraries = self.signature, self._libraries
        counted = self._misses.record(missed, signature.first_ranged)
        if not self._misses.fallback:
            raise KernelMissError(describe_miss(signature, missed, libraries))
        try:
            reference = find_reference(signature, libraries.values(), arguments[signature.inputs[0]].device)
        except NoFallbackError as reason:
            raise KernelMissError(describe_miss(signature, missed, libraries, f"no fallback: {reason}")) from None
        self._misses.warn_of_fallback(counted, lambda: describe_fallback(signature, missed, libraries))
        run_reference(reference, signature, arguments, outputs)

    def _diagnose(
        self, failure: str, arguments: Mapping[str, Any], outputs: Sequence[torch.Tensor]
    ) -> MissedKey | None:
        """The key of a miss, or None for an empty result. Any other failure is raised."""
        signature = self.signature
        key, tensors = bind(signature, arguments)[0], [*(arguments[name] for name in signature.inputs), *outputs]
        library = self._library(tensors[0].device)
        if failure == "miss" and not library and (places := find_overlap(signature, tensors)):
            failure = "overlap {} {}".format(*places)
        if failure != "miss":
            raise self._error(failure, tensors, has_out=arguments.get("out") is not None)
        written = outputs or [arguments[name] for name in signature.mutates if arguments[name] is not None]
        if not any(tensor.numel() for tensor in written):
            return None
        target = library.target if library else target_for(self._release, tensors[0].device)
        return MissedKey(key.op, key.dtype, signature.stated(key.options), key.dims, target)

    def _error(self, failure: str, tensors: Sequence[torch.Tensor], *, has_out: bool) -> Exception:
        signature, (kind, _, details) = self.signature, failure.partition(" ")
        names = [*signature.inputs, *(["out"] if has_out else signature.outputs)]
        if kind == "overlap":
            output, other = (names[int(index)] for index in details.split())
            if output == other:
                return ArgumentError(f"{signature.op}: the elements of {output} may share memory with one another")
            allowed = f"; it may be exactly {' or '.join(signature.out_may_be)}" if signature.out_may_be else ""
            return ArgumentError(f"{signature.op}: {output} overlaps {other} in memory{allowed}")
        if kind == "layout":
            index, _, need = details.partition(" ")
            name, tensor = names[int(index)], tensors[int(index)]
            return ArgumentError(
                f"{signature.op}: no kernel takes {name} with shape {list(tensor.shape)} and strides"
                f" {list(tensor.stride())}: it needs {need}; pass a contiguous copy"
            )
        if kind == "invalid":
            return ArgumentError(
                f"{signature.op}: {names[int(details)] if details else 'an argument'} cannot be passed"
            )
        return self._device_error(failure)

    def _device_error(self, failure: str) -> Exception:
        kind, _, details = failure.partition(" ")
        if kind == "cache":
            return CacheError(f"release {self._release.id} cannot run here: {details}; upgrade the driver")
        return LaunchError(f"{self.signature.op}: {details}")
