"""The arguments that several commands take."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from kernelforge.errors import unknown_name
from kernelforge.store.cache import Cache
from kernelforge.store.trust import asked_for
from kernelforge.targets import TARGETS, Target

if TYPE_CHECKING:
    from kernelforge.store.key_files import PrivateKey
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


def _private_keys(_context: click.Context, _parameter: click.Parameter, paths: Sequence[str]) -> list["PrivateKey"]:
    if not paths:
        return []
    from kernelforge.store.key_files import read_private

    return [read_private(path) for path in paths]


as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")


def common(command: Command) -> Command:
    command = as_json(command)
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
# These two take text and not click's paths, whose errors would show a key that was given in place of its file.
sign = click.option(
    "--sign",
    "keys",
    multiple=True,
    metavar="KEY",
    callback=_private_keys,
    help="Repeatable: sign the release with the private key in this file.",
)
trust = click.option(
    "--trust",
    multiple=True,
    metavar="PUB",
    callback=lambda _context, _parameter, paths: asked_for(paths or None),
    help="Repeatable: refuse a release that none of these public keys signed. Default: KERNELFORGE_TRUST.",
)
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
