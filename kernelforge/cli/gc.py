"""The gc command."""

import click

from kernelforge.cli import options
from kernelforge.cli.output import count, megabytes, print_json
from kernelforge.errors import printable
from kernelforge.store.cache import Cache
from kernelforge.store.gc import collect


@click.command()
@click.option(
    "--keep",
    type=click.IntRange(1),
    default=5,
    show_default=True,
    metavar="N",
    help="Releases to keep, newest first, the current one included.",
)
@click.option(
    "--min-age",
    type=click.IntRange(0, 1 << 40),
    default=3600,
    show_default=True,
    metavar="SECONDS",
    help="Spare the files that were written, and the releases that were current, this recently.",
)
@click.option("--dry-run", is_flag=True, help="List what would be removed, and remove nothing.")
@options.common
def gc(keep: int, min_age: int, dry_run: bool, cache: Cache, as_json: bool) -> None:
    """Remove what no kept release needs."""
    kept, removed, spared = collect(cache, keep=keep, min_age=min_age, dry_run=dry_run)
    names, size = [path.relative_to(cache.path).as_posix() for path in removed], sum(removed.values())
    if as_json:
        print_json({"kept": kept, "removed": names, "bytes": size, "spared": spared, "dry_run": dry_run})
        return
    if dry_run:
        for name in names:
            click.echo(printable(name))
    verb = "would remove" if dry_run else "removed"
    click.echo(f"{verb} {count(len(names), 'file')} ({megabytes(size)}), keeping {count(len(kept), 'release')}")
    if spared:
        click.echo(f"spared {count(spared, 'recent file')}, which --min-age 0 would remove")
