"""The new command."""

import shlex
from pathlib import Path

import click

from kernelforge.cli import options
from kernelforge.cli.output import Terminal, print_json
from kernelforge.errors import printable
from kernelforge.frontend.loader import available_ops
from kernelforge.plugin.scaffold import write_plugin
from kernelforge.store.cache import Cache


@click.command()
@click.argument("folder", metavar="NAME", type=click.Path(path_type=Path))
@options.common
def new(folder: Path, cache: Cache, as_json: bool) -> None:
    """Write a working op and its spec, to start from.

    The op goes in the folder NAME, and the spec in NAME.yaml. NAME may follow a path.
    """
    with options.blamed_on("NAME"):
        spec = write_plugin(folder)
    name = folder.name
    if name in available_ops():
        Terminal().notice(f"there already is an op {name}; in a spec that names this plugin, this one takes its place")
    if as_json:
        print_json({"plugin": str(folder), "spec": str(spec)})
    else:
        click.echo(printable(f"wrote {folder} and {spec}; try `kernelforge tune {shlex.quote(str(spec))}`"))
