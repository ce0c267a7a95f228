"""The report's plots, as SVG. A series is the points of an op that differ only in one dimension."""

import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kernelforge.keys import Json

_OURS = "#0b62c4"
# These stay apart for readers who confuse red and green, and each has a marker of its own.
_OTHERS = (("#d55e00", "s"), ("#009e73", "^"), ("#cc79a7", "D"), ("#b88a00", "v"), ("#555555", "P"))
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
    "lines.markersize": 4,
}


def _columns(points: Sequence[Json], field: str) -> dict[str, list[float]]:
    """A field's times by name, with NaN at a point that lacks one."""
    names = dict.fromkeys(name for point in points for name in point[field])
    return {name: [point[field].get(name, float("nan")) for point in points] for name in names}


def _label_sizes(axes: Axes, places: Sequence[float], sizes: Sequence[int]) -> None:
    axes.set_xticks(places, list(map(str, sizes)), rotation=45 if len(sizes) > 6 else 0)
    axes.xaxis.set_minor_locator(ticker.NullLocator())


def _latency(axes: Axes, sizes: Sequence[int], points: Sequence[Json]) -> None:
    axes.plot(sizes, [point["microseconds"] for point in points], "o-", color=_OURS, label="kernelforge", zorder=3)
    if points[0]["without_pdl"]:
        axes.plot(sizes, [point["without_pdl"] for point in points], ".:", color=_OURS, label="without PDL")
    for index, (name, times) in enumerate(_columns(points, "peers").items()):
        color, marker = _OTHERS[index % len(_OTHERS)]
        axes.plot(sizes, times, color=color, marker=marker, linewidth=1, label=name)
    axes.set(title="Latency in µs (lower is better)", xscale="log", yscale="log")
    low, high = axes.get_ylim()
    # A narrow axis would make a few percent look like a gulf.
    margin = max(6 * low / high, 1) ** 0.5
    axes.set(xlim=(sizes[0] / 1.3, sizes[-1] * 1.3), ylim=(low / margin, high * margin))
    axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1,) if high > 300 * low else (1, 2, 5)))
    axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
    axes.yaxis.set_minor_locator(ticker.NullLocator())
    _label_sizes(axes, sizes, sizes)
    axes.legend(loc="upper left", bbox_to_anchor=(-0.05, -0.26), ncols=6)


def _bars(
    axes: Axes, sizes: Sequence[int], heights: Mapping[str, Sequence[float]], colors: Sequence[str], form: str
) -> None:
    width = 0.8 / len(heights)
    for index, (name, values) in enumerate(heights.items()):
        places = [place + (index + 0.5) * width - 0.4 for place in range(len(sizes))]
        bars = axes.bar(places, values, width, color=colors[index % len(colors)], label=name)
        if len(sizes) * len(heights) <= 10:
            axes.bar_label(bars, fmt=form, fontsize=8)
    axes.set_xlim(-0.7, len(sizes) - 0.3)
    _label_sizes(axes, range(len(sizes)), sizes)


def _strategies(axes: Axes, sizes: Sequence[int], points: Sequence[Json]) -> None:
    ratios = {
        name: [time / point["microseconds"] for time, point in zip(times, points, strict=True)]
        for name, times in _columns(points, "strategies").items()
    }
    _bars(axes, sizes, ratios, ("#3b3b58", "#8e8eb8", "#c9b79c", "#7a9e9f"), "{:.2f}")
    axes.set(title="Strategies: time over the served time", ylim=(0, 1.3 * axes.get_ylim()[1]))
    axes.legend(loc="upper left", ncols=2)


def _roofline(axes: Axes, sizes: Sequence[int], points: Sequence[Json]) -> None:
    shares = [point["share_of_roofline"] for point in points]
    _bars(axes, sizes, {"kernelforge": shares}, [_OURS], "{:.0%}")
    axes.set(title="Share of the measured roofline", ylim=(0, 1.1 * max(1, *shares)))
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))


def plot_series(title: str, axis: str, points: Sequence[Json]) -> str:
    """An <svg> element. `axis` is the dimension along which the points rise."""
    has_strategies = any(point["strategies"] for point in points)
    panels = [_latency, _strategies, _roofline] if has_strategies else [_latency, _roofline]
    sizes = [point["dims"][axis] for point in points]
    # The salt makes the ids repeatable, and distinct from those of the page's other plots.
    with matplotlib.rc_context(_STYLE | {"svg.hashsalt": title}):
        figure = Figure(figsize=(11, 3.8))
        figure.subplots_adjust(left=0.05, right=0.99, top=0.84, bottom=0.24, wspace=0.18)
        figure.suptitle(title, x=0.01, horizontalalignment="left", fontweight="bold")
        for panel, axes in zip(panels, figure.subplots(1, len(panels)), strict=True):
            panel(axes, sizes, points)
            axes.set_xlabel(axis)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    # Every plot numbers its groups from 1, and a page may not repeat an id.
    return re.sub(r'<g id="[^"]*"', "<g", text.getvalue()[text.getvalue().index("<svg") :])
