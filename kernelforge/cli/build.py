"""The build command."""

import functools
import gc
from collections.abc import Sequence

import click

from kernelforge.cli import options
from kernelforge.cli.build_report import report_build
from kernelforge.cli.output import Terminal
from kernelforge.compiler.build import Builder
from kernelforge.compiler.choose import Chooser, names_model
from kernelforge.compiler.gpu import present_gpu
from kernelforge.compiler.target_choice import preferred_models, spec_targets
from kernelforge.errors import quote
from kernelforge.spec import find_specs
from kernelforge.store.cache import Cache
from kernelforge.targets import TARGETS, Target


@click.command()
@options.specs
@options.targets
@options.gpu
@click.option("--candidates", is_flag=True, help="Also compile every config, so that `tune` needs no compiler.")
@options.ray
@options.jobs
@options.common
def build(
    spec_names: Sequence[str],
    targets: Sequence[Target],
    gpu: str | None,
    candidates: bool,
    address: str | None,
    jobs: int | None,
    cache: Cache,
    as_json: bool,
) -> None:
    """Compile what is missing and publish a release.

    SPEC is a file, a folder or the name of a built-in spec. None means all the built-in ones.
    """
    # A large spec is many small tuples, which Python's collector would otherwise go over again and again.
    click.get_current_context().call_on_close(functools.partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(100_000)
    specs, terminal, present = find_specs(spec_names), Terminal(), present_gpu()
    work = spec_targets(specs, targets, present, "building", terminal)
    with options.joined(address) as cluster:
        builder = Builder(cache, models=preferred_models(gpu, present), jobs=jobs, cluster=cluster, progress=terminal)
        # These come first, so that they are there even if the untuned default does not compile.
        if candidates:
            from kernelforge.compiler.candidates import store_candidates

            store_candidates(builder, work)
        built = builder.build(work)
    if gpu:
        choosers = [Chooser(cache, op, TARGETS[target], []) for op, target in built.planned]
        known = sorted({model for chooser in choosers for model in chooser.models})
        if not any(names_model(gpu, model) for model in known):
            terminal.notice(f"no tuning records for {quote(gpu)}; these ops have them for {', '.join(known) or 'none'}")
    report_build(built, cache, as_json)
