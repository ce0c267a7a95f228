"""The drop command."""

from collections.abc import Sequence
from pathlib import Path

import click

from kernelforge.cli import options
from kernelforge.cli.build_report import report_build
from kernelforge.cli.output import Terminal
from kernelforge.compiler.build import Builder
from kernelforge.compiler.drop import find_removal
from kernelforge.frontend.loader import load_folders
from kernelforge.store.cache import Cache
from kernelforge.targets import Target


@click.command()
@click.argument("names", metavar="SPEC...", nargs=-1, required=True)
@options.built_targets
@options.plugins
@options.jobs
@options.common
def drop(
    names: Sequence[str],
    targets: Sequence[Target],
    plugins: Sequence[Path],
    jobs: int | None,
    cache: Cache,
    as_json: bool,
) -> None:
    """Publish a release without what these specs gave.

    SPEC is a spec's name, as `kernelforge ls` shows it, or its file.
    """
    with options.blamed_on("SPEC"):
        removal = find_removal(cache.current(), names, targets)
    ops = [*load_folders(plugins), *removal.ops]
    built = Builder(cache, jobs=jobs, progress=Terminal()).build([], removal.specs, ops)
    report_build(built, cache, as_json)
