"""The verify command."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from kernelforge.cli import options
from kernelforge.cli.output import Terminal, count, print_json
from kernelforge.errors import printable
from kernelforge.keys import Json
from kernelforge.store import host
from kernelforge.store import verify as checksums
from kernelforge.store.cache import Cache
from kernelforge.store.trust import Trust
from kernelforge.targets import Target


def _describe_signer(key: str, proven_by: str | None) -> str:
    if proven_by:
        return f"it is signed by key {key} ({printable(proven_by)})"
    return f"it has a signature in the name of key {key}, which no trusted key has proven"


@click.command()
@options.specs
@click.option("--numerics", is_flag=True, help="Also run every kernel for this device against its reference.")
@click.option("--target", type=options.target, help="What --numerics runs. Default: the GPU present, else cpu.")
@options.plugins
@options.trust
@options.common
def verify(
    spec_names: Sequence[str],
    numerics: bool,
    target: Target | None,
    plugins: Sequence[Path],
    trust: Trust | None,
    cache: Cache,
    as_json: bool,
) -> None:
    """Check every checksum of a cache or a bundle, and name who signed it.

    SPEC gives --numerics the references of its jit entries and plugins.
    """
    if (target or plugins or spec_names) and not numerics:
        raise click.UsageError(f"{'--target' if target else '--plugin' if plugins else 'SPEC'} goes with --numerics")
    terminal, (release, problems, notes, signers) = Terminal(), checksums.verify(cache, trust)
    document: Json = {"release": release.id if release else None, "problems": problems, "notes": notes}
    document["signers"] = [{"key": key, "proven_by": path} for key, path in signers.items()]
    lines = []
    if release and not problems:
        lines.append(f"release {release.id} is whole, and needs {host.describe_needs(release.libraries)}")
        lines += [_describe_signer(key, path) for key, path in signers.items()]
        notes += host.misfits(release.libraries)[:1]
        if numerics:
            with contextlib.redirect_stdout(sys.stderr):
                from kernelforge.frontend.loader import load_folders
                from kernelforge.spec import find_specs, ops_of
                from kernelforge.tuner.verify_release import verify_release

                of_specs = ops_of(find_specs(spec_names)).values() if spec_names else ()
                ran = verify_release(cache, release, target, [*load_folders(plugins), *of_specs], terminal)
            document["numerics"] = {name: value for name, value in ran._asdict().items() if name != "failures"}
            problems += ran.failures
            share = f"the largest error is {ran.error:.2f} of the tolerance"
            lines.append(f"{count(ran.kernels, 'kernel')} gave right results on {ran.device}; {share}")
            if ran.unreached:
                notes.append(f"{count(ran.unreached, 'kernel')} took none of the reference's tensors, and did not run")
    for note in notes:
        terminal.notice(note)
    for problem in problems:
        click.echo(f"error: {printable(problem)}", err=True)
    if as_json:
        print_json(document)
    elif not problems:
        click.echo("\n".join(lines))
    click.get_current_context().exit(1 if problems else 0)
