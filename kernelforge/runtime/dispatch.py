"""One op of a loaded release: the library for each device, and what follows from each way that a call can fail."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from kernelforge.errors import ArgumentError, CacheError, KernelForgeError, KernelMissError, LaunchError
from kernelforge.runtime import first_launcher
from kernelforge.runtime.arguments import bind
from kernelforge.runtime.misses.counts import Misses
from kernelforge.runtime.misses.fallback import NoFallbackError, find_reference, run_reference
from kernelforge.runtime.misses.log import MissedKey
from kernelforge.runtime.misses.messages import describe_fallback, describe_miss, describe_refusal
from kernelforge.runtime.native import Native, NativeCall, map_library
from kernelforge.runtime.overlap import find_overlap
from kernelforge.signature import Signature
from kernelforge.store import host
from kernelforge.store.release import Library, Release
from kernelforge.targets import TARGETS, best_target


def is_rocm(device: torch.device) -> bool:
    """ROCm's torch calls AMD's GPUs cuda, and gives them capabilities that look like NVIDIA's."""
    return device.type == "cuda" and torch.version.hip is not None


def capability_of(device: torch.device) -> tuple[int, int]:
    if is_rocm(device):
        raise CacheError(
            f"this torch is built for ROCm, so {device} is an AMD GPU; kernelforge has no kernels for those"
        )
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


class _Entries(dict[int, NativeCall]):
    """The native function for each device, found on the first call there.

    A key is what `Tensor.get_device` gives, which is -1 for the CPU. That is quicker to find than a `torch.device`.
    """

    def __init__(self, find: Callable[[torch.device], NativeCall]) -> None:
        self._find = find

    def __missing__(self, index: int) -> NativeCall:
        self[index] = self._find(torch.device("cpu") if index < 0 else torch.device("cuda", index))
        return self[index]


class _Unserved(NamedTuple):
    """A valid call that no kernel took."""

    key: MissedKey
    #: Where a kernel was built for the key, the error that says why that does not do.
    refusal: KernelForgeError | None = None


class Dispatcher:
    def __init__(self, signature: Signature, release: Release, binaries: Mapping[str, bytes], misses: Misses) -> None:
        self.signature, self._release, self._binaries, self._misses = signature, release, binaries, misses
        self._libraries = {library.target: library for library in release.libraries if library.op == signature.op}
        self.entries = _Entries(self._entry)

    def _target(self, device: torch.device) -> str:
        return "rocm" if is_rocm(device) and self._misses.fallback else target_for(self._release, device)

    def _library(self, device: torch.device) -> Library | None:
        if self._target(device) == "rocm":
            return None
        return self._release.library_for(self.signature.op, capability_of(device))

    def _native(self, device: torch.device) -> Native | None:
        if (library := self._library(device)) is None:
            return None
        if problem := host.misfit(library):
            raise CacheError(problem)
        return map_library(library.filename, self._binaries[library.checksum])

    def _entry(self, device: torch.device) -> NativeCall:
        if (native := self._native(device)) is None:
            return lambda *_: "miss"
        if native.has_first_launcher:
            return first_launcher.guarded(native.entry, self.signature, device)
        return native.entry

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
        if unserved := self._diagnose(failure, arguments, outputs):
            raise unserved.refusal or KernelMissError(describe_miss(self.signature, unserved.key, self._libraries))

    def recover(self, failure: str, arguments: Mapping[str, Any], outputs: Sequence[torch.Tensor]) -> None:
        """As `fail`, but a miss is recorded, and where the release falls back, torch fills the outputs."""
        if not (unserved := self._diagnose(failure, arguments, outputs)):
            return
        (missed, refusal), signature, libraries = unserved, self.signature, self._libraries
        # No spec mends a layout, so that is not a miss.
        is_miss = refusal is None or isinstance(refusal, KernelMissError)
        counted = self._misses.record(missed, signature.first_ranged) if is_miss else None
        if not self._misses.fallback:
            raise refusal or KernelMissError(describe_miss(signature, missed, libraries))
        try:
            reference = find_reference(signature, libraries.values(), arguments[signature.inputs[0]].device)
        except NoFallbackError as reason:
            note = f"no fallback: {reason}"
            if refusal:
                raise type(refusal)(f"{refusal}; {note}") from None
            raise KernelMissError(describe_miss(signature, missed, libraries, note)) from None
        if refusal:
            self._misses.warn_of_refusal((signature.op, failure), f"torch serves a call that failed with: {refusal}")
        else:
            self._misses.warn_of_fallback(counted, lambda: describe_fallback(signature, missed, libraries))
        run_reference(reference, signature, arguments, outputs)

    def _diagnose(
        self, failure: str, arguments: Mapping[str, Any], outputs: Sequence[torch.Tensor]
    ) -> _Unserved | None:
        """What a valid call lacks, or None for an empty result. Any other failure is raised."""
        signature = self.signature
        key, tensors = bind(signature, arguments)[0], [*(arguments[name] for name in signature.inputs), *outputs]
        names = [*signature.inputs, *(signature.outputs if arguments.get("out") is None else ["out"])]
        device, (kind, _, details) = tensors[0].device, failure.partition(" ")
        if kind not in ("invalid", "overlap", "miss", "layout", "unavailable", "outdated"):
            raise self._device_error(failure)
        library = self._library(device)
        if kind == "invalid":
            # An older library of a built-in op may take fewer forms than another target's.
            bind(library.signature if library else signature, arguments)
            raise ArgumentError(f"{signature.op}: {names[int(details)] if details else 'an argument'} cannot be passed")
        if kind == "overlap":
            raise self._overlap_error(*(names[int(index)] for index in details.split()))
        # Only a library's miss is sure to come after its check of overlap.
        if not (library and kind == "miss") and (places := find_overlap(signature, tensors)):
            raise self._overlap_error(*(names[place] for place in places))
        written = outputs or [arguments[name] for name in signature.mutates if arguments[name] is not None]
        if not any(tensor.numel() for tensor in written):
            return None

        target = library.target if library else self._target(device)
        missed = MissedKey(key.op, key.dtype, signature.stated(key.options), key.dims, target)
        if kind == "layout":
            index, _, need = details.partition(" ")
            named = dict(zip(names, tensors, strict=True))
            return _Unserved(missed, ArgumentError(describe_refusal(signature.op, named, names[int(index)], need)))
        if kind == "unavailable":
            own = (best_target(capability_of(device)) or TARGETS[target]).name
            text = f"{missed} cannot run on {device}: {details}; run `kernelforge build --target {own}`"
            return _Unserved(missed._replace(target=own), KernelMissError(text))
        if kind == "outdated":
            text = f"{signature.op}: its library is from an earlier kernelforge, and {details}"
            return _Unserved(missed, CacheError(f"{text}; run `kernelforge build` again"))
        return _Unserved(missed)

    def _overlap_error(self, output: str, other: str) -> ArgumentError:
        op, aliases = self.signature.op, self.signature.out_may_be
        if output == other:
            return ArgumentError(f"{op}: the elements of {output} may share memory with one another")
        allowed = f"; it may be exactly {' or '.join(aliases)}" if aliases else ""
        return ArgumentError(f"{op}: {output} overlaps {other} in memory{allowed}")

    def _device_error(self, failure: str) -> Exception:
        kind, _, details = failure.partition(" ")
        if kind == "cache":
            return CacheError(f"release {self._release.id} cannot run here: {details}; upgrade the driver")
        return LaunchError(f"{self.signature.op}: {details}")
