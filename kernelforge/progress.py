"""How long work tells its caller what is happening. The command line shows it; by default nothing does."""

import contextlib
from collections.abc import Callable, Iterator


class Progress:
    @contextlib.contextmanager
    def task(self, label: str, steps: int) -> Iterator[Callable[[], None]]:
        """Yield a function to call after each step."""
        yield lambda: None

    def notice(self, text: str) -> None:
        """Say something that the user should know, but that stops nothing."""


SILENT = Progress()
