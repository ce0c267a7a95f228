"""One key's tensors, and the checks that a kernel must pass on them."""

import contextlib
from collections.abc import Iterator

import torch

from kernelforge.errors import BuildError, describe_error
from kernelforge.frontend.declaration import Op
from kernelforge.frontend.reference import Inputs
from kernelforge.keys import Key
from kernelforge.runtime.arguments import allocate, bind
from kernelforge.tuner.check import WrongResultError, compare, in_float64
from kernelforge.tuner.guards import Guarded, bits
from kernelforge.tuner.pinned import Launch

#: An integer has no NaN. No reference is likely to give this.
_UNWRITTEN = -0x5A5A5A5B


class StrayWriteError(WrongResultError):
    """The kernel may also have written further away, so its process is not to be trusted."""


@contextlib.contextmanager
def _in_reference(op: Op, key: Key) -> Iterator[None]:
    try:
        yield
    except (BuildError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise BuildError(f"the reference of {op.name} fails at {key}: {describe_error(error, op.package)}") from None


def _inputs_at(op: Op, key: Key, device: torch.device) -> Inputs:
    inputs = op.reference().inputs(key, torch.Generator(device).manual_seed(0))
    if not (
        isinstance(inputs, tuple | list)
        and [isinstance(each, torch.Tensor) for each in inputs] == [True] * len(op.inputs)
    ):
        raise ValueError(f"its inputs must be a tuple of the tensors {', '.join(op.inputs)}")
    if op.plugin:
        found = bind(op.signature, dict(zip(op.inputs, inputs, strict=True)) | op.signature.settings(key))
        if key not in found or inputs[0].device.type != device.type:
            raise ValueError(f"its inputs are for {found[0]} on {inputs[0].device}, and {device.type} is wanted")
    return tuple(inputs)


class Case:
    def __init__(self, op: Op, key: Key, device: torch.device) -> None:
        self._op, signature = op, op.signature
        with _in_reference(op, key):
            inputs, self._slack = _inputs_at(op, key, device), op.reference().slack(key)
            self._wanted = in_float64(op, inputs, **signature.settings(key))
            # Outputs start as NaN, so that an element which is never written cannot pass.
            outputs = allocate(signature, key, inputs)
            outputs = [each.fill_(torch.nan if each.is_floating_point() else _UNWRITTEN) for each in outputs]
            named = dict(zip(signature.tensors, (*inputs, *outputs), strict=True))
            shapes = [list(named[name].shape) for name in signature.results]
            if (found := [list(each.shape) for each in self._wanted]) != shapes:
                raise ValueError(
                    f"its results have the shapes {found}, and {', '.join(signature.results)} have {shapes}"
                )
        self._guarded = {name: Guarded(each, is_written=name in signature.results) for name, each in named.items()}
        self._results = {name: self._guarded[name] for name in signature.results}

    def check(self, launch: Launch, repeats: int = 2) -> float:
        """The largest error, as a share of the tolerance. Repeats must give the same bits, from the same inputs."""
        tensors, count = [each.tensor for each in self._guarded.values()], len(self._op.inputs)
        try:
            launch(tensors[:count], tensors[count:])
            first = {name: each.tensor.clone() for name, each in self._results.items()}
            self._restore()
            error = max(compare(*got, want, self._slack) for got, want in zip(first.items(), self._wanted, strict=True))
            for run in range(repeats):
                launch(tensors[:count], tensors[count:])
                for name, each in self._results.items():
                    if not torch.equal(bits(each.tensor), bits(first[name])):
                        differing = int((bits(each.tensor) != bits(first[name])).count_nonzero())
                        raise WrongResultError(
                            f"it varies between runs: run {run + 2} differs from the first in {differing:,} of"
                            f" {each.tensor.numel():,} elements of {name}"
                        )
                    each.reset()
        finally:
            self._restore()
        return error

    def _restore(self) -> None:
        for each in self._results.values():
            each.reset()
        changed = {name: each.repair() for name, each in self._guarded.items()}
        for name, count in changed.items():
            if count:
                where = f"outside {name}" if name in self._results else f"in or around the input {name}"
                raise StrayWriteError(f"it wrote {count:,} bytes {where}")
