"""Running a chosen config: the same machine code as a release has, through the same launcher."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import torch

from kernelforge.compiler.buckets import plan_trials
from kernelforge.compiler.build import Builder
from kernelforge.errors import LaunchError
from kernelforge.frontend.declaration import Kernel, Op
from kernelforge.keys import Key
from kernelforge.runtime.native import PDL, Native, map_library, pinned, selecting
from kernelforge.targets import Target

#: Takes an op's inputs and its outputs.
Launch = Callable[[Sequence[torch.Tensor], Sequence[torch.Tensor]], None]
#: Takes a count of bytes, and gives a uint8 tensor of that many.
Workspace = Callable[[int], torch.Tensor]
_NO_SCALARS: Mapping[str, object] = MappingProxyType({})


class Trials(NamedTuple):
    """A library whose kernels are run by their index. With None for an index, its own routes pick the kernel."""

    op: Op
    native: Native
    indices: Mapping[Kernel, int | None]

    @staticmethod
    def of(op: Op, binary: bytes, kernels: Iterable[Kernel]) -> "Trials":
        """Map a library that was planned by `plan_trials`."""
        indices = {kernel: index for index, kernel in enumerate(sorted(set(kernels)))}
        return Trials(op, map_library(f"{op.name}-trials", binary), indices)

    def launcher(
        self,
        kernel: Kernel,
        *,
        pdl: bool = True,
        scalars: Mapping[str, object] = _NO_SCALARS,
        workspace: Workspace | None = None,
    ) -> Launch:
        index = self.indices[kernel]
        call = native_caller(self.op, self.native, kernel.family, index, pdl=pdl, scalars=scalars, workspace=workspace)

        def launch(inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
            if failure := call(*inputs, *outputs):
                raise LaunchError(f"{kernel} did not run: {failure}")

        return launch


def native_caller(
    op: Op,
    native: Native,
    key: Key,
    kernel: int | None,
    *,
    pdl: bool = True,
    scalars: Mapping[str, object] = _NO_SCALARS,
    workspace: Workspace | None = None,
) -> Callable[..., str | None]:
    """Takes the inputs and outputs, and returns the library's answer. With no kernel's index, the library picks one.

    `scalars` take the place of the defaults. Without `workspace`, the library allocates its own.
    """
    signature = op.signature
    mode = selecting(signature.selector(key.options))
    if kernel is not None:
        mode |= pinned(kernel)
    if pdl:
        mode |= PDL
    values = {**signature.scalar_defaults, **scalars}
    numbers = [*map(values.get, signature.scalars), *map(key.size, signature.sizes)]
    if workspace is None:
        return lambda *tensors: native.call(mode, *tensors, *numbers)
    return lambda *tensors: native.call_with_workspace(workspace, mode, *tensors, *numbers)


def build_trials(builder: Builder, target: Target, kernels: Mapping[Op, Iterable[Kernel]]) -> dict[Op, Trials]:
    plans = [plan_trials(op, target, group) for op, group in kernels.items()]
    binaries = builder.link(plans)
    return {
        plan.op: Trials.of(plan.op, binary, plan.kernel_indices()) for plan, binary in zip(plans, binaries, strict=True)
    }
