"""Running every kernel of a built library against its reference. This needs no compiler."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from kernelforge.errors import CacheError, KernelForgeError
from kernelforge.frontend.checks import WrongResultError
from kernelforge.frontend.declaration import Op
from kernelforge.frontend.loader import FOLDER, JIT_ENTRY, describe_plugin, op_behind
from kernelforge.frontend.reference import Scalars
from kernelforge.keys import Key, Variant
from kernelforge.runtime.native import Native, map_library
from kernelforge.store import host
from kernelforge.store.release import Library
from kernelforge.tuner.case import Case
from kernelforge.tuner.check import memory_needed
from kernelforge.tuner.device import Device
from kernelforge.tuner.expected import scalars_to_check
from kernelforge.tuner.pinned import native_caller

#: The bytes and FLOPs that a case may take beyond those of its smallest key.
_BUDGETS = {"cuda": (4 << 30, 1 << 39), "cpu": (1 << 26, 1 << 28)}


class Accepted(NamedTuple):
    #: How many of the library's kernels ran, and how many took none of the tensors that they were offered.
    kernels: int
    unreached: int
    #: The largest error, as a share of the tolerance.
    error: float
    failures: list[str]


class _RefusedError(Exception):
    """The kernel does not take such tensors, and a call would go on to the next one."""


def _affordable(op: Op, key: Key, device: Device) -> Key:
    """The key, with its ranged sizes halved until it is quick to check. A kernel takes any of those sizes."""
    multiples = {dim.name: dim.multiple for dim in op.dims if dim.ranged}
    least = key.resized(**multiples)
    most_bytes, most_flops = _BUDGETS[device.torch.type]
    while (
        memory_needed(op, key) - memory_needed(op, least) > most_bytes or op.flops(key) - op.flops(least) > most_flops
    ):
        steps = {name: key.size(name) // multiple for name, multiple in multiples.items()}
        largest = max(steps, key=steps.__getitem__)
        key = key.resized(**{largest: steps[largest] // 2 * multiples[largest]})
    return key


def _routes(library: Library) -> Iterator[tuple[Variant, Sequence[int]]]:
    buckets = (
        item.variant.with_spans(bucket.spans)._replace(options=form.options)
        for item in library.served
        for bucket in item.buckets
        for form in library.signature.expand(item.variant.lowest)
    )
    return zip(buckets, library.routes, strict=True)


def _launch(
    op: Op,
    native: Native,
    case: Case,
    kernel: int | None,
    inputs: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
) -> None:
    call = native_caller(op, native, case.key, kernel, scalars=case.scalars, workspace=case.workspace)
    failure = call(*inputs, *outputs)
    if failure and kernel is not None and failure.startswith("layout"):
        raise _RefusedError
    if failure:
        raise WrongResultError(f"it did not run: {failure}")


class _Verification:
    """What the kernels of one library have done so far."""

    def __init__(self, op: Op, native: Native, device: Device) -> None:
        self._op, self._native, self._device = op, native, device
        self.ran: set[int] = set()
        self.worst, self.failures = 0.0, list[str]()

    def check(self, key: Key, scalars: Scalars, kernels: Sequence[int | None]) -> None:
        """None stands for the kernel that dispatch picks."""
        op = self._op
        case = Case(op, key, self._device.torch, scalars)
        for kernel in kernels:
            try:
                self.worst = max(self.worst, case.check(functools.partial(_launch, op, self._native, case, kernel)))
            except _RefusedError:
                continue
            except WrongResultError as wrong:
                which = "" if kernel is None else f", kernel {kernel}"
                self.failures.append(f"{op.name} {case}{which}: {wrong}")
            if kernel is not None:
                self.ran.add(kernel)


def accept(
    library: Library, binary: bytes, plugins: Sequence[Op], device: Device, advance: Callable[[], None]
) -> Accepted:
    """At both ends of each bucket, check the call as it is dispatched, and each kernel that has not yet run there."""
    op = op_behind(library.op, library.plugin, plugins)
    if library.plugin and (op is None or not op.signature.has_call_of(library.signature)):
        advice = {FOLDER: "name that folder with --plugin", JIT_ENTRY: "name its spec"}.get(
            library.plugin, "install that package"
        )
        why = f"its reference is {describe_plugin(library.plugin)}; {advice}, as it was for the build"
        return Accepted(0, 0, 0, [f"cannot check {library.op}: {why}"])
    if op is None or op.signature.tensors != library.signature.tensors:
        raise CacheError(f"cannot check {library.filename}: this kernelforge has no reference for its {library.op}")
    if problem := host.misfit(library):
        raise CacheError(problem)
    native = map_library(library.filename, binary)
    if failure := native.preload(device.torch.index or 0):
        raise CacheError(f"{library.filename} cannot run here: {failure.partition(' ')[2]}")

    done = _Verification(op, native, device)
    for bucket, route in _routes(library):
        untried = [kernel for kernel in route if kernel not in done.ran]
        for key in {_affordable(op, end, device) for end in (bucket.lowest, bucket.highest)}:
            is_inside = all(span.holds(key.size(name)) for name, span in bucket.dims)
            try:
                with device.measuring(op, key):
                    for scalars in scalars_to_check(op, key):
                        done.check(key, scalars, [None, *untried] if is_inside else untried)
            except torch.AcceleratorError as fault:
                # After a fault, nothing more runs in this process.
                raise KernelForgeError(f"{op.name} {key} faulted: {str(fault).splitlines()[0]}") from None
        advance()
    unreached = {kernel for route in library.routes for kernel in route} - done.ran
    return Accepted(len(done.ran), len(unreached), done.worst, done.failures)
