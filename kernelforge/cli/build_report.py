"""What a build did, as build, tune and drop print it."""

import collections

import click

from kernelforge.cli.output import count, origin, print_json, print_table
from kernelforge.compiler.build import Built
from kernelforge.errors import BuildError, printable
from kernelforge.keys import Json
from kernelforge.store.cache import Cache
from kernelforge.store.programs import Listing

_DROPPED_SHOWN, _REASON_LINES = 20, 8


def report_build(built: Built, cache: Cache, as_json: bool) -> None:
    if as_json:
        print_json(build_json(built, cache))
    else:
        print_build(built, cache)
    fail_for_unbuilt(built)


def fail_for_unbuilt(built: Built) -> None:
    """The release is published without those programs of a recording."""
    if unbuilt := [(library, each) for library in built.recorded for each in library.programs if each.failure]:
        lines = [f"{count(len(unbuilt), 'recorded kernel')} did not build, and will miss; the release has the others"]
        for library, listing in unbuilt:
            where = f"{printable(library.recording)}/index/*-{listing.digest}*"
            reason = "\n    ".join(map(printable, listing.failure.splitlines()[:_REASON_LINES]))
            lines.append(f"  {listing.call} for {library.target}, from {where}:\n    {reason}")
        raise BuildError("\n".join(lines))


def _recordings(built: Built) -> list[Json]:
    programs: dict[tuple[str, str], dict[str, Listing]] = {}
    for library in built.recorded:
        programs.setdefault((library.recording, library.target), {}).update(
            (each.digest, each) for each in library.programs
        )
    return [
        {
            "recording": recording,
            "target": target,
            "kernels": sum(not each.failure for each in listings.values()),
            "failed": [each.to_json() for each in listings.values() if each.failure],
        }
        for (recording, target), listings in sorted(programs.items())
    ]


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
        "recordings": _recordings(built),
        "dropped": [{"spec": item.spec, "target": target, **item.variant.to_json()} for target, item in built.dropped],
    }


def print_build(built: Built, cache: Cache) -> None:
    rows = [
        (*group, variants, ", ".join(f"{count(buckets, 'bucket')}: {source}" for source, buckets in origins.items()))
        for group, (variants, origins) in _origins(built).items()
    ]
    if rows:
        print_table("Built", ["spec", "op", "target", "variants", "configs"], rows)
    for each in _recordings(built):
        click.echo(f"recording {printable(each['recording'])} on {each['target']}: {count(each['kernels'], 'kernel')}")
    for target, item in built.dropped[:_DROPPED_SHOWN]:
        click.echo(f"dropped from spec {printable(item.spec)} on {target}: {item.variant.op} {item.variant}")
    if len(built.dropped) > _DROPPED_SHOWN:
        click.echo(f"dropped {len(built.dropped) - _DROPPED_SHOWN:,} more; --json lists them all")
    totals = f"{count(built.compiled, 'kernel')} compiled, {built.reused:,} reused"
    click.echo(f"release {built.release.id} in {cache}: {totals}")
