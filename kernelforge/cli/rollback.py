"""The rollback command."""

import click

from kernelforge.cli import options
from kernelforge.cli.output import print_json
from kernelforge.store import history
from kernelforge.store.cache import Cache


@click.command()
@click.argument("release_id", metavar="[RELEASE]", required=False)
@options.common
def rollback(release_id: str | None, cache: Cache, as_json: bool) -> None:
    """Make an earlier release current.

    By default that is the one before. `kernelforge ls --releases` lists them.
    """
    release = history.roll_back(cache, release_id)
    if as_json:
        print_json({"release": release.id})
    else:
        click.echo(f"release {release.id} is current in {cache}")
