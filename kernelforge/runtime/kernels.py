"""`load`, and the object that it returns."""

import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

from kernelforge.errors import ArgumentError, CacheError, FallbackWarning, KernelMissError, unknown_name
from kernelforge.runtime import loads, torch_namespace
from kernelforge.runtime.misses.counts import Misses
from kernelforge.runtime.misses.log import MissedKey
from kernelforge.runtime.native import DRY_RUN, PDL
from kernelforge.signature import Signature
from kernelforge.store import host
from kernelforge.store.cache import Cache
from kernelforge.store.release import NO_RELEASE, Release
from kernelforge.store.trust import KeyPaths, asked_for

if TYPE_CHECKING:
    import torch

    from kernelforge.runtime.builtin_ops import BuiltinOps
    from kernelforge.runtime.dispatch import Dispatcher
else:
    BuiltinOps = object


# An op's function is made on first use. Dynamo would try to trace that in any other object, but it simply looks a
# module's attributes up, as it does those of `torch.ops`.
class Kernels(ModuleType, BuiltinOps):
    """A loaded release. Each op is an attribute: `kernels.add(a, b)`."""

    def __init__(
        self, release: Release, binaries: Mapping[str, bytes], *, pdl: bool = True, misses: Misses | None = None
    ) -> None:
        super().__init__("kernelforge.Kernels", Kernels.__doc__)
        self._release, self._mode, self._misses = release, PDL if pdl else 0, misses or Misses()
        self._binaries = binaries
        on_miss = "fallback" if self._misses.fallback else "raise"
        self._load = loads.Load(release, on_miss, bool(pdl), self._signature, self._untraced, self._supports_in_graph)
        self._built = {library.op: library.signature for library in release.op_libraries}
        self._dispatchers: dict[str, Dispatcher] = {}
        self._dry_runs: dict[str, Callable[..., Any]] = {}
        self.__all__ = ["misses", "preload", "supports", *self._built]

    @property
    def release(self) -> str | None:
        """The release's id. It is None only where `on_miss="fallback"` found no cache."""
        return self._release.id or None

    def misses(self) -> dict[MissedKey, int]:
        """Each key that a call has missed, with its count of calls, in the order of their first misses."""
        return self._misses.counts()

    def preload(self, device: "str | int | torch.device" = "cuda") -> None:
        """Load every kernel for a device now, so that no later call has anything left to load."""
        import torch

        from kernelforge.runtime.dispatch import is_rocm, target_for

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
        if is_rocm(chosen) and self._misses.fallback:
            return
        target_for(self._release, chosen)
        for op in self._built:
            getattr(self, op)
            self._dispatcher(op).preload(chosen)

    def supports(self, op: str, /, *args: Any, **kwargs: Any) -> bool:
        """Whether a kernel would serve a call. Nothing is launched, and no miss is counted."""
        if self._signature(op) is None:
            return False
        if op not in self._dry_runs:
            self._dry_runs[op] = self._function(op, DRY_RUN)
        try:
            self._dry_runs[op](*args, **kwargs)
        except (ArgumentError, CacheError, KernelMissError):
            return False
        return True

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if op.startswith("_"):
            raise AttributeError(op)
        if self._signature(op) is None:
            owner = f"release {self.release}" if self.release else "the empty cache"
            raise AttributeError(unknown_name(owner, "op", op, self._built))
        # Of two threads that get here together, both return the same function.
        wrapper: Callable[..., Any] = vars(self).setdefault(op, self._function(op, self._mode, self._load))
        return wrapper

    def __dir__(self) -> list[str]:
        return sorted({*object.__dir__(self), *self._built})

    def __repr__(self) -> str:
        return f"<kernelforge release {self.release}: {', '.join(self._built) or 'no ops'}>"

    def __deepcopy__(self, memo: object) -> "Kernels":
        """A copy of a model shares its kernels."""
        return self

    def _signature(self, op: str) -> Signature | None:
        if op in self._built:
            return self._built[op]
        # A built-in or installed op that was not built is a miss, and its declaration is needed to say so.
        from kernelforge.frontend.loader import available_ops

        return ops[op].signature if op in (ops := available_ops()) else None

    def _function(self, op: str, mode: int, load: loads.Load | None = None) -> Callable[..., Any]:
        if (dispatcher := self._dispatcher(op)).signature.function:
            from kernelforge.runtime.variants import make_function

            return make_function(dispatcher, mode, load)
        from kernelforge.runtime.wrapper import make_wrapper

        return make_wrapper(dispatcher, mode, load)

    def _supports_in_graph(self, op: str, /, *args: Any, **kwargs: Any) -> bool:
        """A graph passes a `jit` entry its variant, in place of the user's keywords."""
        if op in self._built and (signature := self._built[op]).function:
            named = dict(zip(signature.positional, args, strict=True)) | kwargs
            positional, keywords = signature.arrange_for_user([named[name] for name in signature.inputs], named)
            return self.supports(op, *positional, **keywords)
        return self.supports(op, *args, **kwargs)

    def _untraced(self, op: str) -> Callable[..., Any]:
        from kernelforge.runtime.wrapper import make_wrapper

        return make_wrapper(self._dispatcher(op), self._mode)

    def _dispatcher(self, op: str) -> "Dispatcher":
        from kernelforge.runtime.dispatch import Dispatcher

        if op not in self._dispatchers and (signature := self._signature(op)):
            self._dispatchers[op] = Dispatcher(signature, self._release, self._binaries, self._misses)
        return self._dispatchers[op]


