"""The build command, and what other commands that build share with it."""

import collections
import contextlib
import functools
import gc
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from kernelforge.cli import options
from kernelforge.cli.output import Terminal, count, origin, print_json, print_table
from kernelforge.cli.targeting import preferred_models, spec_targets
from kernelforge.compiler.build import Builder, Built
from kernelforge.compiler.choose import Chooser, names_model
from kernelforge.compiler.gpu import present_gpu
from kernelforge.errors import printable, quote
from kernelforge.keys import Json
from kernelforge.spec import find_specs
from kernelforge.store.cache import Cache
from kernelforge.targets import TARGETS, Target

if TYPE_CHECKING:
    from kernelforge.workers.cluster import Cluster

_DROPPED_SHOWN = 20


@click.command()
@options.specs
@options.targets
@options.gpu
@click.option("--candidates", is_flag=True, help="Also compile every config, so that `tune` needs no compiler.")
@options.ray
@options.jobs
@options.common
def build(
    spec_names: Sequence[str],
    targets: Sequence[Target],
    gpu: str | None,
    candidates: bool,
    address: str | None,
    jobs: int | None,
    cache: Cache,
    as_json: bool,
) -> None:
    """Compile what is missing and publish a release.

    SPEC is a file, a folder or the name of a built-in spec. None means all the built-in ones.
    """
    # A large spec is many small tuples, which Python's collector would otherwise go over again and again.
    click.get_current_context().call_on_close(functools.partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(100_000)
    specs, terminal, present = find_specs(spec_names), Terminal(), present_gpu()
    work = spec_targets(specs, targets, present, "building")
    with joined(address) as cluster:
        builder = Builder(cache, models=preferred_models(gpu, present), jobs=jobs, cluster=cluster, progress=terminal)
        # These come first, so that they are there even if the untuned default does not compile.
        if candidates:
            from kernelforge.compiler.candidates import store_candidates

            store_candidates(builder, work)
        built = builder.build(work)
    if gpu:
        choosers = [Chooser(cache, op, TARGETS[target], []) for op, target in built.planned]
        known = sorted({model for chooser in choosers for model in chooser.models})
        if not any(names_model(gpu, model) for model in known):
            terminal.notice(f"no tuning records for {quote(gpu)}; these ops have them for {', '.join(known) or 'none'}")
    report_build(built, cache, as_json)


def joined(address: str | None) -> "contextlib.AbstractContextManager[Cluster | None]":
    if address is None:
        return contextlib.nullcontext()
    from kernelforge.workers.cluster import connect

    return connect(address)


def report_build(built: Built, cache: Cache, as_json: bool) -> None:
    if as_json:
        print_json(build_json(built, cache))
    else:
        print_build(built, cache)


def _origins(built: Built) -> dict[tuple[str, str, str], tuple[int, dict[str, int]]]:
    """For each spec, op and target: its count of variants, and its buckets by where their config came from."""
    variants: collections.Counter[tuple[str, str, str]] = collections.Counter()
    origins: dict[tuple[str, str, str], collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for (op, target), served in built.planned.items():
        for item in served:
            variants[item.spec, op.name, target] += 1
            origins[item.spec, op.name, target].update(origin(bucket.choice) for bucket in item.buckets)
    return {group: (variants[group], dict(origins[group])) for group in sorted(variants)}


def build_json(built: Built, cache: Cache) -> Json:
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


def print_build(built: Built, cache: Cache) -> None:
    rows = [
        (*group, variants, ", ".join(f"{count(buckets, 'bucket')}: {source}" for source, buckets in origins.items()))
        for group, (variants, origins) in _origins(built).items()
    ]
    if rows:
        print_table("Built", ["spec", "op", "target", "variants", "configs"], rows)
    for target, item in built.dropped[:_DROPPED_SHOWN]:
        click.echo(f"dropped from spec {printable(item.spec)} on {target}: {item.variant.op} {item.variant}")
    if len(built.dropped) > _DROPPED_SHOWN:
        click.echo(f"dropped {len(built.dropped) - _DROPPED_SHOWN:,} more; --json lists them all")
    totals = f"{count(built.compiled, 'kernel')} compiled, {built.reused:,} reused"
    click.echo(f"release {built.release.id} in {printable(str(cache.path))}: {totals}")
