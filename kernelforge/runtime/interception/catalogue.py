"""The programs of a loaded release: finding one by its digest, and saying what is near one that is missing."""

import functools

import tilelang
import torch

from kernelforge.errors import CacheError, printable
from kernelforge.runtime.dispatch import capability_of, is_rocm
from kernelforge.runtime.kernels import Kernels
from kernelforge.runtime.misses.log import MissedKey
from kernelforge.runtime.native import Native, map_library
from kernelforge.store import host
from kernelforge.store.programs import Listing
from kernelforge.store.release import Library
from kernelforge.targets import best_target


class NotBuiltError(Exception):
    """Says why the release cannot serve a program on a device."""


def _failure(library: Library, listing: Listing) -> str:
    return f"it did not build for {library.target}: {printable(' '.join(listing.failure.splitlines()[:2]))}"


class Catalogue:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels, self._release = kernels, kernels._release
        #: By digest, and then by target.
        self._built: dict[str, dict[str, tuple[Library, Listing]]] = {}
        self._failed: dict[str, dict[str, str]] = {}
        for library in self._release.libraries:
            for listing in library.programs:
                if listing.kernel is None:
                    self._failed.setdefault(listing.digest, {})[library.target] = _failure(library, listing)
                else:
                    self._built.setdefault(listing.digest, {}).setdefault(library.target, (library, listing))

    def has(self, digest: str) -> bool:
        return digest in self._built

    @functools.cached_property
    def _by_name(self) -> dict[str, list[tuple[Library, Listing]]]:
        found: dict[str, list[tuple[Library, Listing]]] = {}
        for library in self._release.libraries:
            for listing in library.programs:
                found.setdefault(listing.name, []).append((library, listing))
        return found

    def named(self, name: str) -> list[Listing]:
        return [listing for _, listing in self._by_name.get(name, ())]

    def from_specs(self, name: str) -> set[str]:
        """The digests of a function's programs that `jit` entries gave."""
        return {listing.digest for library, listing in self._by_name.get(name, ()) if not library.recording}

    def open(self, digest: str, device: torch.device | None) -> tuple[Native, Listing, str]:
        """The library that serves a program on a device, its entry there, and its target. None is any device."""
        built = self._built[digest]
        if device is None:
            target = max(built)
        elif is_rocm(device):
            raise NotBuiltError("kernelforge has no kernels for ROCm")
        elif best := best_target(capability_of(device), built):
            target = best.name
        else:
            wanted = own.name if (own := best_target(capability_of(device))) else "its GPU"
            lack = f"it was built for {', '.join(built)}, and {device} needs {wanted}"
            raise NotBuiltError(self._failed.get(digest, {}).get(wanted, lack))
        library, listing = built[target]
        if problem := host.misfit(library):
            raise CacheError(problem)
        return map_library(library.filename, self._kernels._binaries[library.checksum]), listing, target

    def count_miss(self, listing: Listing) -> None:
        arguments = tuple((name, str(value)) for name, value in listing.arguments.items())
        self._kernels._misses.record(MissedKey(listing.function, "", arguments, (), "any"), None)

    def explain(self, missed: Listing) -> list[str]:
        """The lines of a miss, after its first."""
        if failures := self._failed.get(missed.digest):
            return list(failures.values())
        if not self._release.id:
            return ["the cache holds no release"]
        versions = {library.parts.get("tilelang") for library in self._release.libraries if library.programs}
        if versions and tilelang.__version__ not in versions:
            built_with = " and ".join(sorted(map(str, versions)))
            return [f"this is TileLang {tilelang.__version__}, and release {self._release.id} is of {built_with}"]
        if not (nearest := missed.nearest(self.named(missed.name))):
            return [f"release {self._release.id} has no variant of that function"]
        if differences := missed.differences(nearest):
            return [f"nearest: the one with {', '.join(differences)}"]
        if nearest.tensors != missed.tensors:
            return [
                f"it takes {printable(missed.tensors)}",
                f"nearest: the one that takes {printable(nearest.tensors)}",
            ]
        return [
            "nearest: one with the same arguments, so its code, a global, a header, a pass config or a flag differs"
        ]
