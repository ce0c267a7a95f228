"""The record and run commands. Each becomes its command, which so has the same signals, streams and exit code."""

import os
import re
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NoReturn

import click

from kernelforge.cli import options
from kernelforge.errors import printable
from kernelforge.frontend.recording import Recorder
from kernelforge.runtime.interception.command import environment
from kernelforge.store.cache import Cache
from kernelforge.store.trust import Trust

_FOLDER = click.Path(file_okay=False, path_type=Path)
_SETTINGS = {"allow_interspersed_args": False}
_command = click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)


def _check_reachable(command: Sequence[str]) -> None:
    if re.fullmatch(r"python[0-9.]*", os.path.basename(command[0])):
        for word in command[1:]:
            if found := re.match(r"-[bBdiOPqRsuvx]*([EIS])", word):
                raise click.UsageError(
                    f"under -{found[1]} Python does not run kernelforge's sitecustomize; leave it out"
                )
            if not word.startswith("-") or word[:2] in ("-c", "-m"):
                break


def _become(command: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), {**os.environ, **variables})
    except OSError as error:
        click.echo(f"error: cannot run {printable(command[0])}: {error.strerror}", err=True)
        # As from a shell.
        raise SystemExit(127 if isinstance(error, FileNotFoundError) else 126) from None


@click.command(context_settings=_SETTINGS)
@click.argument("folder", metavar="DIR", type=_FOLDER)
@_command
def record(folder: Path, command: Sequence[str]) -> None:
    """Run a command, and save every kernel that TileLang gives it in DIR."""
    if not (command := command[1:] if command[0] == "--" else command):
        raise click.UsageError("Missing argument '-- COMMAND...'.")
    _check_reachable(command)
    Recorder(folder)
    _become(command, environment(None, None, folder))


@click.command(context_settings=_SETTINGS)
@click.option("--cache", "path", type=_FOLDER, metavar="DIR", help="Default: KERNELFORGE_CACHE, else the user's cache.")
@click.option(
    "--on-miss",
    type=click.Choice(["raise", "fallback"]),
    default="raise",
    help="For a kernel that was not built: raise KernelMissError, or warn and have TileLang compile it.",
)
@click.option("--record", "folder", type=_FOLDER, metavar="DIR", help="Save each missed kernel, for the next build.")
@options.trust
@_command
def run(
    path: Path | None,
    on_miss: Literal["raise", "fallback"],
    folder: Path | None,
    trust: Trust | None,
    command: Sequence[str],
) -> None:
    """Run a command, with every TileLang kernel from the cache."""
    cache = Cache(path)
    _check_reachable(command)
    # The command's processes check what they load for themselves. This makes a refusal come before any of them starts.
    if trust and not (cache.unlocated or cache.is_absent()):
        cache.snapshot(None, trust)
    if folder:
        Recorder(folder)
    elif on_miss == "raise":
        cache.current()
    _become(command, environment(on_miss, None if cache.unlocated else cache.path, folder, trust))
