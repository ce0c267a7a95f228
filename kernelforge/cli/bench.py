"""The bench command."""

import contextlib
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from kernelforge.bench.selection import select_points
from kernelforge.bench.tables import describe_ceilings, host_table, op_table, points_by_op
from kernelforge.cli import options
from kernelforge.cli.output import Terminal, print_json, print_table
from kernelforge.compiler import toolchain
from kernelforge.compiler.build import Builder
from kernelforge.compiler.target_choice import measurable, measured_target
from kernelforge.errors import printable, quote, unknown_name
from kernelforge.keys import Json
from kernelforge.spec import find_specs, ops_of
from kernelforge.store import files
from kernelforge.store.cache import Cache
from kernelforge.targets import CPU, Target


@click.command()
@options.specs
@options.device_target
@click.option(
    "--at", "filters", metavar="DIM=N[,N...]", multiple=True, help="Repeatable: measure at these sizes of a dimension."
)
@click.option("--workload", metavar="NAME", help="For ops whose time depends on their inputs' values: which to time.")
@click.option(
    "--report",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.html",
    help="Also write a page with tables and plots.",
)
@options.jobs
@options.common
def bench(
    spec_names: Sequence[str],
    target: Target | None,
    filters: Sequence[str],
    workload: str | None,
    report: Path | None,
    jobs: int | None,
    cache: Cache,
    as_json: bool,
) -> None:
    """Time each tuning point beside torch and other peers."""
    specs, terminal = find_specs(spec_names), Terminal()
    wanted, ops = _wanted_sizes(filters), ops_of(specs)
    with options.blamed_on("--at"):
        points = select_points(specs, wanted)
    if report:
        _check_report(report)
    with contextlib.redirect_stdout(sys.stderr):
        from kernelforge.bench.document import to_document
        from kernelforge.bench.run import benchmark
        from kernelforge.tuner.device import find_device

        known = [name for op in sorted({key.op for key in points}) for name in ops[op].reference().workloads]
        if workload is not None and workload not in known:
            problem = unknown_name("this benchmark", "workload", workload, known)
            raise click.BadParameter(problem, param_hint="--workload")
        target = measured_target(specs, target)
        device = find_device(target)
        if target is None and device.target == CPU:
            terminal.notice("torch finds no GPU, so this measures the cpu target")
        specs = measurable(specs, device.target, terminal)
        with options.blamed_on("--at"):
            points = select_points(specs, wanted)
        builder = Builder(cache, models=[device.model], jobs=jobs, progress=terminal)
        document = to_document(benchmark(builder, specs, device, points, workload), ops)
    if as_json:
        print_json(document)
    else:
        _print(document)
    if report:
        from kernelforge.bench.report import render

        files.write(report.resolve(), render(document, ops, [printable(spec.name) for spec in specs]).encode())
        terminal.notice(f"wrote {report}")


def _check_report(path: Path) -> None:
    """Fail now, and not after minutes of measuring."""
    toolchain.package_folder("matplotlib")
    path = path.resolve()
    folder = next(parent for parent in path.parents if os.path.exists(parent))
    if os.path.exists(path) and not path.is_file():
        raise click.BadParameter(f"{printable(str(path))} is not a plain file", param_hint="--report")
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise click.BadParameter(f"{printable(str(folder))} is not a folder that can be written", param_hint="--report")


def _wanted_sizes(filters: Sequence[str]) -> dict[str, set[int]]:
    wanted: dict[str, set[int]] = {}
    for text in filters:
        if not (match := re.fullmatch(r"(\w+)=([0-9]{1,18}(?:,[0-9]{1,18})*)", text)):
            raise click.BadParameter(f"{quote(text)} is not of the form batch=1,8", param_hint="--at")
        wanted.setdefault(match[1], set()).update(map(int, match[2].split(",")))
    return wanted


def _print(document: Json) -> None:
    tables = [op_table(document, op, points) for op, points in points_by_op(document).items()]
    for table in (*tables, host_table(document)):
        print_table(table.title, table.headers, table.rows, table.numbers_from)
        if table.notes:
            click.echo("".join(f"{printable(note)}\n" for note in table.notes))
    click.echo(f"ceilings: {describe_ceilings(document)}")
    click.echo("versions: " + ", ".join(f"{tool} {version}" for tool, version in document["versions"].items()))
