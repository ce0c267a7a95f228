"""The ops command."""

from collections.abc import Sequence
from pathlib import Path

import click

from kernelforge.cli import options
from kernelforge.cli.output import print_json, print_table
from kernelforge.frontend.declaration import Op
from kernelforge.frontend.loader import available_ops, describe_plugin, load_folders
from kernelforge.keys import Json
from kernelforge.signature import Dim
from kernelforge.store.cache import Cache


@click.command()
@options.plugins
@options.common
def ops(plugins: Sequence[Path], cache: Cache, as_json: bool) -> None:
    """List the ops, with their dimensions, options and strategies."""
    listed = sorted(available_ops(load_folders(plugins)).values(), key=lambda op: op.name)
    if as_json:
        print_json({"ops": [_to_json(op) for op in listed]})
        return
    for op in listed:
        print_table(_call(op), ["", op.summary], _rows(op))


def _call(op: Op) -> str:
    return f"{op.name}({op.signature.parameters}) -> {', '.join(op.outputs) or 'None'}"


def _to_json(op: Op) -> Json:
    return {
        "name": op.name,
        "call": _call(op),
        "summary": op.summary,
        "dims": [dim._asdict() for dim in op.dims],
        "dtypes": op.dtypes,
        "options": dict(op.options),
        "strategies": op.strategies,
        "scalars": {name: scalar.dtype for name, scalar in op.signature.typed_scalars.items()},
    }


def _rows(op: Op) -> list[tuple[str, str]]:
    rows = [("dimensions", ", ".join(map(_described, op.dims))), ("dtypes", ", ".join(op.dtypes))]
    for name, (default, *others) in op.options.items():
        rows.append((f"option {name}", ", ".join([f"{default} (default)", *others])))
    scalars = op.signature.typed_scalars
    # Plain floats need no more words than the call has.
    if any(scalar.dtype != "float64" for scalar in scalars.values()):
        rows.append(("scalars", ", ".join(f"{name} ({scalar.dtype})" for name, scalar in scalars.items())))
    rows.append(("strategies", ", ".join(op.strategies)))
    if op.plugin:
        rows.append(("plugin", describe_plugin(op.plugin)))
    return rows


def _described(dim: Dim) -> str:
    notes = []
    if dim.ranged:
        notes.append("may be a range" if dim.multiple == 1 else f"may be a range, of multiples of {dim.multiple}")
    if dim.default is not None:
        notes.append(f"by default {dim.default}")
    return f"{dim.name} ({', '.join(notes)})" if notes else dim.name
