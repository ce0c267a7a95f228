"""What a program gets in place of TileLang's kernel object."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import tilelang
import torch
from tilelang import tvm
from tilelang.engine.param import KernelParam

from kernelforge.frontend import callback
from kernelforge.frontend.traced import Traced
from kernelforge.runtime.interception.calls import Entry, default_device, make_call
from kernelforge.runtime.interception.catalogue import Catalogue, NotBuiltError
from kernelforge.runtime.native import PDL, PROGRAM, pinned

#: The parts of a JITKernel that it inherits. It refuses any other that it does not define.
_INHERITED = (
    *("prim_func", "torch_function", "latency", "config", "ref_latency"),
    *("update_tuner_result", "get_tuner_result", "run_once"),
)


class ServedKernel(tilelang.JITKernel):  # type: ignore[misc]
    """It has no `__init__`, which Python would call again on what a program's own `JITKernel(...)` returns."""

    prim_func: Any
    update_tuner_result: Callable[..., Any]
    _traced: Traced
    _catalogue: Catalogue
    _callback: Any

    @staticmethod
    def of(traced: Traced, catalogue: Catalogue, instead: Callable[[str], Any]) -> "ServedKernel":
        """`instead` takes the reason that the release cannot serve a call, and gives TileLang's kernel or raises."""
        self = object.__new__(ServedKernel)
        self.prim_func, self.pass_configs, self.compile_flags = (
            traced.function,
            traced.pass_configs,
            traced.compile_flags,
        )
        self._traced, self._catalogue, self._callback = traced, catalogue, callback.registered()
        name = str(traced.function.attrs["global_symbol"])
        self.torch_function = make_call(name, traced.interface, self._entry, functools.cache(instead))
        return self

    def _entry(self, device: torch.device) -> Entry:
        native, listing, target = self._catalogue.open(self._traced.digest, device)
        assert listing.kernel is not None
        if device.type == "cuda" and (self._callback or listing.is_rewritten):
            generated, compiled = native.sources(listing.kernel)
            if self._callback:
                generated = self._callback(generated, tvm.target.Target({"kind": "cuda", "arch": target}))
            if generated != compiled:
                raise NotBuiltError(
                    "the callback from register_cuda_postproc gives other CUDA than was built; `kernelforge record` and"
                    " `--on-miss fallback` save what it gives"
                )
        return Entry(native.entry, PROGRAM | PDL | pinned(listing.kernel))

    @property
    def out_idx(self) -> list[int]:
        return list(self._traced.outputs)

    @property
    def params(self) -> list[Any]:
        buffers = self.prim_func.buffer_map
        return [
            KernelParam.from_buffer(buffers[each]) if each in buffers else KernelParam.from_var(each)
            for each in self.prim_func.params
        ]

    def get_kernel_source(self, kernel_only: bool = True) -> str:
        if not kernel_only:
            self._refuse("host source")
        try:
            native, listing, _ = self._catalogue.open(self._traced.digest, default_device())
        except NotBuiltError:
            native, listing, _ = self._catalogue.open(self._traced.digest, None)
        assert listing.kernel is not None
        return native.sources(listing.kernel)[1]

    kernel_source = property(get_kernel_source)

    def get_profiler(self, tensor_supply_type: Any = tilelang.TensorSupplyType.Auto) -> Any:
        return tilelang.Profiler(self.params, self.out_idx, tensor_supply_type).with_default_adapter(self)

    def _refuse(self, name: str) -> NoReturn:
        raise AttributeError(f"a kernel that kernelforge serves has no {name}, since TileLang did not compile it")

    def __getattr__(self, name: str) -> NoReturn:
        self._refuse(name)


for _name in vars(tilelang.JITKernel).keys() - vars(ServedKernel).keys() - set(_INHERITED):
    if not _name.startswith("_"):
        setattr(ServedKernel, _name, property(functools.partial(ServedKernel._refuse, name=_name)))
