"""One call's tensors, and the runs that a kernel must pass on them."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from kernelforge.frontend.checks import WrongResultError
from kernelforge.frontend.declaration import Op
from kernelforge.frontend.number_formats import PACKED_FP4, bits, copy_of
from kernelforge.frontend.reference import Scalars
from kernelforge.keys import Key
from kernelforge.tuner.expected import Tensors, prepare, scalars_to_check
from kernelforge.tuner.guards import Guarded, PoisonedWorkspace, repeated
from kernelforge.tuner.pinned import Launch

#: The bytes that fill a workspace, run by run. As floats and as integers they are 0, then NaN or -1, then very large,
#: then very negative: a maximum or a minimum passes over a NaN.
_POISONS = 0x00, 0xFF, 0x7B, 0xFB
#: How often a failure must come and go with a suspected cause before that is named.
_CONFIRMATIONS = 3


class StrayWriteError(WrongResultError):
    """The kernel may also have written further away, so its process is not to be trusted."""


class _Start(NamedTuple):
    """What a run finds in the memory that it must write before it reads."""

    second_fill: bool = False
    poison: int = 0


def _fill(output: torch.Tensor, second: bool) -> int:
    """The bits that an output starts with. The first are NaN, where the dtype has one.

    Any value of the other dtypes may be right, so it takes both fills to show that an element was not written.
    """
    if second:
        return repeated(0x5A, output)
    if output.dtype in (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz):
        return repeated(0x80, output)
    return repeated(0xFF if output.is_floating_point() and output.dtype != PACKED_FP4 else 0xA5, output)


class Case:
    """The launch that it checks must pass `scalars`, and take any workspace from `workspace`."""

    def __init__(self, op: Op, key: Key, device: torch.device, scalars: Scalars | None = None) -> None:
        self._signature, self.key = op.signature, key
        self.scalars = scalars_to_check(op, key)[0] if scalars is None else scalars
        self.workspace = PoisonedWorkspace(device)
        tensors, self._expected = prepare(op, key, device, self.scalars)
        self._guarded = {name: Guarded(each, is_written=name in op.signature.results) for name, each in tensors.items()}
        self._has_workspace = False

    def __str__(self) -> str:
        """The key and scalars. During a run it also has any poison, which may be what makes a kernel fault or hang."""
        details = [f"{name}={value}" for name, value in self.scalars.items()]
        if self._has_workspace and self.workspace.poison:
            details.append(f"a workspace full of 0x{self.workspace.poison:02X} bytes")
        return f"{self.key} with {', '.join(details)}" if details else str(self.key)

    def check(self, launch: Launch, repeats: int = 2) -> float:
        """The largest error, as a share of the tolerance. Each repeat starts from the same inputs."""
        self._has_workspace = False
        try:
            first = self._run(launch, _Start())
            self._restore()
            error = self._judge_first(launch, first)
            if self._has_workspace:
                repeats = max(repeats, len(_POISONS) - 1)
            for run in range(1, repeats + 1):
                error = max(error, self._repeat(launch, first, run))
        finally:
            self.workspace.poison = 0
            self._restore()
        return error

    def _run(self, launch: Launch, start: _Start) -> Tensors:
        """Returns copies of the results."""
        signature = self._signature
        inputs = [self._guarded[name].tensor for name in signature.inputs]
        outputs = [self._guarded[name].tensor for name in signature.outputs]
        for name in signature.mutates:
            self._guarded[name].reset()
        for output in outputs:
            bits(output).fill_(_fill(output, start.second_fill))
        self.workspace.poison = start.poison
        try:
            launch(inputs, outputs)
        finally:
            self._has_workspace |= self.workspace.is_in_use
            stray_bytes = self.workspace.take_back()
        if stray_bytes:
            raise StrayWriteError(f"it wrote {stray_bytes:,} bytes outside its workspace")
        return {name: copy_of(self._guarded[name].tensor) for name in signature.results}

    def _judge(self, got: Tensors) -> float:
        return self._expected.judge({name: self._guarded[name].initial for name in self._signature.inputs}, got)

    def _judge_first(self, launch: Launch, first: Tensors) -> float:
        try:
            return self._judge(first)
        except WrongResultError as wrong:
            if self._has_workspace and self._depends_on(launch, _Start(poison=_POISONS[1]), self._judge):
                raise _reads_workspace(0, wrong) from None
            raise

    def _repeat(self, launch: Launch, first: Tensors, run: int) -> float:
        """Run again from another start. The first run has the number 0."""

        def judge(got: Tensors) -> float:
            differing = [name for name in got if not torch.equal(bits(got[name]), bits(first[name]))]
            for name in differing:
                if name not in self._expected.varying:
                    count = int((bits(got[name]) != bits(first[name])).count_nonzero())
                    raise WrongResultError(
                        f"run {run + 1} differs from the first in {count:,} of {got[name].numel():,} elements of {name}"
                    )
            try:
                return self._judge(got) if differing else 0.0
            except WrongResultError as wrong:
                raise WrongResultError(f"in run {run + 1}, {wrong}") from None

        start = _Start(second_fill=run % 2 == 1, poison=_POISONS[run % len(_POISONS)])
        got = self._run(launch, start)
        if run == 1:
            self._check_written(first, got)
        try:
            return judge(got)
        except WrongResultError as wrong:
            if self._has_workspace and start.poison and self._depends_on(launch, _Start(poison=start.poison), judge):
                raise _reads_workspace(start.poison, wrong) from None
            if start.second_fill and self._depends_on(launch, _Start(second_fill=True), judge):
                raise WrongResultError(f"it depends on what its outputs held before the call: {wrong}") from None
            raise WrongResultError(f"it varies between runs: {wrong}") from None

    def _check_written(self, first: Tensors, second: Tensors) -> None:
        for name in self._signature.outputs:
            one, other = first[name], second[name]
            kept = (bits(one) == _fill(one, second=False)) & (bits(other) == _fill(other, second=True))
            if count := int(kept.count_nonzero()):
                raise WrongResultError(f"it left {count:,} of {one.numel():,} elements of {name} unwritten")

    def _depends_on(self, launch: Launch, suspect: _Start, judge: Callable[[Tensors], float]) -> bool:
        """Whether runs from the first start all fare alike, and those from the suspected one all fare otherwise."""

        def complaint(start: _Start) -> str | None:
            got = self._run(launch, start)
            try:
                judge(got)
            except WrongResultError as wrong:
                return str(wrong)
            return None

        usual = complaint(_Start())
        return all(complaint(suspect) != usual and complaint(_Start()) == usual for _ in range(_CONFIRMATIONS))

    def _restore(self) -> None:
        results = self._signature.results
        for name in results:
            self._guarded[name].reset()
        changed = {name: each.repair() for name, each in self._guarded.items()}
        for name, count in changed.items():
            if count:
                where = f"outside {name}" if name in results else f"in or around the input {name}"
                raise StrayWriteError(f"it wrote {count:,} bytes {where}")


def _reads_workspace(poison: int, wrong: WrongResultError) -> WrongResultError:
    return WrongResultError(
        "it reads workspace that it has not written, which a call finds neither zeroed nor as an earlier call left it:"
        f" with 0x{poison:02X} in every byte, {wrong}"
    )
