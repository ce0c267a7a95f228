"""The schema command."""

from collections.abc import Sequence
from pathlib import Path

import click

from kernelforge.cli import options
from kernelforge.cli.output import print_json
from kernelforge.frontend.loader import available_ops, load_folders
from kernelforge.spec.schema import spec_schema
from kernelforge.store.cache import Cache


@click.command()
@options.plugins
@options.common
def schema(plugins: Sequence[Path], cache: Cache, as_json: bool) -> None:
    """Print a JSON Schema of specs, for editors."""
    print_json(spec_schema(available_ops(load_folders(plugins))))
