"""The op of a `jit` entry. Its kernels are traced here on demand, and reach the compiler as saved programs."""

import collections
import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from kernelforge.errors import KernelError, SpecError
from kernelforge.frontend import callback
from kernelforge.frontend.declaration import Kernel, TracedOp
from kernelforge.frontend.jit.accesses import find_accesses
from kernelforge.frontend.jit.entry import STRATEGIES, JitEntry
from kernelforge.frontend.jit.function import JitFunction
from kernelforge.frontend.jit.importing import find, running_users_code
from kernelforge.frontend.jit.reference import JitReference
from kernelforge.frontend.jit.signature import Shape, make_signature
from kernelforge.frontend.loader import JIT_ENTRY
from kernelforge.frontend.reference import Reference
from kernelforge.frontend.saved import SavedProgram
from kernelforge.frontend.traced import Traced, shown
from kernelforge.keys import Config, Json, Key, Options
from kernelforge.signature import Signature
from kernelforge.store.programs import Listing
from kernelforge.targets import Target

MAX_CONFIGS = 4096
_Knobs = tuple[tuple[str, Any], ...]


class _Trace(NamedTuple):
    traced: Traced
    listing: Listing
    shape: Shape


class _Traces:
    """Each variant's configs, and the trace of each."""

    def __init__(self, entry: JitEntry) -> None:
        self._entry = entry
        self.configs, self.of = functools.cache(self._configs), functools.cache(self._trace)

    @functools.cached_property
    def _function(self) -> JitFunction:
        return JitFunction(self._entry)

    def _configs(self, variant: Options) -> dict[_Knobs, Json]:
        """A knob is text unless all its values are integers, so that configs can be sorted."""
        configs = self._function.configs(variant)
        if len(configs) > MAX_CONFIGS:
            raise SpecError(
                f"it has {len(configs):,} configs, over the limit of {MAX_CONFIGS:,}; give a smaller `tune`"
            )
        texts = {name for config in configs for name, value in config.items() if not isinstance(shown(value), int)}
        by_knobs: dict[_Knobs, Json] = {}
        for config in configs:
            knobs = sorted((name, str(shown(each)) if name in texts else shown(each)) for name, each in config.items())
            by_knobs.setdefault(tuple(knobs), config)
        return by_knobs

    def _trace(self, variant: Options, knobs: _Knobs) -> _Trace:
        traced, listing = self._function.trace(variant, self.configs(variant)[knobs])
        return _Trace(traced, listing, Shape(traced.interface, find_accesses(traced.function)))

    def first(self, variant: Options) -> _Trace:
        return self.of(variant, next(iter(self.configs(variant))))


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class JitOp(TracedOp):
    entry: JitEntry
    declared: Signature
    traces: _Traces

    @property
    def signature(self) -> Signature:
        return self.declared

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker traces only what it needs."""
        return _in_worker, (self.entry, self.declared)

    def sizes_at(self, key: Key) -> Mapping[str, int]:
        return collections.defaultdict(lambda: 1, key.dims)

    @property
    def checked_against(self) -> str:
        return self.entry.reference or ""

    def checking_source(self) -> list[str]:
        functions = [find(place, self.entry.folder) for place in (self.entry.reference, self.entry.inputs) if place]
        return [inspect.getsource(each) if inspect.isfunction(each) else str(shown(each)) for each in functions]

    def reference(self) -> Reference:
        return self._reference

    @functools.cached_property
    def _reference(self) -> Reference:
        return JitReference(self.entry, self.declared, self.traces.first).as_reference()

    def _trace_of(self, kernel: Kernel) -> _Trace:
        variant = kernel.family.options
        try:
            trace, first = self.traces.of(variant, kernel.config.knobs), self.traces.first(variant)
        except SpecError as error:
            raise KernelError(f"trace {kernel}", str(error)) from None
        interface = first.shape.interface
        if trace.shape.interface != interface:
            raise KernelError(f"trace {kernel}", f"it takes {trace.shape.interface}, and the first config {interface}")
        declared = {
            at
            for at, name in zip(interface.tensors, self.declared.tensors, strict=True)
            if name in self.declared.results
        }
        if others := sorted(trace.shape.accesses.written - declared):
            raise KernelError(
                f"trace {kernel}", f"it may write {interface.names(others)[0]}, and the first config does not"
            )
        return trace

    def listing(self, kernel: Kernel) -> Listing:
        return self._trace_of(kernel).listing._replace(is_rewritten=bool(self._rewritten(kernel)))

    def identity(self, kernel: Kernel) -> object:
        try:
            return self._trace_of(kernel).traced.digest, self._rewritten(kernel)
        except KernelError as error:
            return error.reason

    def program(self, kernel: Kernel) -> tuple[SavedProgram, tuple[str, ...], bool | None]:
        trace = self._trace_of(kernel)
        inputs = zip(trace.shape.interface.names(trace.shape.interface.inputs), self.declared.inputs, strict=True)
        writes = tuple(name for name, declared in inputs if declared in self.declared.mutates)
        return trace.traced.saved(self._rewritten(kernel)), writes, STRATEGIES[kernel.config.strategy]

    def _rewritten(self, kernel: Kernel) -> Mapping[str, tuple[str, str]]:
        traced = self._trace_of(kernel).traced
        try:
            return _rewriting(traced, kernel.target.name) if kernel.target.is_cuda else {}
        except Exception as error:
            raise KernelError(f"lower {kernel}", str(error).strip()) from None


@functools.cache
def _rewriting(traced: Traced, target: str) -> Mapping[str, tuple[str, str]]:
    with running_users_code():
        return callback.rewriting(traced.bare, traced.pass_configs, target)


def _op(entry: JitEntry, signature: Signature, traces: _Traces) -> JitOp:
    @functools.cache
    def configs(family: Key, target: Target) -> list[Config]:
        if family.options not in entry.variants:
            return []
        strategies = list(STRATEGIES) if target.has_pdl else ["plain"]
        return [Config(strategy, knobs) for strategy in strategies for knobs in traces.configs(family.options)]

    return JitOp(
        name=entry.name,
        summary=signature.summary,
        plugin=JIT_ENTRY,
        dims=signature.dims,
        dtypes=tuple(dict.fromkeys(form.dtype for form in signature.forms)),
        inputs=signature.inputs,
        mutates=signature.mutates,
        outputs=signature.outputs,
        tensors=lambda dtype, options: {},
        strategies=tuple(STRATEGIES),
        configs=configs,
        flops=lambda key: 0,
        entry=entry,
        declared=signature,
        traces=traces,
    )


@functools.cache
def _in_worker(entry: JitEntry, signature: Signature) -> JitOp:
    return _op(entry, signature, _Traces(entry))


def load_entry(entry: JitEntry) -> JitOp:
    """This runs the function's module, and traces each variant's first config. It raises SpecError."""
    traces = _Traces(entry)
    signature = make_signature(entry, {variant: traces.first(variant).shape for variant in entry.variants})
    for place in filter(None, (entry.reference, entry.inputs)):
        if not callable(find(place, entry.folder)):
            raise SpecError(f"{place} is not a function")
    return _op(entry, signature, traces)
