"""Serving a missed call with the op's torch reference."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from kernelforge.errors import KernelForgeError
from kernelforge.signature import Signature
from kernelforge.store.release import Library

if TYPE_CHECKING:
    from kernelforge.frontend.reference import Reference

NO_REFERENCE = "a release holds neither the function nor the reference of a jit entry"


class NoFallbackError(Exception):
    """Says why the reference cannot serve a call."""


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def find_reference(signature: Signature, libraries: Iterable[Library], device: torch.device) -> "Reference":
    """That of the op that the libraries were built from, and never that of another of its name."""
    if signature.function:
        raise NoFallbackError(NO_REFERENCE)
    library = next(iter(libraries), None)
    lack = f"this kernelforge has no reference for {signature.op}"
    try:
        from kernelforge.frontend.loader import available_ops, op_behind

        op = op_behind(signature.op, library.plugin) if library else available_ops().get(signature.op)
        if op is None or op.signature.tensors != signature.tensors:
            raise NoFallbackError(lack + ", whose plugin is not installed" * bool(library and library.plugin))
        reference = op.reference()
    except (ImportError, KernelForgeError) as error:
        raise NoFallbackError(f"{lack}: {error}") from None
    if reference.synchronises and is_capturing(device):
        raise NoFallbackError("its reference waits for the GPU, which a CUDA graph cannot capture")
    return reference


def run_reference(
    reference: "Reference", signature: Signature, arguments: Mapping[str, Any], outputs: Sequence[torch.Tensor]
) -> None:
    """Fill the outputs that a kernel would have, so that a result's strides never depend on what served it."""
    writes_out = signature.takes_out and reference.takes_out
    keywords = {name: value for name, value in arguments.items() if name != "out"}
    keywords |= {"out": outputs[0]} if writes_out else {}
    for name in signature.out_may_be:
        # Unlike a kernel, torch refuses an alias that differs in the stride of an axis of size 1.
        given = keywords[name]
        if given is not None and given is not outputs[0] and given.data_ptr() == outputs[0].data_ptr():
            keywords[name] = given.clone()
    positional = [keywords.pop(name) for name in signature.positional]
    with torch.autocast(arguments[signature.inputs[0]].device.type, enabled=False):
        results = reference.compute(*positional, **keywords)
    if outputs and not writes_out:
        for output, result in zip(outputs, [results] if len(outputs) == 1 else results, strict=True):
            output.copy_(result)
