"""The commands that list what there is: ops, schema and ls."""

from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path

import click

from kernelforge.cli import options
from kernelforge.cli.output import Terminal, count, origin, print_json, print_table
from kernelforge.errors import printable
from kernelforge.frontend.loader import available_ops, describe_plugin, load_folders
from kernelforge.keys import Json
from kernelforge.signature import Dim
from kernelforge.store.cache import Cache
from kernelforge.store.files import DamagedError
from kernelforge.store.history import readable_generations
from kernelforge.store.release import Served


@click.command()
@options.plugins
@options.common
def ops(plugins: Sequence[Path], cache: Cache, as_json: bool) -> None:
    """List the ops, with their dimensions, options and strategies."""
    listed = sorted(available_ops(load_folders(plugins)).values(), key=lambda op: op.name)
    calls = {op.name: f"{op.name}({op.signature.parameters}) -> {', '.join(op.outputs) or None}" for op in listed}
    if as_json:
        documents = [
            {"name": op.name, "call": calls[op.name], "summary": op.summary, "dims": [dim._asdict() for dim in op.dims]}
            | {"dtypes": op.dtypes, "options": dict(op.options), "strategies": op.strategies}
            for op in listed
        ]
        print_json({"ops": documents})
        return
    for op in listed:
        rows = [
            ("dimensions", ", ".join(map(_described, op.dims))),
            ("dtypes", ", ".join(op.dtypes)),
            *(
                (f"option {name}", ", ".join([f"{first} (default)", *rest]))
                for name, (first, *rest) in op.options.items()
            ),
            ("strategies", ", ".join(op.strategies)),
            *[("plugin", describe_plugin(op.plugin))] * bool(op.plugin),
        ]
        print_table(calls[op.name], ["", op.summary], rows)


def _described(dim: Dim) -> str:
    notes = ["may be a range"] * dim.ranged + [f"by default {dim.default}"] * (dim.default is not None)
    return f"{dim.name} ({', '.join(notes)})" if notes else dim.name


@click.command()
@options.plugins
@options.common
def schema(plugins: Sequence[Path], cache: Cache, as_json: bool) -> None:
    """Print a JSON Schema of specs, for editors."""
    from kernelforge.spec.schema import spec_schema

    print_json(spec_schema(available_ops(load_folders(plugins))))


def _list_releases(cache: Cache, as_json: bool) -> None:
    listed: list[Json] = []
    for number, generation in readable_generations(cache):
        try:
            release = cache.read_release(generation.release)
            written = datetime.fromtimestamp(cache.generation_path(number).stat().st_mtime, timezone.utc)
        except (DamagedError, FileNotFoundError) as damage:
            Terminal().notice(f"generation {number}: {damage}")
            continue
        listed.append(
            {
                "generation": number,
                "release": generation.release,
                "time": written.isoformat(timespec="seconds"),
                "targets": release.targets,
                "specs": sorted({spec for spec, _ in release.specs}),
            }
        )
    if as_json:
        print_json({"releases": listed})
        return
    rows = [[", ".join(cell) if isinstance(cell, list) else cell for cell in each.values()] for each in listed]
    print_table(f"Releases in {cache.path}, newest first", ["generation", "release", "time", "targets", "specs"], rows)


@click.command()
@click.option("--releases", is_flag=True, help="List the releases that have been current, in place of the variants.")
@options.common
def ls(releases: bool, cache: Cache, as_json: bool) -> None:
    """List what the current release serves, and mark what is untuned."""
    cache.check_format()
    if releases:
        _list_releases(cache, as_json)
        return
    if not cache.generations():
        if as_json:
            print_json({"release": None, "cache": str(cache.path), "variants": []})
        else:
            click.echo(f"{printable(str(cache.path))} holds no release; `kernelforge build` makes one")
        return
    release = cache.current()
    served = [(lib.target, item) for lib in release.libraries for item in sorted(lib.served, key=lambda s: s[:2])]
    if as_json:
        variants = [{"target": target, "tuned": _is_tuned(item), **item.to_json()} for target, item in served]
        print_json({"release": release.id, "cache": str(cache.path), "variants": variants})
        return
    rows = [
        (item.variant.op, target, item.spec, item.variant, len(item.buckets), _origins(item)) for target, item in served
    ]
    title = f"Release {release.id} in {cache.path}: {count(len(rows), 'variant')}"
    print_table(title, ["op", "target", "spec", "variant", "buckets", "configs"], rows)


def _is_tuned(item: Served) -> bool:
    return all(bucket.choice.tuned_on for bucket in item.buckets)


def _origins(item: Served) -> str:
    return ", ".join(dict.fromkeys(origin(bucket.choice) for bucket in item.buckets))
