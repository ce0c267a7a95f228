"""The tune command."""

import math
import time
from collections.abc import Sequence

import click

from kernelforge.cli import options
from kernelforge.cli.build_report import build_json, fail_for_unbuilt, print_build
from kernelforge.cli.output import Terminal, count, print_json, print_table
from kernelforge.compiler.build import Builder
from kernelforge.compiler.candidates import missing_tool
from kernelforge.compiler.target_choice import measurable, measured_target
from kernelforge.errors import BuildError, printable
from kernelforge.frontend.declaration import TracedOp
from kernelforge.keys import Json
from kernelforge.spec import find_specs, ops_of
from kernelforge.store import tuning
from kernelforge.store.cache import Cache
from kernelforge.targets import CPU, Target
from kernelforge.tuner.search import Search, Tuned
from kernelforge.tuner.worker_devices import open_devices

_FAILURES_SHOWN = 5
_EACH_OTHER = "each other: with no reference, the first one stands for it, as TileLang compiles that"
_MOST_SECONDS = 1_000_000


def _seconds(text: str) -> float:
    seconds = float(text)
    if not (math.isfinite(seconds) and 0 < seconds <= _MOST_SECONDS):
        raise ValueError(f"{printable(text)} is not above 0 and at most {_MOST_SECONDS:,}")
    return seconds


@click.command()
@options.specs
@options.device_target
@click.option("--force", is_flag=True, help="Also measure the points that the cache has current records for.")
@click.option("--budget", type=_seconds, metavar="SECONDS", help="Stop measuring then. Another run goes on from there.")
@click.option(
    "--timeout",
    type=_seconds,
    metavar="SECONDS",
    help="When a config is taken to hang. Default: 30, or more for much work.",
)
@click.option("--gpu", metavar="MODEL", help="The model to measure, such as H100, where a cluster has several.")
@options.ray
@options.jobs
@options.common
def tune(
    spec_names: Sequence[str],
    target: Target | None,
    force: bool,
    budget: float | None,
    timeout: float | None,
    gpu: str | None,
    address: str | None,
    jobs: int | None,
    cache: Cache,
    as_json: bool,
) -> None:
    """Check and time configs on this device, and build the winners."""
    deadline = None if budget is None else time.monotonic() + budget
    specs, terminal = find_specs(spec_names), Terminal()
    wanted = measured_target(specs, target)
    with options.joined(address) as cluster:
        with open_devices(cluster, wanted, gpu) as devices:
            model, target, _ = devices.machine
            if wanted is None and target == CPU:
                terminal.notice("found no GPU, so this measures the cpu target")
            # Recordings alone are just built.
            specs = specs if all(spec.recording for spec in specs) else measurable(specs, target, terminal)
            builder = Builder(cache, models=[model], jobs=jobs, cluster=cluster, progress=terminal)
            tuned = Search(builder, specs, devices, timeout=timeout).run(force=force, deadline=deadline)
        _report_problems(tuned, terminal)
        built = None if missing_tool(target) else builder.build([(spec, target) for spec in specs])
    if not built:
        terminal.notice(
            "there is no compiler here, so nothing was built; on a machine that has one, run `kernelforge merge` on"
            f" a copy of {cache.tuning}, and then `kernelforge build`"
        )
    checks = {op.name: op.checked_against or _EACH_OTHER for op in ops_of(specs).values() if isinstance(op, TracedOp)}
    if as_json:
        points = [_point_json(*outcome) for outcome in tuned.outcomes]
        release = build_json(built, cache) if built else {"release": None}
        print_json({"device": model, "points": points, "left": tuned.left, "checked_against": checks, **release})
    else:
        _print_winners(tuned, model)
        for name, against in checks.items():
            click.echo(f"the configs of {name} were checked against {printable(against)}")
        if built:
            print_build(built, cache)
    if built:
        fail_for_unbuilt(built)


def _report_problems(tuned: Tuned, terminal: Terminal) -> None:
    rejections: dict[str, list[str]] = {}
    for record in (outcome.record for outcome in tuned.outcomes if outcome.measured):
        for config, reason in record.rejected.items():
            rejections.setdefault(f"{record.key.op} {record.key.dtype} {config}", []).append(reason)
    for name, (reason, *others) in rejections.items():
        more = f" (and at {count(len(others), 'more point')})" if others else ""
        terminal.notice(f"rejected {name}{more}: {' '.join(reason.splitlines()[:3])}")
    if tuned.left:
        terminal.notice(f"the budget ran out with {count(tuned.left, 'point')} left; another run goes on from here")
    if failures := tuned.failures:
        lines = list(failures[:_FAILURES_SHOWN])
        if len(failures) > _FAILURES_SHOWN:
            lines.append(f"and {len(failures) - _FAILURES_SHOWN:,} more")
        raise BuildError("\n".join([*lines, "the records are kept, and nothing was built"]))


def _point_json(record: tuning.Record, measured: bool) -> Json:
    return {"rejected": [], **record.to_json(), "measured": measured}


def _print_winners(tuned: Tuned, model: str) -> None:
    rows = [
        (record.key.op, record.key, best.config, f"{best.microseconds:,.2f}", f"{best.error:.2f}", len(record.rejected))
        for record, _ in tuned.outcomes
        for best in record.timings[:1]
    ]
    print_table(f"Winners on {model}", ["op", "point", "config", "µs", "error/tolerance", "rejected"], rows, 3)
    if skipped := sum(not outcome.measured for outcome in tuned.outcomes):
        click.echo(f"{count(skipped, 'point')} already had current records; --force measures them again.\n")
