"""The arguments that several commands take."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from kernelforge.errors import unknown_name
from kernelforge.store.cache import Cache
from kernelforge.targets import TARGETS, Target

if TYPE_CHECKING:
    from kernelforge.workers.cluster import Cluster

Command = TypeVar("Command", bound=Callable[..., Any])


def target(name: str) -> Target:
    if name not in TARGETS:
        raise click.BadParameter(unknown_name("kernelforge", "target", name, TARGETS))
    return TARGETS[name]


@contextlib.contextmanager
def blamed_on(parameter: str) -> Iterator[None]:
    """Within this, a ValueError is bad usage of a parameter."""
    try:
        yield
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint=parameter) from None


def joined(address: str | None) -> "contextlib.AbstractContextManager[Cluster | None]":
    """The cluster that --ray names, if it names one."""
    if address is None:
        return contextlib.nullcontext()
    from kernelforge.workers.cluster import connect

    return connect(address)


def _cache(context: click.Context, _parameter: click.Parameter, path: str | None) -> Cache:
    cache = Cache(path)
    has_home = os.path.expanduser("~") != "~"
    if not (has_home or cache.unlocated or "XDG_CACHE_HOME" in os.environ):
        # TileLang cannot be imported without this or a home directory, though it writes nothing there.
        os.environ["XDG_CACHE_HOME"] = str(cache.path)
        context.call_on_close(lambda: os.environ.pop("XDG_CACHE_HOME"))
    return cache


def common(command: Command) -> Command:
    command = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")(command)
    return click.option(
        "--cache",
        type=click.Path(file_okay=False),
        metavar="DIR",
        callback=_cache,
        help="The cache. Default: KERNELFORGE_CACHE, else the user's cache directory.",
    )(command)


specs = click.argument("spec_names", metavar="[SPEC]...", nargs=-1)
jobs = click.option(
    "-j",
    "--jobs",
    type=click.IntRange(1),
    metavar="N",
    help="Compiler processes. Default: one a core, as far as memory goes.",
)
targets = click.option(
    "--target",
    "targets",
    type=target,
    multiple=True,
    help=f"Repeatable: {', '.join(TARGETS)}. Default: the spec's, else the GPU present, else cpu.",
)
release = click.option("--release", "release_id", metavar="ID", help="Default: the current one.")
built_targets = click.option(
    "--target", "targets", type=target, multiple=True, help="Repeatable. Default: every target."
)
gpu = click.option("--gpu", metavar="MODEL", help="Prefer the tuning records of this GPU model, such as H100.")
device_target = click.option(
    "--target", type=target, help="What to measure. Default: the specs' target, else the GPU present, else cpu."
)
plugins = click.option(
    "--plugin",
    "plugins",
    type=click.Path(path_type=Path),
    multiple=True,
    metavar="DIR",
    help="Repeatable: the folder of an op of your own. Its code is run.",
)
ray = click.option("--ray", "address", metavar="ADDRESS", help='Work on the Ray cluster at HOST:PORT, or "auto".')
