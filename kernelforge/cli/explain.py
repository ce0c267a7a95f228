"""The explain command."""

from collections.abc import Sequence

import click

from kernelforge.cli import options
from kernelforge.cli.output import Terminal, count, print_json
from kernelforge.compiler import explain as explaining
from kernelforge.compiler.build import Builder
from kernelforge.compiler.gpu import present_gpu
from kernelforge.compiler.target_choice import preferred_models, spec_targets
from kernelforge.errors import printable
from kernelforge.spec import find_specs
from kernelforge.store.cache import Cache
from kernelforge.targets import Target

_REASONS_SHOWN = 10


@click.command()
@options.specs
@options.targets
@options.gpu
@options.common
def explain(spec_names: Sequence[str], targets: Sequence[Target], gpu: str | None, cache: Cache, as_json: bool) -> None:
    """Say what `build` would rebuild, and why."""
    specs, present = find_specs(spec_names), present_gpu()
    builder = Builder(cache, models=preferred_models(gpu, present))
    changes = explaining.explain(builder, spec_targets(specs, targets, present, "explaining", Terminal()))
    if as_json:
        print_json({"libraries": [change._asdict() for change in changes]})
        return
    for change in changes:
        kernels, reasons = count(change.to_compile, "kernel"), change.reasons
        work = {"keep": "up to date", "remove": "remove", "build": f"compile {kernels}, and link"}
        click.echo(f"{change.op} for {change.target}: {work[change.action]}")
        for reason in reasons[:_REASONS_SHOWN]:
            click.echo(f"  {printable(reason)}")
        if len(reasons) > _REASONS_SHOWN:
            click.echo(f"  and {len(reasons) - _REASONS_SHOWN:,} more; --json lists them all")
