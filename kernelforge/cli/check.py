"""The check command."""

import collections
from collections.abc import Iterator, Sequence

import click

from kernelforge.cli import options
from kernelforge.cli.output import Terminal, count, print_json, print_table
from kernelforge.compiler.gpu import present_gpu
from kernelforge.compiler.target_choice import spec_targets
from kernelforge.keys import Json
from kernelforge.spec import Spec, find_specs, ops_of
from kernelforge.spec.coverage import gaps, unbuilt
from kernelforge.store.cache import Cache
from kernelforge.store.release import NO_RELEASE, Release
from kernelforge.targets import Target


@click.command()
@options.specs
@click.option("--covered", is_flag=True, help="Also list what the cache does not serve, and exit 1 if there is any.")
@options.targets
@options.common
def check(spec_names: Sequence[str], covered: bool, targets: Sequence[Target], cache: Cache, as_json: bool) -> None:
    """Validate specs and count their variants."""
    if targets and not covered:
        raise click.UsageError("--target goes with --covered")
    specs = find_specs(spec_names)
    document: Json = {"specs": list(map(_summary, specs))}
    if not as_json:
        rows = [(spec["name"], spec["path"], spec["variants"], spec["points"]) for spec in document["specs"]]
        print_table(f"{count(len(specs), 'valid spec')}", ["spec", "file", "variants", "tuning points"], rows, 2)
    missing: list[tuple[tuple[object, ...], Json]] = []
    if covered:
        release = _checked_release(cache)
        work = spec_targets(specs, targets, present_gpu(), "checking", Terminal())
        missing = [gap for spec, target in work for gap in _missing(spec, target, release)]
        document["release"] = release.id or None
        document["missing"] = [described for _, described in missing]
        if missing and not as_json:
            built = ", ".join(release.targets)
            title = f"Not served by release {release.id}, which was built for {built}" if built else "Not served"
            print_table(title, ["spec", "target", "op", "variant"], [row for row, _ in missing])
        elif not as_json:
            click.echo(f"release {release.id} serves it all on {', '.join(sorted({each.name for _, each in work}))}")
    if as_json:
        print_json(document)
    if missing:
        click.get_current_context().exit(1)


def _missing(spec: Spec, target: Target, release: Release) -> Iterator[tuple[tuple[object, ...], Json]]:
    """Each as a row and as JSON."""
    where = {"spec": spec.name, "target": target.name}
    for gap in gaps((request.variant for request in spec.requests), ops_of([spec]), release, target):
        yield (*where.values(), gap.op, gap), where | gap.to_json()
    for listing in unbuilt(spec.recording, release, target) if spec.recording else ():
        yield (*where.values(), listing.name, listing.variant), where | listing.to_json()


def _summary(spec: Spec) -> Json:
    variants: dict[object, str] = {request.variant: request.variant.op for request in spec.requests}
    variants |= {each.listing.digest: each.listing.name for each in (spec.recording.entries if spec.recording else ())}
    return {
        "name": spec.name,
        "path": spec.path,
        "targets": list(spec.targets),
        "ops": dict(collections.Counter(variants.values())),
        "variants": len(variants),
        "points": sum(request.bucket_count for request in spec.requests),
    }


def _checked_release(cache: Cache) -> Release:
    """The current release. A server could not load it with one library damaged, so that is an error here too."""
    if cache.is_absent():
        Terminal().notice(f"{cache} holds no release")
        return NO_RELEASE
    release, _ = cache.snapshot()
    return release
