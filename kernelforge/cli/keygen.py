"""The keygen command."""

import os
from pathlib import Path

import click

from kernelforge.cli import options
from kernelforge.cli.output import print_json
from kernelforge.errors import printable


@click.command()
@click.argument("name")
@options.as_json
def keygen(name: str, as_json: bool) -> None:
    """Write a key pair for signing releases: NAME.key and NAME.pub."""
    if os.path.basename(name) in ("", os.curdir, os.pardir):
        raise click.BadParameter("it must end in a name for the two files, as keys/release does", param_hint="NAME")
    from kernelforge.store import key_files

    private, public = (Path(os.path.expanduser(name + suffix)) for suffix in (".key", ".pub"))
    key_id = key_files.generate(private, public)
    if as_json:
        print_json({"key": key_id, "private": str(private), "public": str(public)})
    else:
        click.echo(f"key {key_id}: keep {printable(str(private))} secret, and give servers {printable(str(public))}")
