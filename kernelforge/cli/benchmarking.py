"""The bench command."""

import contextlib
import itertools
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from kernelforge.cli import options
from kernelforge.cli.building import measuring_device
from kernelforge.cli.output import Terminal, origin, print_json, print_table
from kernelforge.compiler.build import Builder
from kernelforge.errors import quote, unknown_name
from kernelforge.keys import Json, Key
from kernelforge.ops import known_ops
from kernelforge.spec import Spec, find_specs
from kernelforge.store.cache import Cache
from kernelforge.targets import Target

if TYPE_CHECKING:
    from kernelforge.bench.run import Results, Row


@click.command()
@options.specs
@options.device_target
@click.option(
    "--at", "filters", metavar="DIM=N[,N...]", multiple=True, help="Repeatable: only the points with these sizes."
)
@click.option("--workload", metavar="NAME", help="For ops whose time depends on their inputs' values: which to time.")
@options.jobs
@options.common
def bench(
    spec_names: Sequence[str],
    target: Target | None,
    filters: Sequence[str],
    workload: str | None,
    jobs: int | None,
    cache: Cache,
    as_json: bool,
) -> None:
    """Time each tuning point beside torch and other peers."""
    specs, terminal = find_specs(spec_names), Terminal()
    points = _points(specs, filters)
    with contextlib.redirect_stdout(sys.stderr):
        from kernelforge.bench.run import benchmark

        known = [name for op in sorted({key.op for key in points}) for name in known_ops()[op].reference().workloads]
        if workload is not None and workload not in known:
            problem = unknown_name("this benchmark", "workload", workload, known)
            raise click.BadParameter(problem, param_hint="--workload")
        device = measuring_device(specs, target, terminal)
        builder = Builder(cache, models=[device.model], jobs=jobs, progress=terminal)
        results = benchmark(builder, specs, device, points, workload)
    if as_json:
        print_json(_json(results))
    else:
        _print(results)


def _points(specs: Sequence[Spec], filters: Sequence[str]) -> dict[Key, tuple[str, ...]]:
    points = {b.highest: request.strategies for spec in specs for request in spec.requests for b in request.buckets()}
    dims = dict.fromkeys(name for key in points for name, _ in key.dims)
    wanted: dict[str, set[int]] = {}
    for text in filters:
        if not (match := re.fullmatch(r"(\w+)=([0-9]{1,18}(?:,[0-9]{1,18})*)", text)):
            raise click.BadParameter(f"{quote(text)} is not of the form batch=1,8", param_hint="--at")
        if match[1] not in dims:
            raise click.BadParameter(unknown_name("this benchmark", "dimension", match[1], dims), param_hint="--at")
        wanted.setdefault(match[1], set()).update(map(int, match[2].split(",")))
    chosen = {key: value for key, value in points.items() if all(n in wanted.get(dim, [n]) for dim, n in key.dims)}
    for dim, sizes in wanted.items():
        if missing := sizes - {dict(key.dims).get(dim) for key in chosen}:
            known = ", ".join(map(str, sorted({size for key in points for name, size in key.dims if name == dim})))
            problem = f"no tuning point has {dim}={min(missing)} and fits the rest; {dim} has points at {known}"
            raise click.BadParameter(problem, param_hint="--at")
    return chosen


def _rates(row: "Row", results: "Results") -> dict[str, float | None]:
    bandwidth, tflops = row.bytes_moved / row.microseconds / 1e3, row.flops / row.microseconds / 1e6
    return {
        "speedup": min(row.peers.values()) / row.microseconds if row.peers else None,
        "gb_per_second": bandwidth,
        "share_of_copy": bandwidth / results.ceilings.copy_gb_per_second,
        "tflops": tflops,
    }


def _json(results: "Results") -> Json:
    points = [
        {**row.key.to_json(), "config": row.choice.config.to_json(), "tuned_on": row.choice.tuned_on}
        | {name: getattr(row, name) for name in ("microseconds", "without_pdl", "strategies", "peers")}
        | _rates(row, results)
        for row in results.rows
    ]
    return {
        "device": results.device.model,
        "target": results.device.target.name,
        "versions": results.device.versions(),
        "ceilings": results.ceilings._asdict(),
        "points": points,
        "host": [{**time._asdict(), "key": time.key.to_json()} for time in results.host],
        "absent_peers": results.absent,
        "workloads": results.workloads,
    }


def _cell(form: str, value: float | None) -> str:
    return "-" if value is None else form.format(value)


def _print(results: "Results") -> None:
    for op, group in itertools.groupby(results.rows, lambda row: row.key.op):
        rows = list(group)
        times = [
            {"kernelforge": row.microseconds, "no PDL": row.without_pdl, **row.strategies, **row.peers} for row in rows
        ]
        columns = list(dict.fromkeys(name for each in times for name, value in each.items() if value))
        cells = [
            [f"{row.key}{' *' * (row.choice.tuned_on != results.device.model or row.choice.stale)}"]
            + [_cell("{:,.2f}", each.get(name)) for name in columns]
            + list(map(_cell, ("{:.2f}x", "{:,.0f}", "{:.0%}", "{:.3g}"), _rates(row, results).values()))
            for row, each in zip(rows, times, strict=True)
        ]
        headers = ["point", *columns, "vs best peer", "GB/s", "of copy", "TFLOP/s"]
        workload = f", workload {results.workloads[op]}" if op in results.workloads else ""
        print_table(f"{op} on {results.device.model}{workload}, µs a call", headers, cells, 1)
        if others := sorted({origin(row.choice) for row, line in zip(rows, cells, strict=True) if "*" in line[0]}):
            click.echo(f"* {' or '.join(others)}; `kernelforge tune` tunes it here")
        for peer, reason in results.absent[op].items():
            click.echo(f"peer {peer}: {reason}")
        click.echo()

    host = [
        (key.op, key, call, f"{ours:,.2f}", _cell("{:,.2f}", torch), _cell("{:.2f}x", torch and ours / torch))
        for key, call, ours, torch in results.host
    ]
    print_table("Host µs an eager call", ["op", "point", "call", "kernelforge", "torch", "ratio"], host, 3)
    copy, matmul = results.ceilings
    click.echo(f"ceilings: copy {copy:,.0f} GB/s, matmul {matmul:,.3g} TFLOP/s")
    click.echo("versions: " + ", ".join(f"{tool} {version}" for tool, version in results.device.versions().items()))
