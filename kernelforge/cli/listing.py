"""The commands that only read, and need no compiler: check, ops and ls."""

import collections
from collections.abc import Sequence

import click

from kernelforge.cli import options
from kernelforge.cli.output import count, origin, print_json, print_table
from kernelforge.errors import printable
from kernelforge.ops import known_ops
from kernelforge.signature import Dim
from kernelforge.spec import find_specs
from kernelforge.store.cache import Cache
from kernelforge.store.release import Served


@click.command()
@options.specs
@options.common
def check(spec_names: Sequence[str], cache: Cache, as_json: bool) -> None:
    """Validate specs and count their variants."""
    specs = [
        {
            "name": spec.name,
            "path": spec.path,
            "targets": list(spec.targets),
            "ops": dict(collections.Counter(variant.op for variant in variants)),
            "variants": len(variants),
            "points": sum(request.bucket_count for request in spec.requests),
        }
        for spec in find_specs(spec_names)
        for variants in [dict.fromkeys(request.variant for request in spec.requests)]
    ]
    if as_json:
        print_json({"specs": specs})
        return
    rows = [(spec["name"], spec["path"], spec["variants"], spec["points"]) for spec in specs]
    print_table(f"{count(len(specs), 'valid spec')}", ["spec", "file", "variants", "tuning points"], rows, 2)


@click.command()
@options.common
def ops(cache: Cache, as_json: bool) -> None:
    """List the ops, with their dimensions, options and strategies."""
    listed = sorted(known_ops().values(), key=lambda op: op.name)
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
        ]
        print_table(calls[op.name], ["", op.summary], rows)


def _described(dim: Dim) -> str:
    notes = ["may be a range"] * dim.ranged + [f"by default {dim.default}"] * (dim.default is not None)
    return f"{dim.name} ({', '.join(notes)})" if notes else dim.name


@click.command()
@options.common
def ls(cache: Cache, as_json: bool) -> None:
    """List what the current release serves, and mark what is untuned."""
    cache.check_format()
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
