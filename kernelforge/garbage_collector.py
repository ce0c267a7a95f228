"""Keeping Python's garbage collector out of a server's start."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """For short work that makes many lasting objects, and so would set off the collector for nothing.

    Its full pass over a process that has imported torch takes about as long as all of `load` and the first call.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
