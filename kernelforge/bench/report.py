"""The HTML report: one page that needs no other file, no script and no network."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from kernelforge.bench.plots import plot_series
from kernelforge.bench.tables import Table, describe_ceilings, host_table, op_table, points_by_op
from kernelforge.frontend.declaration import Op
from kernelforge.keys import Json, Key


class _Section(NamedTuple):
    op: str
    summary: str
    #: Each series' name and SVG.
    plots: list[tuple[str, str]]
    table: Table
    #: For each row, the speed-up over the best peer, or None where none ran.
    speedups: list[float | None]
    best_share: float


def _plots(op: Op, device: str, points: Sequence[Json]) -> Iterator[tuple[str, str]]:
    signature = op.signature
    if not signature.dims:
        return
    axis = signature.first_ranged or signature.dims[0].name
    series: dict[Key, list[Json]] = {}
    for point in sorted(points, key=Key.from_json):
        key = Key.from_json(point)
        series.setdefault(key._replace(dims=tuple(dim for dim in key.dims if dim[0] != axis)), []).append(point)
    for name, members in series.items():
        yield str(name), plot_series(f"{op.name} {name} on {device}", axis, members)


def render(document: Json, ops: Mapping[str, Op], specs: Sequence[str]) -> str:
    """The page for the document of `bench --json`."""
    sections = [
        _Section(
            op,
            ops[op].summary,
            list(_plots(ops[op], document["device"], points)),
            op_table(document, op, points),
            [point["speedup"] for point in points],
            max(point["share_of_roofline"] for point in points),
        )
        for op, points in points_by_op(document).items()
    ]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    return template.render(
        document, specs=specs, sections=sections, host=host_table(document), rates=describe_ceilings(document)
    )
