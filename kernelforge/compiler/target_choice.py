"""Which targets a command means, and which GPU models' tuning records it prefers."""

from collections.abc import Sequence

from kernelforge.compiler.gpu import Gpu
from kernelforge.errors import BuildError, printable
from kernelforge.progress import Progress
from kernelforge.spec import Spec
from kernelforge.targets import CPU, TARGETS, Target, best_target


def spec_targets(
    specs: Sequence[Spec], named: Sequence[Target], gpu: Gpu | None, doing: str, progress: Progress
) -> list[tuple[Spec, Target]]:
    """Each spec with the named targets, else its own, else that of the GPU present, else cpu."""
    default = []
    if not named and not all(spec.targets for spec in specs):
        default.append(_default_target(gpu, doing, progress))
    return [
        (spec, target)
        for spec in specs
        for target in dict.fromkeys(named or [TARGETS[name] for name in spec.targets] or default)
    ]


def _default_target(gpu: Gpu | None, doing: str, progress: Progress) -> Target:
    if gpu and (target := best_target(gpu.capability)):
        return target
    why = f"no target runs on this GPU ({gpu.model})" if gpu else "no GPU found"
    progress.notice(f"{why}, so {doing} for cpu; name a GPU's target with --target, such as --target sm_90a")
    return CPU


def preferred_models(named: str | None, gpu: Gpu | None) -> list[str]:
    """The GPU models whose tuning records a build takes first."""
    models = [named] if named else []
    if gpu:
        models.append(gpu.model)
    return models


def measured_target(specs: Sequence[Spec], named: Target | None) -> Target | None:
    """The named target, else the specs' only one. None leaves it to the device."""
    if named:
        return named
    stated = {name for spec in specs for name in spec.targets or TARGETS}
    return TARGETS[stated.pop()] if len(stated) == 1 else None


def measurable(specs: Sequence[Spec], target: Target, progress: Progress) -> list[Spec]:
    """The specs, without the variants that have no kernels for a target."""
    specs = [spec.on(target, progress) for spec in specs]
    for spec in (spec for spec in specs if spec.recording):
        progress.notice(f"{printable(spec.path)} is a recording, which has no inputs and no configs to measure")
    if not any(spec.requests for spec in specs):
        raise BuildError(f"there is nothing to measure on {target.name}")
    return specs
