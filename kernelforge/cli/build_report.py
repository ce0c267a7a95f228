"""What a build did, as build, tune and drop print it."""

import collections

import click

from kernelforge.cli.output import count, origin, print_json, print_table
from kernelforge.compiler.build import Built
from kernelforge.errors import printable
from kernelforge.keys import Json
from kernelforge.store.cache import Cache

_DROPPED_SHOWN = 20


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
