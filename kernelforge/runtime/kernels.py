"""`load`, and the object that it returns."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kernelforge.errors import ArgumentError, CacheError, KernelMissError, unknown_name
from kernelforge.runtime.native import DRY_RUN, PDL
from kernelforge.signature import Signature
from kernelforge.store.cache import Cache
from kernelforge.store.release import Release

if TYPE_CHECKING:
    import torch

    from kernelforge.runtime.dispatch import Dispatcher


class Kernels:
    """A loaded release. Each op is an attribute: `kernels.add(a, b)`."""

    def __init__(self, cache: Cache, release: Release, *, pdl: bool = True) -> None:
        self._release, self._mode = release, PDL if pdl else 0
        self._binaries = {library.checksum: cache.read_library(library) for library in release.libraries}
        self._built = {library.op: library.signature for library in release.libraries}
        self._dispatchers: dict[str, Dispatcher] = {}
        self._dry_runs: dict[str, Callable[..., Any]] = {}

    @property
    def release(self) -> str:
        """The release's id."""
        return self._release.id

    def preload(self, device: "str | int | torch.device" = "cuda") -> None:
        """Load every kernel for a device now, so that no later call has anything left to load."""
        import torch

        from kernelforge.runtime.dispatch import target_for

        try:
            chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        except (RuntimeError, TypeError):
            raise ArgumentError(f"preload: {device!r} is not a device") from None
        if chosen.type not in ("cpu", "cuda"):
            raise ArgumentError(f"preload: kernels run on cpu and cuda, not on {chosen}")
        if chosen.type == "cuda":
            if (chosen.index or 0) >= (count := torch.cuda.device_count()):
                raise ArgumentError(f"preload: there is no {chosen}; torch sees {count} CUDA devices")
            chosen = torch.device("cuda", torch.cuda.current_device() if chosen.index is None else chosen.index)
        target_for(self._release, chosen)
        for op in self._built:
            getattr(self, op)
            self._dispatcher(op).preload(chosen)

    def supports(self, op: str, /, *args: Any, **kwargs: Any) -> bool:
        """Whether a call would be served. Nothing is launched."""
        from kernelforge.runtime.front import make_front

        if self._signature(op) is None:
            return False
        if op not in self._dry_runs:
            self._dry_runs[op] = make_front(self._dispatcher(op), DRY_RUN, bumps_version=False)
        try:
            self._dry_runs[op](*args, **kwargs)
        except (ArgumentError, CacheError, KernelMissError):
            return False
        return True

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if op.startswith("_"):
            raise AttributeError(op)
        if self._signature(op) is None:
            raise AttributeError(unknown_name(f"release {self.release}", "op", op, self._built))
        from kernelforge.runtime.front import make_front

        front = make_front(self._dispatcher(op), self._mode, bumps_version=True)
        setattr(self, op, front)
        return front

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self._built})

    def __repr__(self) -> str:
        return f"<kernelforge release {self.release}: {', '.join(self._built)}>"

    def _signature(self, op: str) -> Signature | None:
        if op in self._built:
            return self._built[op]
        # A built-in op that was not built is a miss, and its declaration is needed to say so.
        from kernelforge.ops import known_ops

        return known_ops()[op].signature if op in known_ops() else None

    def _dispatcher(self, op: str) -> "Dispatcher":
        from kernelforge.runtime.dispatch import Dispatcher

        if op not in self._dispatchers and (signature := self._signature(op)):
            self._dispatchers[op] = Dispatcher(signature, self._release, self._binaries)
        return self._dispatchers[op]


def load(path: str | os.PathLike[str] | None = None, *, release: str | None = None, pdl: bool = True) -> Kernels:
    """Load a cache's current release, or the one with the id `release`.

    `path` defaults to KERNELFORGE_CACHE, and then to the user's cache directory. With `pdl=False`, no launch asks to
    overlap the kernel before it. Loading checks every library's checksum, and does not initialise CUDA.
    """
    cache = Cache(path)
    return Kernels(cache, cache.current() if release is None else cache.release(str(release)), pdl=pdl)
