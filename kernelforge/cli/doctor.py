"""The doctor command."""

import click

from kernelforge.cli import options
from kernelforge.cli.output import print_json, print_table
from kernelforge.compiler.diagnosis import diagnose
from kernelforge.errors import printable
from kernelforge.store.cache import Cache


@click.command()
@options.common
def doctor(cache: Cache, as_json: bool) -> None:
    """Show the tools, the device and the cache found, and try a small build with them."""
    found, problems, verdict = diagnose(cache)
    if as_json:
        print_json({"found": found, "problems": problems})
    else:
        print_table("Found", ["", ""], [(name, value or "none") for name, value in found.items()])
        click.echo("\n".join(f"problem: {printable(problem)}" for problem in problems) or verdict)
    click.get_current_context().exit(1 if problems else 0)
