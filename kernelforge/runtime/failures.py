"""What follows from each way that a call can fail. A server imports this only once one has."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from kernelforge.errors import ArgumentError, CacheError, KernelForgeError, KernelMissError
from kernelforge.runtime.arguments import bind
from kernelforge.runtime.dispatch import Dispatcher
from kernelforge.runtime.misses.fallback import NoFallbackError, find_reference, run_reference
from kernelforge.runtime.misses.log import MissedKey
from kernelforge.runtime.misses.messages import describe_fallback, describe_miss, describe_refusal
from kernelforge.runtime.overlap import find_overlap
from kernelforge.targets import TARGETS


class _Unserved(NamedTuple):
    """A valid call that no kernel took."""

    key: MissedKey
    #: Where a kernel was built for the key, the error that says why that does not do.
    refusal: KernelForgeError | None = None


class Failures:
    """Those of one op of a loaded release."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self.signature = dispatcher, dispatcher.signature
        self._libraries, self._misses = dispatcher.libraries, dispatcher.misses

    def blame(self, arguments: Mapping[str, Any]) -> None:
        """A call raised. If an argument is the cause, say so in place of that exception."""
        try:
            bind(self.signature, arguments)
        except ArgumentError as error:
            raise error from None

    def fail(self, failure: str, arguments: Mapping[str, Any], outputs: Sequence[torch.Tensor]) -> None:
        """Raise the exception for a library's answer. It returns only for an empty result, which needs no kernel."""
        if unserved := self._diagnose(failure, arguments, outputs):
            raise unserved.refusal or KernelMissError(describe_miss(self.signature, unserved.key, self._libraries))

    def recover(self, failure: str, arguments: Mapping[str, Any], outputs: Sequence[torch.Tensor]) -> None:
        """As `fail`, but a miss is recorded, and where the release falls back, torch fills the outputs."""
        if not (unserved := self._diagnose(failure, arguments, outputs)):
            return
        (missed, refusal), signature, libraries = unserved, self.signature, self._libraries
        # No spec mends a layout, so that is not a miss.
        is_miss = refusal is None or isinstance(refusal, KernelMissError)
        counted = self._misses.record(missed, signature.first_ranged) if is_miss else None
        if not self._misses.fallback:
            raise refusal or KernelMissError(describe_miss(signature, missed, libraries))
        try:
            reference = find_reference(signature, libraries.values(), arguments[signature.inputs[0]].device)
        except NoFallbackError as reason:
            note = f"no fallback: {reason}"
            if refusal:
                raise type(refusal)(f"{refusal}; {note}") from None
            raise KernelMissError(describe_miss(signature, missed, libraries, note)) from None
        if refusal:
            self._misses.warn_of_refusal((signature.op, failure), f"torch serves a call that failed with: {refusal}")
        else:
            self._misses.warn_of_fallback(counted, lambda: describe_fallback(signature, missed, libraries))
        run_reference(reference, signature, arguments, outputs)

    def _diagnose(
        self, failure: str, arguments: Mapping[str, Any], outputs: Sequence[torch.Tensor]
    ) -> _Unserved | None:
        """What a valid call lacks, or None for an empty result. Any other failure is raised."""
        signature = self.signature
        key, tensors = bind(signature, arguments)[0], [*(arguments[name] for name in signature.inputs), *outputs]
        names = [*signature.inputs, *(signature.outputs if arguments.get("out") is None else ["out"])]
        device, (kind, _, details) = tensors[0].device, failure.partition(" ")
        if kind not in ("invalid", "overlap", "miss", "layout", "unavailable", "outdated"):
            raise self._dispatcher.device_error(failure)
        library = self._dispatcher.library(device)
        if kind == "invalid":
            # An older library of a built-in op may take fewer forms than another target's.
            bind(library.signature if library else signature, arguments)
            raise ArgumentError(f"{signature.op}: {names[int(details)] if details else 'an argument'} cannot be passed")
        if kind == "overlap":
            raise self._overlap_error(*(names[int(index)] for index in details.split()))
        # Only a library's miss is sure to come after its check of overlap.
        is_checked = signature.function is None and not (library and kind == "miss")
        if is_checked and (places := find_overlap(signature, tensors)):
            raise self._overlap_error(*(names[place] for place in places))
        mutated = [arguments[name] for name in signature.mutates if arguments[name] is not None]
        written = [*outputs, *mutated] if signature.function else outputs or mutated
        if not any(tensor.numel() for tensor in written):
            return None

        target = library.target if library else self._dispatcher.target(device)
        missed = MissedKey(key.op, key.dtype, signature.stated(key.options), key.dims, target)
        if kind == "layout":
            index, _, need = details.partition(" ")
            named = dict(zip(names, tensors, strict=True))
            return _Unserved(missed, ArgumentError(describe_refusal(signature.op, named, names[int(index)], need)))
        if kind == "unavailable":
            own = (self._dispatcher.own_target(device) or TARGETS[target]).name
            text = f"{missed} cannot run on {device}: {details}; run `kernelforge build --target {own}`"
            return _Unserved(missed._replace(target=own), KernelMissError(text))
        if kind == "outdated":
            text = f"{signature.op}: its library is from an earlier kernelforge, and {details}"
            return _Unserved(missed, CacheError(f"{text}; run `kernelforge build` again"))
        return _Unserved(missed)

    def _overlap_error(self, output: str, other: str) -> ArgumentError:
        op, aliases = self.signature.op, self.signature.out_may_be
        if output == other:
            return ArgumentError(f"{op}: the elements of {output} may share memory with one another")
        allowed = f"; it may be exactly {' or '.join(aliases)}" if aliases else ""
        return ArgumentError(f"{op}: {output} overlaps {other} in memory{allowed}")
