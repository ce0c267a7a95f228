"""The places in TileLang where a kernel is asked for. Each is wrapped once, and asks the supplier of the moment."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import tilelang
import torch

from kernelforge.errors import KernelForgeError
from kernelforge.frontend import memos
from kernelforge.frontend.traced import Traced
from kernelforge.runtime.interception import autotuning, shortcut
from kernelforge.runtime.interception.supplier import Request, Supplier, activity, from_jit
from kernelforge.tilelang_versions import OLDEST_TILELANG, TILELANG

Function = Callable[..., Any]

_suppliers: list[Supplier] = []


def install(supplier: Supplier) -> None:
    try:
        if not _suppliers:
            _wrap_all()
        if supplier.catalogue and torch.version.cuda:
            _trace_as_with_nvcc()
    except (AttributeError, ImportError) as error:
        problem = f"kernelforge cannot intercept TileLang {tilelang.__version__} ({error})"
        raise KernelForgeError(f"{problem}; use {OLDEST_TILELANG} or {TILELANG}") from None
    _suppliers[:] = [supplier]


def _wrap(owner: Any, name: str, wrapper: Function) -> None:
    """`wrapper` takes the original function first."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))


def _wrap_all() -> None:
    # The package exports functions that hide these modules.
    jit, cache = map(importlib.import_module, ("tilelang.jit", "tilelang.cache"))
    tuning = importlib.import_module("tilelang.autotuner.tuner")
    tuner = tuning.AutoTuner
    _wrap(jit, "cached", _cached)
    _wrap(cache, "cached", _cached)
    _wrap(jit.JITImpl, "compile", _compile)
    jit.JITImpl.__call__ = shortcut.in_front_of(jit.JITImpl.__call__)
    # That memo is keyed by `==`, and the shortcut does its work.
    _wrap(jit.JITImpl, "_can_use_call_form_cache", lambda *_: False)
    _wrap(jit.JITImpl, "initialize_jit_mode", _begin_tracing)
    _wrap(tuning.AutoTuneImpl, "__call__", _call_autotuned)
    jit.JITKernel.__new__ = staticmethod(_new_kernel)
    _wrap(jit.JITKernel, "__init__", _construct)
    _wrap(tuner, "set_compile_args", lambda *args, **kwargs: autotuning.set_up(_suppliers[0], *args, **kwargs))
    _wrap(tuner, "run", lambda *args, **kwargs: autotuning.run(_suppliers[0], *args, **kwargs))
    if hasattr(jit, "_par_compile_process"):
        # That one goes past `cached`, to TileLang's files.
        vars(jit)["_par_compile_process"] = functools.partial(jit.par_compile, executor="thread")


def _trace_as_with_nvcc() -> None:
    """Without nvcc, TileLang would trace `T.device_assert` to nothing, and so give another program."""
    target, debug = map(importlib.import_module, ("tilelang.cuda.target", "tilelang.cuda.debug"))
    vars(target)["check_cuda_availability"], vars(debug)["_IS_CUDA_AVAILABLE"] = lambda: True, True


def _begin_tracing(original: Function, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    memos.make_function_exact(self)
    return original(self, *args, **kwargs)


def _call_autotuned(original: Function, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    memos.make_exact(self, "_tuner_cache")
    return original(self, *args, **kwargs)


def _request(function: Any, out_idx: Any, options: dict[str, Any], compile_it: Callable[[], Any]) -> Request:
    traced = Traced(function, out_idx, options.get("pass_configs"), options.get("compile_flags"))
    return Request(traced, functools.partial(traced.listing, *activity.maker), compile_it)


def _cached(original: Function, func: Any = None, out_idx: Any = None, *args: Any, **options: Any) -> Any:
    compile_it = functools.partial(original, func, out_idx, *args, **options)
    if activity.in_jit:
        return compile_it()
    request = _request(func, out_idx, options, compile_it)
    kernel = _suppliers[0].give(request) if activity.trial is None else autotuning.give_trial(request)
    # A `tilelang.jit` function remembers its kernels, so an autotuner may get this one without asking here.
    kernel.kernelforge_request = request
    return kernel


def _compile(original: Function, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    if activity.trial is not None:
        activity.trial.append(self)
    # A description needs no tensor, and must keep none alive.
    plain = [None if isinstance(each, torch.Tensor) else each for each in args]
    named = {name: each for name, each in kwargs.items() if not isinstance(each, torch.Tensor)}
    before, activity.maker = activity.maker, (getattr(self.func, "orig_func", None), plain, named)
    try:
        return original(self, *args, **kwargs)
    finally:
        activity.maker = before


def _direct_request(args: tuple[Any, ...], kwargs: dict[str, Any], compile_it: Callable[[], Any]) -> Request | None:
    """That of a program which makes a `JITKernel` itself. TileLang's own uses of the class give None."""
    if activity.in_jit or activity.trial is not None or not (args or kwargs):
        return None
    options = inspect.signature(tilelang.JITKernel.__init__).bind(None, *args, **kwargs).arguments
    if options.get("from_database"):
        return None
    return _request(options.get("func"), options.get("out_idx"), options, compile_it)


def _new_kernel(cls: type, *args: Any, **kwargs: Any) -> Any:
    is_served = cls is tilelang.JITKernel and _suppliers[0].catalogue
    if is_served and (request := _direct_request(args, kwargs, lambda: cls(*args, **kwargs))):
        return _suppliers[0].give(request)
    return object.__new__(cls)


def _construct(original: Function, self: Any, /, *args: Any, **kwargs: Any) -> None:
    # Python also calls this on a finished kernel that `__new__` has returned.
    if self.torch_function:
        return
    if request := _direct_request(args, kwargs, lambda: original(self, *args, **kwargs)):
        from_jit(request)
        _suppliers[0].record(request, request.describe(), self)
    else:
        original(self, *args, **kwargs)
