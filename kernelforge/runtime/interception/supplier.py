"""Where a program's kernel comes from: the release, or TileLang's JIT. It also saves those that are to be recorded."""

import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from kernelforge.errors import FallbackWarning, KernelMissError, printable
from kernelforge.frontend import callback
from kernelforge.frontend.recording import Recorder
from kernelforge.frontend.traced import Traced
from kernelforge.runtime.interception.catalogue import Catalogue
from kernelforge.runtime.interception.served import ServedKernel
from kernelforge.runtime.kernels import Kernels
from kernelforge.store.programs import Listing


class Request(NamedTuple):
    """A program's wish for a kernel."""

    traced: Traced
    describe: Callable[[], Listing]
    #: Has TileLang make it.
    compile: Callable[[], Any]


class Activity(threading.local):
    """What one thread is in the middle of."""

    #: The Python function that is being traced, with its arguments.
    maker: tuple[Any, ...] = ()
    #: TileLang is making a kernel for us, so whatever it asks for is its own business.
    in_jit = False
    #: While an autotuner compiles a config: the `tilelang.jit` functions that it has called for that.
    trial: list[Any] | None = None


activity = Activity()


class Supplier:
    def __init__(self, kernels: Kernels | None, recorder: Recorder | None, *, falls_back: bool) -> None:
        #: None where kernels are only recorded.
        self.catalogue = None if kernels is None else Catalogue(kernels)
        self._recorder, self.falls_back = recorder, falls_back
        self._warned: set[str] = set()

    def give(self, request: Request) -> Any:
        if self.catalogue is None:
            kernel = from_jit(request)
            self.record(request, request.describe(), kernel)
            return kernel
        if self.catalogue.has(request.traced.digest):
            return self.served(request)
        return self._instead(request, None)

    def served(self, request: Request) -> ServedKernel:
        assert self.catalogue
        return ServedKernel.of(request.traced, self.catalogue, lambda lack: self._instead(request, lack))

    def _instead(self, request: Request, lack: str | None) -> Any:
        """TileLang's own kernel, if a miss may have that."""
        listing = request.describe()
        self.record(request, listing)
        self.report(listing, lack)
        kernel = from_jit(request)
        self.record(request, listing, kernel)
        return kernel

    def report(self, listing: Listing, lack: str | None = None) -> None:
        """Raise a miss, or warn of it. `lack` is the cause, for a program that the release has in some form."""
        assert self.catalogue
        self.catalogue.count_miss(listing)
        lines = [f"no kernel for {listing.call}", *([lack] if lack else self.catalogue.explain(listing))]
        if self._recorder:
            lines.append(f"it is now recorded; run `kernelforge build {printable(str(self._recorder.folder))}`")
        else:
            lines.append("`kernelforge run --record DIR` saves it for `kernelforge build DIR`")
        if not self.falls_back:
            raise KernelMissError("\n  ".join(lines))
        if listing.digest not in self._warned:
            warnings.warn(
                "; ".join([f"{lines[0]}, so TileLang compiles it", *lines[1:]]), FallbackWarning, stacklevel=2
            )
            self._warned.add(listing.digest)

    def record(self, request: Request, listing: Listing, kernel: Any = None) -> None:
        """With TileLang's own kernel, it also keeps what a callback has made of the CUDA."""
        if self._recorder:
            traced, rewritten = request.traced, {}
            if kernel is not None and kernel.target.kind.name == "cuda":
                rewritten = callback.rewriting(traced.bare, traced.pass_configs, str(kernel.target.attrs["arch"]))
            self._recorder.add(listing, traced.saved(rewritten), knows_rewriting=kernel is not None)


def from_jit(request: Request) -> Any:
    before, activity.in_jit = activity.in_jit, True
    try:
        return request.compile()
    finally:
        activity.in_jit = before
