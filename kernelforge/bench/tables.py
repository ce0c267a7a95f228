"""The tables of a benchmark, which the terminal and the report both show."""

import itertools
from typing import NamedTuple

from kernelforge.keys import Json, Key
from kernelforge.store.release import describe_origin

_RATES = {
    "vs best peer": ("speedup", "{:.2f}x"),
    "GB/s": ("gb_per_second", "{:,.0f}"),
    "TFLOP/s": ("tflops", "{:,.4g}"),
    "of roofline": ("share_of_roofline", "{:.0%}"),
}
_CEILINGS = {
    "copy_gb_per_second": "copy {:,.0f} GB/s",
    "matmul_tflops": "matmul {:,.4g} TFLOP/s",
    "fp8_matmul_tflops": "FP8 matmul {:,.4g} TFLOP/s",
}


class Table(NamedTuple):
    title: str
    headers: list[str]
    rows: list[list[str]]
    #: The index of the first column of numbers.
    numbers_from: int
    notes: list[str]


def _cell(form: str, value: float | None) -> str:
    return "-" if value is None else form.format(value)


def describe_ceilings(document: Json) -> str:
    return ", ".join(_CEILINGS[name].format(rate) for name, rate in document["ceilings"].items())


def points_by_op(document: Json) -> dict[str, list[Json]]:
    return {op: list(points) for op, points in itertools.groupby(document["points"], lambda point: point["op"])}


def op_table(document: Json, op: str, points: list[Json]) -> Table:
    times = [
        {"kernelforge": p["microseconds"], "no PDL": p["without_pdl"], **p["strategies"], **p["peers"]} for p in points
    ]
    columns = list(dict.fromkeys(name for each in times for name, value in each.items() if value))
    borrowed = [point for point in points if point["tuned_on"] != document["device"] or point["stale"]]
    rows = [
        [f"{Key.from_json(point)}{' *' if point in borrowed else ''}"]
        + [_cell("{:,.2f}", each.get(name)) for name in columns]
        + [_cell(form, point[name]) for name, form in _RATES.values()]
        for point, each in zip(points, times, strict=True)
    ]
    origins = sorted({describe_origin(point["tuned_on"], point["stale"]) for point in borrowed})
    notes = [f"* {' or '.join(origins)}; `kernelforge tune` tunes it here"] if origins else []
    notes += [f"peer {peer}: {reason}" for peer, reason in document["absent_peers"][op].items()]
    workload = f", workload {document['workloads'][op]}" if op in document["workloads"] else ""
    return Table(f"{op} on {document['device']}{workload}, µs a call", ["point", *columns, *_RATES], rows, 1, notes)


def host_table(document: Json) -> Table:
    rows = []
    for time in document["host"]:
        ours, torch = time["microseconds"], time["torch_microseconds"]
        figures = f"{ours:,.2f}", _cell("{:,.2f}", torch), _cell("{:.2f}x", ours / torch if torch else None)
        rows.append([time["key"]["op"], str(Key.from_json(time["key"])), time["call"], *figures])
    return Table("Host µs an eager call", ["op", "point", "call", "kernelforge", "torch", "ratio"], rows, 3, [])
