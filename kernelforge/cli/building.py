"""The commands that publish a release: build and tune."""

import collections
import contextlib
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from kernelforge.cli import options
from kernelforge.cli.output import Terminal, count, origin, print_json, print_table
from kernelforge.compiler.build import Builder, Built
from kernelforge.compiler.choose import Chooser, names_model
from kernelforge.compiler.gpu import Gpu, present_gpu
from kernelforge.errors import printable, quote
from kernelforge.keys import Json
from kernelforge.ops import known_ops
from kernelforge.spec import Spec, find_specs
from kernelforge.store.cache import Cache
from kernelforge.targets import CPU, TARGETS, Target, best_target

if TYPE_CHECKING:
    from kernelforge.tuner.device import Device
    from kernelforge.tuner.search import Outcome

_DROPPED_SHOWN = 20


@click.command()
@options.specs
@click.option(
    "--target",
    "targets",
    type=options.target,
    multiple=True,
    help=f"Repeatable: {', '.join(TARGETS)}. Default: the spec's, else the GPU present, else cpu.",
)
@click.option("--gpu", metavar="MODEL", help="Prefer the tuning records of this GPU model, such as H100.")
@options.jobs
@options.common
def build(
    spec_names: Sequence[str], targets: Sequence[Target], gpu: str | None, jobs: int | None, cache: Cache, as_json: bool
) -> None:
    """Compile what is missing and publish a release.

    SPEC is a file, a folder or the name of a built-in spec. None means all the built-in ones.
    """
    specs, terminal, present = find_specs(spec_names), Terminal(), present_gpu()
    fallback = [] if targets or all(spec.targets for spec in specs) else [_default_target(present, terminal)]
    work = [
        (spec, target)
        for spec in specs
        for target in dict.fromkeys(targets or [TARGETS[name] for name in spec.targets] or fallback)
    ]
    models = [model for model in (gpu, present and present.model) if model]
    built = Builder(cache, models=models, jobs=jobs, progress=terminal).build(work)
    if gpu:
        choosers = [Chooser(cache, known_ops()[op], TARGETS[target], []) for op, target in built.planned]
        known = sorted({model for chooser in choosers for model in chooser.models})
        if not any(names_model(gpu, model) for model in known):
            terminal.notice(f"no tuning records for {quote(gpu)}; these ops have them for {', '.join(known) or 'none'}")
    if as_json:
        print_json(_build_json(built, cache))
    else:
        _print_build(built, cache)


@click.command()
@options.specs
@options.device_target
@click.option("--force", is_flag=True, help="Also measure the points that the cache has current records for.")
@options.jobs
@options.common
def tune(
    spec_names: Sequence[str], target: Target | None, force: bool, jobs: int | None, cache: Cache, as_json: bool
) -> None:
    """Check and time configs on this device, and build the winners."""
    specs, terminal = find_specs(spec_names), Terminal()
    with contextlib.redirect_stdout(sys.stderr):
        from kernelforge.tuner import search

        device = measuring_device(specs, target, terminal)
        builder = Builder(cache, models=[device.model], jobs=jobs, progress=terminal)
        outcomes = search.tune(builder, specs, device, force=force)
        built = builder.build([(spec, device.target) for spec in specs])
    for outcome in outcomes:
        for config, reason in outcome.rejected.items():
            terminal.notice(f"rejected {outcome.record.key.op} {config}: {reason}")
    if as_json:
        print_json({"device": device.model, "points": list(map(_outcome_json, outcomes)), **_build_json(built, cache)})
        return
    rows = [
        (record.key.op, record.key, best.config, f"{best.microseconds:,.2f}", f"{best.error:.2f}", len(rejected))
        for record, _, rejected in outcomes
        for best in record.timings[:1]
    ]
    print_table(f"Winners on {device.model}", ["op", "point", "config", "µs", "error/tolerance", "rejected"], rows, 3)
    if skipped := sum(not outcome.measured for outcome in outcomes):
        click.echo(f"{count(skipped, 'point')} already had current records; --force measures them again.\n")
    _print_build(built, cache)


def measuring_device(specs: Sequence[Spec], target: Target | None, terminal: Terminal) -> "Device":
    from kernelforge.tuner.device import find_device

    named = {name for spec in specs for name in spec.targets or TARGETS}
    target = target or (TARGETS[named.pop()] if len(named) == 1 else None)
    device = find_device(target)
    if target is None and device.target == CPU:
        terminal.notice("torch finds no GPU, so this measures the cpu target")
    return device


def _default_target(gpu: Gpu | None, terminal: Terminal) -> Target:
    if gpu and (target := best_target(gpu.capability)):
        return target
    why = f"no target runs on this GPU ({gpu.model})" if gpu else "no GPU found"
    terminal.notice(f"{why}, so building for cpu; name a GPU's target with --target, such as --target sm_90a")
    return CPU


def _origins(built: Built) -> dict[tuple[str, str, str], tuple[int, dict[str, int]]]:
    """For each spec, op and target: its count of variants, and its buckets by where their config came from."""
    variants: collections.Counter[tuple[str, str, str]] = collections.Counter()
    origins: dict[tuple[str, str, str], collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for (op, target), served in built.planned.items():
        for item in served:
            variants[item.spec, op, target] += 1
            origins[item.spec, op, target].update(origin(bucket.choice) for bucket in item.buckets)
    return {group: (variants[group], dict(origins[group])) for group in sorted(variants)}


def _build_json(built: Built, cache: Cache) -> Json:
    return {
        "release": built.release.id,
        "compiled": built.compiled,
        "reused": built.reused,
        "cache": str(cache.path),
        "specs": [
            {"spec": spec, "op": op, "target": target, "variants": variants, "configs": origins}
            for (spec, op, target), (variants, origins) in _origins(built).items()
        ],
        "dropped": [{"spec": item.spec, "target": target, **item.variant.to_json()} for target, item in built.dropped],
    }


def _outcome_json(outcome: "Outcome") -> Json:
    rejected = [{**config.to_json(), "reason": reason} for config, reason in outcome.rejected.items()]
    return {**outcome.record.to_json(), "measured": outcome.measured, "rejected": rejected}


def _print_build(built: Built, cache: Cache) -> None:
    rows = [
        (*group, variants, ", ".join(f"{count(buckets, 'bucket')}: {source}" for source, buckets in origins.items()))
        for group, (variants, origins) in _origins(built).items()
    ]
    print_table("Built", ["spec", "op", "target", "variants", "configs"], rows)
    for target, item in built.dropped[:_DROPPED_SHOWN]:
        click.echo(f"dropped from spec {printable(item.spec)} on {target}: {item.variant.op} {item.variant}")
    if len(built.dropped) > _DROPPED_SHOWN:
        click.echo(f"dropped {len(built.dropped) - _DROPPED_SHOWN:,} more; --json lists them all")
    totals = f"{count(built.compiled, 'kernel')} compiled, {built.reused:,} reused"
    click.echo(f"release {built.release.id} in {printable(str(cache.path))}: {totals}")