def _define_torch_ops(name: str) -> None:
    # Tools that walk over every module ask for such names, also while torch is still being imported.
    if not name.startswith("__"):
        from kernelforge.runtime.torch_ops import define_for_lookup

        define_for_lookup(name)


def _offered_to_graphs(kernels: Kernels) -> Kernels:
    loads.remember(kernels._load)
    torch_namespace.before_lookups(_define_torch_ops)
    return kernels


def path_argument(rule: str, given: object) -> Path | None:
    if given is None:
        return None
    if not isinstance(given, str | os.PathLike) or not (text := os.fsdecode(given)) or "\0" in text:
        raise ArgumentError(f"{rule}, not {given!r}")
    return Path(os.path.expanduser(text)).absolute()


def load(
    path: str | os.PathLike[str] | None = None,
    *,
    release: str | None = None,
    on_miss: Literal["raise", "fallback"] = "raise",
    miss_log: str | os.PathLike[str] | None = None,
    pdl: bool = True,
    trust: KeyPaths | None = None,
) -> Kernels:
    """Load a release, and check the checksum of each of its libraries. This does not initialise CUDA.

    From then on, it also serves the graphs that another process compiled or exported.

    Args:
        path: the cache. By default KERNELFORGE_CACHE, and then the user's cache directory.
        release: a release's id. By default the current one.
        on_miss: for a call that no kernel was built for, "raise" raises KernelMissError, and "fallback" runs the op in
            torch and warns once for each key. With "fallback", an absent cache warns and loads empty.
        miss_log: a file to append each new missed key to, for `kernelforge suggest`. Processes can share one.
        pdl: whether a launch may overlap the end of the kernel before it.
        trust: the files of public keys. A release that none of them signed raises CacheError, whatever `on_miss` is.
            By default those in KERNELFORGE_TRUST, and without that no signature is needed.
    """
    if on_miss not in ("raise", "fallback"):
        raise ArgumentError(f'load: on_miss must be "raise" or "fallback", not {on_miss!r}')
    log = path_argument("load: miss_log must be the path of a file", miss_log)
    cache, misses = Cache(path), Misses(fallback=on_miss == "fallback", log=log)
    trusted = asked_for(trust)
    if misses.fallback and (cache.unlocated or cache.is_absent()):
        if cache.unlocated:
            cause, advice = cache.unlocated, "name a folder with KERNELFORGE_CACHE or load(path)"
        else:
            cause, advice = f"there is no release in {cache}", "run `kernelforge build`"
        warnings.warn(f"{cause}, so torch serves every call; {advice}", FallbackWarning, stacklevel=2)
        return _offered_to_graphs(Kernels(NO_RELEASE, {}, pdl=pdl, misses=misses))
    chosen, binaries = cache.snapshot(None if release is None else str(release), trusted)
    # Where some of its libraries fit this host, each of the others is refused when it is first needed.
    if chosen.libraries and all(map(host.misfit, chosen.libraries)):
        raise CacheError(f"release {chosen.id} cannot run here: {host.misfit(chosen.libraries[0])}")
    return _offered_to_graphs(Kernels(chosen, binaries, pdl=pdl, misses=misses))
