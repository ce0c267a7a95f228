"""Tracing the function of a `jit` entry, whichever of TileLang's forms it has."""

import contextlib
import functools
import inspect
import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import tilelang
import tilelang.language as T
import torch
from tilelang import tvm

from kernelforge.errors import SpecError, printable, unknown_name
from kernelforge.frontend.jit.entry import JitEntry
from kernelforge.frontend.jit.importing import describe, find, running_users_code
from kernelforge.frontend.memos import make_function_exact
from kernelforge.frontend.program import Program
from kernelforge.frontend.traced import Traced
from kernelforge.keys import Json, Options
from kernelforge.signature import DTYPES
from kernelforge.signature.literals import from_text
from kernelforge.store.programs import Listing

tirx = tvm.tirx
_TILELANG_DTYPES = {name for dtype in DTYPES.values() for name in (dtype.name, *dtype.aliases, dtype.unpacked)}


def value_of(text: str) -> Any:
    """TileLang's dtypes are strings too, so they serve a function that expects either."""
    value = from_text(text)
    if isinstance(value, str) and value.startswith("torch.") and value.removeprefix("torch.") in DTYPES:
        return getattr(torch, value.removeprefix("torch."))
    return getattr(T, value, value) if isinstance(value, str) and value in _TILELANG_DTYPES else value


@contextlib.contextmanager
def _refusing_comparisons(symbols: Mapping[str, Any]) -> Iterator[None]:
    """In plain Python, `symbol == 1` is just False, and a function would go on as if the size were never 1."""

    def checked(original: Any, comparison: Any) -> bool:
        if sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] not in ("tilelang", "tvm", "tvm_ffi"):
            operands = [each for each in (comparison.a, comparison.b) if isinstance(each, tirx.PrimExpr)]
            used = [variable for each in operands for variable in tirx.analysis.undefined_vars(each)]
            for name, symbol in symbols.items():
                if any(map(symbol.same_as, used)) and not comparison.a.same_as(comparison.b):
                    raise TypeError(f"Python cannot decide a comparison of {name}")
        return bool(original(comparison))

    originals = {kind: kind.__bool__ for kind in (tirx.expr.EqualOp, tirx.expr.NotEqualOp)}
    for kind, original in originals.items():
        kind.__bool__ = lambda self, original=original: checked(original, self)
    try:
        yield
    finally:
        for kind, original in originals.items():
            kind.__bool__ = original


