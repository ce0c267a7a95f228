"""Standing between a program and TileLang's JIT, to record its kernels or to serve them from a release."""

import os
import sys
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from kernelforge.errors import ArgumentError, FallbackWarning, KernelMissError
from kernelforge.runtime.kernels import Kernels, load, path_argument
from kernelforge.store.cache import Cache
from kernelforge.store.release import NO_RELEASE
from kernelforge.store.trust import KeyPaths, asked_for


def intercept(
    path: str | os.PathLike[str] | None = None,
    *,
    on_miss: Literal["raise", "fallback"] = "raise",
    record: str | os.PathLike[str] | None = None,
    trust: KeyPaths | None = None,
) -> Kernels:
    """From now on, take every TileLang kernel of this process from a cache. Returns the loaded release.

    Call it before or after TileLang's import. A kernel that TileLang has already given out stays TileLang's.

    Args:
        path: the cache. By default KERNELFORGE_CACHE, and then the user's cache directory.
        on_miss: for a kernel that was not built, "raise" raises KernelMissError, and "fallback" warns and has TileLang
            compile it.
        record: a folder to save each missed kernel in, for the next build.
        trust: the files of public keys, as for `load`.
    """
    if on_miss not in ("raise", "fallback"):
        raise ArgumentError(f'intercept: on_miss must be "raise" or "fallback", not {on_miss!r}')
    folder, cache = path_argument("intercept: record must be the path of a folder", record), Cache(path)
    # The first run of a program has nothing built yet. Each of its misses says so.
    if (folder or on_miss == "fallback") and (cache.unlocated or cache.is_absent()):
        # A key that cannot be read is an error even now.
        asked_for(trust)
        kernels = Kernels(NO_RELEASE, {})
    else:
        kernels = load(path, on_miss=on_miss, trust=trust)
    _start(kernels, folder, falls_back=on_miss == "fallback")
    return kernels


def record_all(folder: Path | None) -> None:
    """TileLang works as usual, and each kernel that it gives out is saved, if there is a folder."""
    _start(None, folder, falls_back=True)


def _start(kernels: Kernels | None, folder: Path | None, *, falls_back: bool) -> None:
    from kernelforge.frontend.recording import Recorder
    from kernelforge.runtime.interception.boot.kernelforge_on_import import after_tilelang
    from kernelforge.tilelang_versions import refusal

    recorder = Recorder(folder) if folder else None

    def install(tilelang: ModuleType) -> None:
        if problem := refusal("intercepting its kernels", tilelang.__version__):
            _refuse_kernels(problem, warns=falls_back and kernels is not None)
            return
        from kernelforge.runtime.interception import hooks
        from kernelforge.runtime.interception.supplier import Supplier

        hooks.install(Supplier(kernels, recorder, falls_back=falls_back))

    after_tilelang(install)


def _refuse_kernels(problem: str, *, warns: bool) -> None:
    """Only once one is asked for: a server may import a TileLang that it never uses."""
    jit = vars(sys.modules["tilelang.jit"])
    original = jit["cached"]

    def cached(*args: Any, **kwargs: Any) -> Any:
        if not warns:
            raise KernelMissError(problem)
        warnings.warn(f"{problem}, so TileLang compiles them", FallbackWarning, stacklevel=1)
        return original(*args, **kwargs)

    jit["cached"] = cached
