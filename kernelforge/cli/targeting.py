"""Which targets a command means."""

from collections.abc import Sequence

from kernelforge.cli.output import Terminal
from kernelforge.compiler.gpu import Gpu
from kernelforge.errors import BuildError
from kernelforge.spec import Spec
from kernelforge.targets import CPU, TARGETS, Target, best_target


def spec_targets(
    specs: Sequence[Spec], named: Sequence[Target], gpu: Gpu | None, doing: str
) -> list[tuple[Spec, Target]]:
    """Each spec with the named targets, else its own, else that of the GPU present, else cpu."""
    default = [] if named or all(spec.targets for spec in specs) else [_default_target(gpu, doing)]
    return [
        (spec, target)
        for spec in specs
        for target in dict.fromkeys(named or [TARGETS[name] for name in spec.targets] or default)
    ]


def _default_target(gpu: Gpu | None, doing: str) -> Target:
    if gpu and (target := best_target(gpu.capability)):
        return target
    why = f"no target runs on this GPU ({gpu.model})" if gpu else "no GPU found"
    Terminal().notice(f"{why}, so {doing} for cpu; name a GPU's target with --target, such as --target sm_90a")
    return CPU


def preferred_models(named: str | None, gpu: Gpu | None) -> list[str]:
    """The GPU models whose tuning records a build takes first."""
    return [model for model in (named, gpu and gpu.model) if model]


def measured_target(specs: Sequence[Spec], named: Target | None) -> Target | None:
    """The named target, else the specs' only one. None leaves it to the device."""
    stated = {name for spec in specs for name in spec.targets or TARGETS}
    return named or (TARGETS[stated.pop()] if len(stated) == 1 else None)


def measurable(specs: Sequence[Spec], target: Target) -> list[Spec]:
    specs = [spec.on(target, Terminal()) for spec in specs]
    if not any(spec.requests for spec in specs):
        raise BuildError(f"there is nothing to measure on {target.name}")
    return specs
