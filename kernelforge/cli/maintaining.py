"""The commands that take things out of service or out of a cache: rollback, drop and gc."""

import os
from collections.abc import Sequence
from pathlib import Path

import click

from kernelforge.cli import options
from kernelforge.cli.output import Terminal, count, megabytes, print_json
from kernelforge.errors import printable, unknown_name
from kernelforge.store import history
from kernelforge.store.cache import Cache
from kernelforge.store.gc import collect
from kernelforge.targets import Target


@click.command()
@click.argument("release_id", metavar="[RELEASE]", required=False)
@options.common
def rollback(release_id: str | None, cache: Cache, as_json: bool) -> None:
    """Make an earlier release current.

    By default that is the one before. `kernelforge ls --releases` lists them.
    """
    release = history.roll_back(cache, release_id)
    if as_json:
        print_json({"release": release.id})
    else:
        click.echo(f"release {release.id} is current in {printable(str(cache.path))}")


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
    from kernelforge.cli.building import report_build
    from kernelforge.compiler.build import Builder
    from kernelforge.frontend.loader import load_folders
    from kernelforge.spec import read_spec

    release, wanted = cache.current(), [target.name for target in targets]
    held = {(spec, target) for spec, target in release.specs if not wanted or target in wanted}
    known = sorted({spec for spec, _ in held})
    specs = {name: read_spec(Path(name)) for name in names if name not in known and os.path.isfile(name)}
    names = [specs[name].name if name in specs else name for name in names]
    if unknown := [name for name in names if name not in known]:
        owner = f"release {release.id}" + f" on {', '.join(wanted)}" * bool(wanted)
        raise click.BadParameter(printable(unknown_name(owner, "spec", unknown[0], known)), param_hint="SPEC")
    ops = [*load_folders(plugins), *(op for spec in specs.values() for op in spec.ops)]
    built = Builder(cache, jobs=jobs, progress=Terminal()).build([], [each for each in held if each[0] in names], ops)
    report_build(built, cache, as_json)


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
    for name in names if dry_run else ():
        click.echo(printable(name))
    verb = "would remove" if dry_run else "removed"
    click.echo(f"{verb} {count(len(names), 'file')} ({megabytes(size)}), keeping {count(len(kept), 'release')}")
    if spared:
        click.echo(f"spared {count(spared, 'recent file')}, which --min-age 0 would remove")
