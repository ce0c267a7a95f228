"""The arguments that several commands take."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from kernelforge.errors import unknown_name
from kernelforge.store.cache import Cache
from kernelforge.targets import TARGETS, Target

Command = TypeVar("Command", bound=Callable[..., Any])


def target(name: str) -> Target:
    if name not in TARGETS:
        raise click.BadParameter(unknown_name("kernelforge", "target", name, TARGETS))
    return TARGETS[name]


def common(command: Command) -> Command:
    command = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")(command)
    return click.option(
        "--cache",
        type=click.Path(file_okay=False),
        metavar="DIR",
        callback=lambda _context, _parameter, path: Cache(path),
        help="The cache. Default: KERNELFORGE_CACHE, else the user's cache directory.",
    )(command)


specs = click.argument("spec_names", metavar="[SPEC]...", nargs=-1)
jobs = click.option(
    "-j", "--jobs", type=click.IntRange(1), metavar="N", help="Compiler processes. Default: one a core."
)
device_target = click.option(
    "--target", type=target, help="What to measure. Default: the specs' target, else the GPU present, else cpu."
)
