"""The new command."""

import os
import shlex
import shutil
from pathlib import Path

import click

from kernelforge.cli import options
from kernelforge.cli.output import Terminal, print_json
from kernelforge.errors import CacheError, printable, quote
from kernelforge.frontend.loader import available_ops
from kernelforge.frontend.validation import is_op_name
from kernelforge.plugin import template
from kernelforge.store import files
from kernelforge.store.cache import Cache

_PLACEHOLDER = "my_op"


def _filled(filename: str, name: str) -> bytes:
    return Path(template.__file__).with_name(filename).read_bytes().replace(_PLACEHOLDER.encode(), name.encode())


@click.command()
@click.argument("folder", metavar="NAME", type=click.Path(path_type=Path))
@options.common
def new(folder: Path, cache: Cache, as_json: bool) -> None:
    """Write a working op and its spec, to start from.

    The op goes in the folder NAME, and the spec in NAME.yaml. NAME may follow a path.
    """
    if not is_op_name(name := folder.name):
        problem = f"{quote(name)} cannot name an op; use letters, digits and underscores, and no reserved word"
        raise click.BadParameter(problem, param_hint="NAME")
    spec = folder.with_name(f"{name}.yaml")
    if taken := [path for path in (folder, spec) if os.path.lexists(path)]:
        raise click.BadParameter(f"{printable(str(taken[0]))} exists, and was left as it is", param_hint="NAME")
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise CacheError(f"cannot write {printable(str(folder))}: {error.strerror}") from None
    try:
        for filename in ("op.py", "kernel.py", "reference.py"):
            files.write(folder / filename, _filled(filename, name))
        files.write(spec, _filled("spec.yaml", name))
    except CacheError:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    if name in available_ops():
        Terminal().notice(f"there already is an op {name}; in a spec that names this plugin, this one takes its place")
    if as_json:
        print_json({"plugin": str(folder), "spec": str(spec)})
    else:
        click.echo(printable(f"wrote {folder} and {spec}; try `kernelforge tune {shlex.quote(str(spec))}`"))