class JitFunction:
    """Its methods raise SpecError."""

    def __init__(self, entry: JitEntry) -> None:
        self._entry, found = entry, find(entry.place, entry.folder)
        self._autotuned = getattr(found, "configs", None) if hasattr(found, "jit_impl") else None
        self._found = found = getattr(found, "jit_impl", found)
        self._jit = found if isinstance(found, sys.modules["tilelang.jit"].JITImpl) else None
        if self._jit:
            make_function_exact(found)
        if isinstance(found, tirx.PrimFunc):
            self._python, self._parameters = None, dict[str, inspect.Parameter]()
        elif callable(found):
            self._python = found.func.orig_func if self._jit else found
            self._parameters = dict(inspect.signature(self._python).parameters)
        else:
            raise SpecError(f"{printable(entry.place)} is of the type {type(found).__name__}, and not a function")
        #: In TileLang's eager style, those that a call of the kernel passes.
        self._passed = set(found.func.tensor_args) if self._jit else set()
        # There, a size from T.const is no parameter, but is given as one is.
        given = [name for name in entry.dynamic if self._passed or name in self._parameters]
        self._symbols = {name: T.dynamic(name) for name in given if name not in self._passed}

    def configs(self, variant: Options) -> list[Json]:
        """The values of the tuned arguments. The first serve until it is tuned."""
        if self._entry.tune is not None:
            tune = dict(self._entry.tune)
            return [dict(zip(tune, map(value_of, texts), strict=True)) for texts in itertools.product(*tune.values())]
        arguments = {name: value_of(text) for name, text in variant}
        try:
            with running_users_code():
                stated = self._autotuned or ()
                configs = list(stated(**arguments, **self._symbols) if callable(stated) else stated)
        except Exception as error:
            raise SpecError(f"the configs of its autotune fail: {describe(error)}; give `tune`") from None
        # As in TileLang, a value that is given is not tuned.
        return [{name: each for name, each in config.items() if name not in arguments} for config in configs] or [{}]

    def _check_names(self, given: Mapping[str, Any]) -> None:
        named = {name: each for name, each in self._parameters.items() if name not in self._passed}
        takes_any = any(each.kind == each.VAR_KEYWORD for each in named.values())
        for name in given:
            if name in self._passed:
                raise SpecError(f"{name} is passed by each call, so it is not a compile-time argument")
            if name not in named and not (takes_any or self._passed):
                raise SpecError(unknown_name(printable(self._entry.place), "argument", name, named))
        for name, each in named.items():
            if (
                each.default is each.empty
                and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
                and name not in given
            ):
                raise SpecError(f'{printable(self._entry.place)} needs "{name}" under args, dynamic or tune')

    def _check_constants(self, given: Mapping[str, Any]) -> None:
        """In the eager style, TileLang passes over a name that the function lacks."""
        matchers = [template.matcher or {} for template in self._found.func.p1_cache.values()]
        known = [name for name in self._parameters if name not in self._passed]
        known += [name for matcher in matchers for *_, name in matcher.values() if name not in known]
        takes_any = any(each.kind == each.VAR_KEYWORD for each in self._parameters.values())
        if not takes_any and (unknown := [name for name in given if name not in (*known, *self._symbols)]):
            raise SpecError(unknown_name(printable(self._entry.place), "argument", unknown[0], dict.fromkeys(known)))

    def trace(self, variant: Options, config: Json) -> tuple[Traced, Listing]:
        tuned = {name: value for name, value in config.items() if name != "pass_configs"}
        given = {**{name: value_of(text) for name, text in variant}, **tuned, **self._symbols}
        self._check_names(given)
        try:
            with running_users_code(), _refusing_comparisons(self._symbols):
                traced = self._traced(given, config.get("pass_configs") or {})
        except SpecError:
            raise
        except (Exception, SystemExit) as error:
            values = " ".join(f"{name}={each}" for name, each in given.items() if name not in self._symbols)
            problem = f"{printable(self._entry.place)} fails{printable(values and f' at {values}')}: {describe(error)}"
            if self._symbols:
                problem += (
                    f"; if it cannot take a symbol for {' or '.join(self._symbols)}, list the values under `args`"
                )
            raise SpecError(problem) from None
        finally:
            if self._passed and self._found.func.p1_cache:
                self._check_constants(given)
        shown = {name: each for name, each in given.items() if name not in self._symbols or name in self._parameters}
        listing = traced.listing(self._python, (), shown)
        return traced, listing._replace(function=f"{self._entry.place.rpartition(':')[0]}:{listing.name}")

    def _traced(self, given: Json, pass_configs: Json) -> Traced:
        jit = self._jit
        function = jit.get_tir(**given) if jit else self._python(**given) if self._python else self._found
        if not isinstance(function, tirx.PrimFunc):
            raise SpecError(
                f"{printable(self._entry.place)} returns a {type(function).__name__}, and not a T.prim_func; for a"
                " function that makes its kernels itself, use `kernelforge record`"
            )
        own_configs, flags = (jit.pass_configs or {}, jit.compile_flags or ()) if jit else ({}, ())
        program = Program(function, {**own_configs, **pass_configs}, flags)
        return Traced(function, jit.out_idx if jit else None, program.all_pass_configs(), program.all_compile_flags())


@functools.cache
def compiled_by_tilelang(traced: Traced, device_type: str) -> Any:
    with running_users_code():
        return tilelang.compile(
            traced.bare,
            list(traced.outputs),
            target="c" if device_type == "cpu" else None,
            pass_configs=traced.pass_configs,
            compile_flags=traced.compile_flags,
        )
