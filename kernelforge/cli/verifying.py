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
from kernelforge.store.release import Release
from kernelforge.targets import CPU, Target


@click.command()
@click.option("--numerics", is_flag=True, help="Also run every kernel for this device against its reference.")
@click.option("--target", type=options.target, help="What --numerics runs. Default: the GPU present, else cpu.")
@options.plugins
@options.common
def verify(numerics: bool, target: Target | None, plugins: Sequence[Path], cache: Cache, as_json: bool) -> None:
    """Check every checksum of a cache or a bundle."""
    if (target or plugins) and not numerics:
        raise click.UsageError(f"--{'target' if target else 'plugin'} goes with --numerics")
    terminal, (release, problems, notes) = Terminal(), checksums.verify(cache)
    document: Json = {"release": release and release.id, "problems": problems, "notes": notes}
    lines = []
    if release and not problems:
        lines.append(f"release {release.id} is whole, and needs {host.describe_needs(release.libraries)}")
        notes += host.misfits(release.libraries)[:1]
        if numerics:
            with contextlib.redirect_stdout(sys.stderr):
                document["numerics"] = ran = _run(cache, release, target, plugins, terminal, problems)
            if not problems:
                share = f"the largest error is {ran['error']:.2f} of the tolerance"
                lines.append(f"{count(ran['kernels'], 'kernel')} gave right results on {ran['device']}; {share}")
            if ran["unreached"]:
                notes.append(
                    f"{count(ran['unreached'], 'kernel')} took none of the reference's tensors, and did not run"
                )
    for note in notes:
        terminal.notice(note)
    for problem in problems:
        click.echo(f"error: {printable(problem)}", err=True)
    if as_json:
        print_json(document)
    elif not problems:
        click.echo("\n".join(lines))
    click.get_current_context().exit(1 if problems else 0)


def _run(
    cache: Cache,
    release: Release,
    target: Target | None,
    plugins: Sequence[Path],
    terminal: Terminal,
    problems: list[str],
) -> Json:
    from kernelforge.frontend.loader import load_folders
    from kernelforge.runtime.dispatch import capability_of, target_for
    from kernelforge.tuner.device import find_device
    from kernelforge.tuner.verify_numerics import accept

    ops, device = load_folders(plugins), find_device(target)
    if device.target != CPU and release.targets == [CPU.name]:
        terminal.notice("this release is for cpu alone; --target cpu checks it there")
    target_for(release, device.torch)
    capability, chosen = capability_of(device.torch), []
    for op in dict.fromkeys(library.op for library in release.libraries):
        if library := release.library_for(op, capability):
            chosen.append(library)
        else:
            terminal.notice(f"{op} was built only for targets that do not run on {device.model}")
    with terminal.task("checking", sum(len(library.routes) for library in chosen)) as advance:
        found = [accept(library, cache.read_library(library), ops, device, advance) for library in chosen]
    problems += [failure for each in found for failure in each.failures]
    totals = {name: sum(getattr(each, name) for each in found) for name in ("kernels", "unreached")}
    return {"device": device.model, **totals, "error": max((each.error for each in found), default=0)}
