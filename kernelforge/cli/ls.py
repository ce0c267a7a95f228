"""The ls command."""

from collections import Counter
from datetime import datetime, timezone

import click

from kernelforge.cli import options
from kernelforge.cli.output import Terminal, count, origin, print_json, print_table
from kernelforge.errors import CacheError, printable
from kernelforge.keys import Json
from kernelforge.store import history, release_signatures
from kernelforge.store.cache import Cache
from kernelforge.store.programs import Listing
from kernelforge.store.release import Served


@click.command()
@click.option("--releases", is_flag=True, help="List the releases that have been current, in place of the variants.")
@options.common
def ls(releases: bool, cache: Cache, as_json: bool) -> None:
    """List what the current release serves, and mark what is untuned."""
    cache.check_format()
    if releases:
        _list_releases(cache, as_json)
        return
    if not cache.generations():
        if as_json:
            print_json({"release": None, "cache": str(cache.path), "variants": [], "recorded": []})
        else:
            click.echo(f"{cache} holds no release; `kernelforge build` makes one")
        return
    release = cache.current()
    served = [
        (library.target, item)
        for library in release.libraries
        for item in sorted(library.served, key=lambda item: (item.spec, item.variant))
    ]
    recorded = sorted(
        (
            (each.recording, each.target, listing)
            for each in release.libraries
            if each.recording
            for listing in each.programs
        ),
        key=lambda row: (*row[:2], row[2].call),
    )
    if as_json:
        programs = [{"recording": name, "target": target, **listing.to_json()} for name, target, listing in recorded]
        variants = [{"target": target, "tuned": _is_tuned(item), **item.to_json()} for target, item in served]
        print_json({"release": release.id, "cache": str(cache.path), "variants": variants, "recorded": programs})
        return
    rows: list[tuple[object, ...]] = [
        (item.variant.op, target, item.spec, item.variant, len(item.buckets), _origins(item)) for target, item in served
    ]
    # Kernels that take their sizes from their tensors may have the same arguments.
    alike = Counter((name, target, each.call) for name, target, each in recorded)
    for name, target, each in recorded:
        is_ambiguous = each.arguments and alike[name, target, each.call] > 1
        variant = f"{each.variant}; {printable(each.tensors)}" if is_ambiguous else each.variant
        rows.append((each.name, target, name, variant, 1, _status(each)))
    title = f"Release {release.id} in {cache.path}: {count(len(rows), 'variant')}"
    print_table(title, ["op", "target", "spec", "variant", "buckets", "configs"], rows)


def _status(listing: Listing) -> str:
    if listing.failure:
        return "recorded, but it did not build"
    if listing.winner and listing.winner.get("latency") is None:
        return "recorded: the first config of its autotune"
    return "recorded: the winner of its autotune" if listing.winner else "recorded"


def _is_tuned(item: Served) -> bool:
    return all(bucket.choice.tuned_on for bucket in item.buckets)


def _origins(item: Served) -> str:
    return ", ".join(dict.fromkeys(origin(bucket.choice) for bucket in item.buckets))


def _signers(cache: Cache, release_id: str) -> list[str]:
    """Empty for a release that `gc` has just taken, or whose signatures cannot be listed."""
    try:
        signatures, faults = release_signatures.find(cache, cache.read_manifest(release_id))
    except CacheError as error:
        signatures, faults = [], [str(error)]
    for fault in faults:
        Terminal().notice(fault)
    return [each.signer for each in signatures]


def _list_releases(cache: Cache, as_json: bool) -> None:
    listed: list[Json] = [
        {
            "generation": number,
            "release": release.id,
            "time": datetime.fromtimestamp(written, timezone.utc).isoformat(timespec="seconds"),
            "targets": release.targets,
            "specs": sorted({spec for spec, _ in release.specs}),
            "signers": _signers(cache, release.id),
        }
        for number, release, written in history.past_releases(cache, Terminal())
    ]
    if as_json:
        print_json({"releases": listed})
        return
    rows = [[", ".join(cell) if isinstance(cell, list) else cell for cell in each.values()] for each in listed]
    headers = ["generation", "release", "time", "targets", "specs", "signers (unchecked)"]
    print_table(f"Releases in {cache.path}, newest first", headers, rows)
