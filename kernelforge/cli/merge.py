"""The merge command."""

from collections.abc import Sequence
from pathlib import Path

import click

from kernelforge.cli import options
from kernelforge.cli.output import Terminal, count, print_json
from kernelforge.store.cache import Cache
from kernelforge.store.record_import import import_records


@click.command()
@click.argument(
    "sources", metavar="DIR...", nargs=-1, required=True, type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@options.common
def merge(sources: Sequence[Path], cache: Cache, as_json: bool) -> None:
    """Add the tuning records of other machines.

    DIR is a cache, its tuning folder, or one GPU's folder in that. Of two records of a point, the later one wins.
    """
    read, taken = import_records(cache, sources, Terminal())
    if as_json:
        print_json({"read": read, "taken": taken})
    else:
        click.echo(f"took {taken:,} of {count(read, 'record')}; `kernelforge build` uses them")
