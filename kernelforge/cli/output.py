"""Tables, JSON, notices and progress bars. Text is never read as markup, so a user's names print as they are."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

import click

from kernelforge.errors import printable
from kernelforge.progress import Progress
from kernelforge.store.release import Choice, describe_origin

#: rich takes about a millisecond a row.
_MOST_FOLDED_ROWS = 200


def print_json(document: object) -> None:
    click.echo(json.dumps(document, indent=2))


def _cell(value: object) -> str:
    """What stdout's encoding lacks is spelled out here already, so that it counts towards the column's width."""
    encoding = sys.stdout.encoding or "utf-8"
    return printable(str(value)).encode(encoding, "backslashreplace").decode(encoding)


def print_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[object]], numbers_from: int = 99) -> None:
    """Columns from the index `numbers_from` are aligned right."""
    cells = [list(map(_cell, row)) for row in rows]
    if sys.stdout.isatty() and len(cells) <= _MOST_FOLDED_ROWS:
        _print_folded(printable(title), headers, cells, numbers_from)
        return
    # Into a file or a pipe, each row stays on one line.
    widths = [max(map(len, column)) for column in zip(headers, *cells, strict=True)]

    def line(row: Sequence[str]) -> str:
        places = enumerate(zip(row, widths, strict=True))
        return "   ".join(
            text.rjust(width) if at >= numbers_from else text.ljust(width) for at, (text, width) in places
        )

    lines = [printable(title), line(headers), "-" * len(line(headers)), *map(line, cells), ""]
    click.echo("\n".join(each.rstrip() for each in lines))


def _print_folded(title: str, headers: Sequence[str], cells: Iterable[Sequence[str]], numbers_from: int) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, header in enumerate(headers):
        table.add_column(Text(header), justify="right" if index >= numbers_from else "left", overflow="fold")
    for row in cells:
        table.add_row(*map(Text, row))
    console = Console()
    console.print(Text(title, style="bold"), soft_wrap=True)
    console.print(table)
    console.print()


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


def origin(choice: Choice) -> str:
    return describe_origin(choice.tuned_on, choice.stale)


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


class Terminal(Progress):
    """Progress on stderr: a bar on a terminal, and one line otherwise."""

    @contextlib.contextmanager
    def task(self, label: str, steps: int) -> Iterator[Callable[[], None]]:
        if not steps or not sys.stderr.isatty():
            if steps:
                click.echo(f"{label}: {count(steps, 'step')}", err=True)
            yield lambda: None
            return
        from rich import progress
        from rich.console import Console

        columns = progress.TextColumn(label), progress.BarColumn(), progress.MofNCompleteColumn()
        # It redraws only between steps: a thread that did so would disturb timings.
        bar = progress.Progress(
            *columns, progress.TimeElapsedColumn(), console=Console(stderr=True), auto_refresh=False
        )
        with bar:
            task = bar.add_task(label, total=steps)
            yield lambda: bar.update(task, advance=1, refresh=True)

    def notice(self, text: str) -> None:
        click.echo(f"note: {printable(text)}", err=True)
