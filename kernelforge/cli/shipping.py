"""The commands that take a release elsewhere: export, push and pull."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from kernelforge.cli import options
from kernelforge.cli.output import Terminal, count, megabytes, print_json
from kernelforge.errors import printable
from kernelforge.store import host, wheel
from kernelforge.store.bundle import make_bundle, write_folder
from kernelforge.store.cache import Cache
from kernelforge.targets import Target

if TYPE_CHECKING:
    from kernelforge.store.transfer import Transfer

_release = click.option("--release", "release_id", metavar="ID", help="Default: the current one.")


def _checked_by(check: Callable[[str], object]) -> Callable[[str], str]:
    def text(value: str) -> str:
        check(value)
        return value

    return text


@click.command()
@click.argument("destination", metavar="DEST", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--wheel",
    "name",
    type=_checked_by(wheel.package_name),
    metavar="NAME",
    help="Write a wheel of this name into the folder DEST.",
)
@click.option(
    "--wheel-version",
    type=_checked_by(wheel.check_version),
    metavar="VERSION",
    help="Default: 0+r and the release's id.",
)
@options.built_targets
@_release
@options.common
def export(
    destination: Path,
    name: str | None,
    wheel_version: str | None,
    targets: Sequence[Target],
    release_id: str | None,
    cache: Cache,
    as_json: bool,
) -> None:
    """Write a read-only bundle with only what a server needs."""
    if wheel_version and not name:
        raise click.UsageError("--wheel-version goes with --wheel")
    if destination.suffix == ".whl":
        raise click.UsageError("DEST is a folder; for a wheel, give --wheel NAME, which names the file in it")
    bundle, path = make_bundle(cache, release_id, {target.name for target in targets}), destination.absolute()
    if name:
        path = wheel.write_wheel(bundle, path, name, wheel_version)
    else:
        write_folder(bundle, path, Terminal())
    needs = host.describe_needs(bundle.release.libraries)
    if as_json:
        print_json({"release": bundle.release.id, "path": str(path), "needs": needs})
    else:
        click.echo(f"release {bundle.release.id} in {printable(str(path))} needs {needs}")


def _url(text: str) -> str:
    if not text.strip():
        raise ValueError("it is empty")
    return text


@click.command()
@click.argument("url", type=_url)
@_release
@options.common
def push(url: str, release_id: str | None, cache: Cache, as_json: bool) -> None:
    """Make a release current at URL, such as s3://bucket/kernels."""
    from kernelforge.store import transfer
    from kernelforge.store.remote import Remote

    remote = Remote(url)
    _report(transfer.push(cache, remote, release_id, Terminal()), str(remote), as_json)


@click.command()
@click.argument("url", type=_url)
@_release
@options.common
def pull(url: str, release_id: str | None, cache: Cache, as_json: bool) -> None:
    """Make the release at URL current in the cache."""
    from kernelforge.store import transfer
    from kernelforge.store.remote import Remote

    _report(transfer.pull(cache, Remote(url), release_id, Terminal()), printable(str(cache.path)), as_json)


def _report(done: "Transfer", place: str, as_json: bool) -> None:
    size = sum(done.moved.values())
    if lost := sorted(done.replaced.specs - done.release.specs):
        specs = ", ".join(f"{spec} on {target}" for spec, target in lost)
        Terminal().notice(f"unlike release {done.replaced.id}, which it replaces, this one lacks the specs {specs}")
    if as_json:
        print_json({"release": done.release.id, "moved": list(done.moved), "bytes": size})
    else:
        copied = f"copied {count(len(done.moved), 'file')} ({megabytes(size)})"
        click.echo(f"release {done.release.id} is current in {place}: {copied}")
