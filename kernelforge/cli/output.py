"""Tables, JSON, notices and progress bars. Text is never read as markup, so a user's names print as they are."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

import click

from kernelforge.errors import printable
from kernelforge.progress import Progress
from kernelforge.store.release import Choice, describe_origin


def print_json(document: object) -> None:
    click.echo(json.dumps(document, indent=2))


def print_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[object]], numbers_from: int = 99) -> None:
    """Columns from the index `numbers_from` are aligned right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, header in enumerate(headers):
        table.add_column(Text(header), justify="right" if index >= numbers_from else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    # Into a file or a pipe, each row stays on one line.
    console = Console(width=None if sys.stdout.isatty() else 1000)
    console.print(Text(printable(title), style="bold"), soft_wrap=True)
    console.print(table)
    console.print()


def origin(choice: Choice) -> str:
    return describe_origin(choice.tuned_on, choice.stale)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + "s" * (number != 1)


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
