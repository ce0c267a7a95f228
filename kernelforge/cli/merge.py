"""The merge command."""

from collections.abc import Sequence
from pathlib import Path

import click

from kernelforge.cli import options
from kernelforge.cli.output import Terminal, count, print_json
from kernelforge.frontend.recording import is_recording, merge_recordings
from kernelforge.store.cache import Cache
from kernelforge.store.record_import import import_records


@click.command()
@click.argument(
    "sources", metavar="DIR...", nargs=-1, required=True, type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.option(
    "--into",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="The recording to add to, where each DIR is one.",
)
@options.common
def merge(sources: Sequence[Path], into: Path | None, cache: Cache, as_json: bool) -> None:
    """Add the tuning records of other machines, or merge recordings.

    DIR is a cache, its tuning folder, or one GPU's folder in that. Of two records of a point, the later one wins.
    """
    if into is None and any(map(is_recording, sources)):
        raise click.UsageError("recordings are merged into another; name that with --into")
    read, taken = merge_recordings(sources, into) if into else import_records(cache, sources, Terminal())
    if as_json:
        print_json({"read": read, "taken": taken})
    else:
        click.echo(f"took {taken:,} of {count(read, 'kernel' if into else 'record')}; `kernelforge build` uses them")
