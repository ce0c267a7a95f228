"""The export command."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from kernelforge.cli import options
from kernelforge.cli.output import Terminal, print_json
from kernelforge.errors import printable
from kernelforge.store import host, wheel
from kernelforge.store.bundle import make_bundle, write_folder
from kernelforge.store.cache import Cache
from kernelforge.targets import Target

if TYPE_CHECKING:
    from kernelforge.store.key_files import PrivateKey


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
@options.release
@options.sign
@options.common
def export(
    destination: Path,
    name: str | None,
    wheel_version: str | None,
    targets: Sequence[Target],
    release_id: str | None,
    keys: Sequence["PrivateKey"],
    cache: Cache,
    as_json: bool,
) -> None:
    """Write a read-only bundle with only what a server needs."""
    if wheel_version and not name:
        raise click.UsageError("--wheel-version goes with --wheel")
    if destination.suffix == ".whl":
        raise click.UsageError("DEST is a folder; for a wheel, give --wheel NAME, which names the file in it")
    terminal, path = Terminal(), destination.absolute()
    bundle = make_bundle(cache, release_id, {target.name for target in targets}, keys, terminal)
    if name:
        path = wheel.write_wheel(bundle, path, name, wheel_version)
    else:
        write_folder(bundle, path, terminal)
    needs = host.describe_needs(bundle.release.libraries)
    if as_json:
        print_json({"release": bundle.release.id, "path": str(path), "needs": needs, "signers": bundle.signers})
    else:
        click.echo(f"release {bundle.release.id} in {printable(str(path))} needs {needs}")
        for signer in bundle.signers:
            click.echo(f"it has a signature by key {signer}")
