"""What the configs of a `jit` entry are checked against, and on which tensors."""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelforge.errors import BuildError, printable
from kernelforge.frontend.checks import Call, WrongResultError, describe_wrong, within
from kernelforge.frontend.jit.entry import JitEntry
from kernelforge.frontend.jit.function import compiled_by_tilelang, value_of
from kernelforge.frontend.jit.importing import describe, find
from kernelforge.frontend.number_formats import PACKED_FP4, as_float64, bits
from kernelforge.frontend.reference import Inputs, Peer, Reference, Scalars, Workload, normal
from kernelforge.keys import Json, Key, Options
from kernelforge.signature import DTYPES, Signature
from kernelforge.signature.call import VARIANT, label
from kernelforge.signature.expressions import evaluate

#: What a result may be off by beyond its dtype's rounding, as a share of its size and of the root mean square. The
#: first is for kernels that multiply matrices or hold floats of under 32 bits, and so may round their terms.
_NARROW_SLACK, _SLACK = 2e-2, 1e-4


class JitReference:
    """`first` gives the trace of a variant's first config."""

    def __init__(self, entry: JitEntry, signature: Signature, first: Callable[[Options], Any]) -> None:
        self._entry, self._signature, self._first = entry, signature, first
        self._found = functools.cache(self._find)
        self._forms = {label(form.options): form for form in signature.forms}
        self._passed = signature.positional[: len(signature.inputs) + len(signature.scalars)]

    def as_reference(self) -> Reference:
        return Reference(
            compute=self._compute,
            inputs=self._inputs,
            peers=(Peer("TileLang's JIT", "tilelang", lambda: self._by_tilelang),),
            workloads={"inputs": self._workload} if self._entry.inputs else {},
            # There is no telling.
            synchronises=True,
            checks=dict.fromkeys(self._signature.results, self._check),
            varies=True,
            scalars=functools.cache(self._scalars),
        )

    def _run(self, place: str, *arguments: Any, **offered: Any) -> Any:
        """It gets those of the keywords that it names."""
        function, wanted = self._found(place, len(arguments), tuple(offered))
        try:
            return function(*arguments, **{name: offered[name] for name in wanted})
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except Exception as error:
            raise BuildError(f"{printable(place)} fails: {describe(error)}") from None

    def _find(self, place: str, positional: int, offered: tuple[str, ...]) -> tuple[Callable[..., Any], list[str]]:
        function = find(place, self._entry.folder)
        try:
            named = list(inspect.signature(function).parameters.values())[positional:]
        except ValueError:
            # torch's own functions do not say.
            return function, []
        takes_any = any(each.kind == each.VAR_KEYWORD for each in named)
        return function, [name for name in offered if takes_any or name in [each.name for each in named]]

    def _by_tilelang(self, *arguments: Any, **keywords: str) -> Any:
        traced = self._first(self._forms[keywords[VARIANT]].options).traced
        device = arguments[self._passed.index(self._signature.inputs[0])].device
        return compiled_by_tilelang(traced, device.type)(*arguments[: len(self._passed)])

    def _compute(self, *arguments: Any, **keywords: str) -> Any:
        """The tuner widens floats, and such a function expects its own dtypes."""
        form, given = self._forms[keywords[VARIANT]], dict(zip(self._passed, arguments, strict=False))
        own = {
            name: given[name].to(getattr(torch, each.dtype))
            for name, each in zip(self._signature.inputs, form.tensors, strict=False)
        }
        passed = (given | own).values()
        if self._entry.reference:
            returned = self._run(self._entry.reference, *passed, **_values(form.options))
        else:
            returned = self._by_tilelang(*passed, **keywords)
        for name in self._signature.mutates:
            if own[name] is not given[name]:
                given[name].copy_(own[name])
        return returned if self._signature.outputs else None

    def _arguments(self, key: Key, generator: torch.Generator) -> Json:
        """A call's tensors and scalars, by name."""
        if not self._entry.inputs:
            return self._made_up(key, generator)
        returned = self._run(self._entry.inputs, _values(key.options) | dict(key.dims), generator)
        returned = (returned,) if isinstance(returned, torch.Tensor) else returned
        if not isinstance(returned, tuple | list) or len(returned) != len(self._passed):
            raise BuildError(
                f"{printable(self._entry.inputs)} must return a call's arguments: {', '.join(self._passed)}"
            )
        return dict(zip(self._passed, returned, strict=True))

    def _made_up(self, key: Key, generator: torch.Generator) -> Json:
        signature, sizes, trace = self._signature, dict(key.dims), self._first(key.options)
        assert signature.function
        interface, accesses = trace.shape

        def lack(reason: str) -> BuildError:
            return BuildError(f"{key.op} {reason}, so measuring it needs an `inputs` function in its entry")

        made: Json = {}
        for name, place in zip(signature.scalars, interface.scalars, strict=True):
            if (size := interface.parameters[place].name) not in sizes or size not in self._entry.dynamic:
                raise lack(f"takes the scalar {size}")
            made[name] = sizes[size]
        tensors = signature.form(key.dtype, key.options).tensors
        for name, place, tensor in zip(signature.inputs, interface.inputs, tensors, strict=False):
            if free := [size for size in tensor.names if size not in sizes]:
                raise lack(f"has no range for {free[0]} under `dynamic`")
            shape = tuple(evaluate(size, sizes) for size in tensor.sizes)
            if DTYPES[tensor.dtype].kind == "float":
                made[name] = normal(shape, tensor.dtype, generator)
            elif place in accesses.read:
                raise lack(f"reads the {tensor.dtype} tensor {name}")
            else:
                made[name] = torch.zeros(shape, dtype=getattr(torch, tensor.dtype), device=generator.device)
        return made

    def _inputs(self, key: Key, generator: torch.Generator) -> Inputs:
        arguments = self._arguments(key, generator)
        return tuple(arguments[name] for name in self._signature.inputs)

    def _workload(self, key: Key, generator: torch.Generator) -> Workload:
        first = self._inputs(key, generator)
        sets = itertools.chain([first], (self._inputs(key, generator) for _ in itertools.count()))
        return Workload(max(sum(tensor.nbytes for tensor in first), 1), sets)

    def _scalars(self, key: Key) -> Sequence[Scalars]:
        if not self._signature.scalars:
            return [{}]
        arguments = self._arguments(key, torch.Generator("cuda" if torch.cuda.is_available() else "cpu").manual_seed(0))
        return [{name: arguments[name] for name in self._signature.scalars}]

    def _check(self, got: torch.Tensor, want: torch.Tensor, call: Call) -> float:
        if not got.is_floating_point() or got.dtype == PACKED_FP4:
            if (wrong := bits(got) != bits(want.to(got.dtype))).any():
                raise WrongResultError(describe_wrong("", wrong, bits(got), bits(want.to(got.dtype))))
            return 0.0
        is_narrow = any(each.is_floating_point() and each.itemsize < 4 for each in (*call.inputs.values(), got))
        rounds_terms = is_narrow or self._first(call.key.options).shape.accesses.multiplies_matrices
        slack, limits = _NARROW_SLACK if rounds_terms else _SLACK, torch.finfo(got.dtype)
        ours, exact = as_float64(got), as_float64(want)
        both_nan = ours.isnan() & exact.isnan()
        size = float(exact.nan_to_num(0, 0, 0).square().mean().sqrt()) if exact.numel() else 0.0
        check = within(rtol=limits.eps + slack, atol=slack * size + limits.smallest_normal * limits.eps)
        share: float = check(ours.masked_fill(both_nan, 0), exact.masked_fill(both_nan, 0))
        return share


def _values(options: Options) -> Json:
    return {name: value_of(text) for name, text in options}
