"""Draw the README's plot of a decode step, from the table in docs/performance.md.

python tools/plot_step.py
"""

from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
MODELS = ("Qwen3-8B-FP8 (H100)", "Llama-3-8B (H200)", "Qwen3-30B-A3B, 24 layers (H200)")
_WIDTH = 0.38
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "step",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


class Step(NamedTuple):
    """Times are ms."""

    batch: int
    stock: float
    ours: float
    speed_up: str
    limit: float


def read_steps(model: str) -> list[Step]:
    section = (DOCS / "performance.md").read_text(encoding="utf-8").partition("## A decode step in vLLM")[2]
    table = section[section.index("| Model | Batch |") :].partition("\n\n")[0]
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines()]
    return [
        Step(int(batch), float(stock), float(ours), speed_up, float(limit))
        for name, batch, stock, ours, speed_up, limit, *_ in rows
        if name == model
    ]


def _draw(axes: Axes, model: str) -> None:
    steps = read_steps(model)
    places = range(len(steps))
    left, right = ([place + side * _WIDTH / 2 for place in places] for side in (-1, 1))
    axes.bar(left, [step.stock for step in steps], _WIDTH, color="#b4b4b4", label="Stock vLLM")
    ours = axes.bar(right, [step.ours for step in steps], _WIDTH, color="#4a94e0", label="With kernelforge")
    axes.bar_label(ours, [step.speed_up for step in steps], padding=2)
    starts, ends = ([place + side * 1.1 * _WIDTH for place in places] for side in (-1, 1))
    limits = [step.limit for step in steps]
    axes.hlines(limits, starts, ends, color="black", label="The memory's limit: the time to read what a step needs")
    axes.set_xticks(places, [f"batch {step.batch}" for step in steps])
    axes.set_title(model)


def main() -> None:
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(10, 3.4), layout="constrained")
        panels = figure.subplots(1, len(MODELS), sharey=True)
        for axes, model in zip(panels, MODELS, strict=True):
            _draw(axes, model)
        panels[0].set_ylabel("ms for a decode step")
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
        figure.savefig(DOCS / "decode_step.svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


if __name__ == "__main__":
    main()
