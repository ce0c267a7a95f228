"""The releases that this process has loaded, as the calls in a graph need them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from kernelforge.signature import Signature
from kernelforge.store.release import Release


class Load(NamedTuple):
    """What one call of `load` made."""

    release: Release
    on_miss: str
    pdl: bool
    #: Given an op's name, its signature, also for a built-in or installed op that was not built.
    signature_of: Callable[[str], Signature | None]
    #: Given an op's name, a function that runs it and never hands the call to a tracer.
    function_of: Callable[[str], Callable[..., Any]]
    supports: Callable[..., bool]


# A saved graph may run when nobody holds a release any more, so the latest load of each with each setting is kept.
_latest: dict[tuple[str, str, bool], Load] = {}
#: What was chosen from those loads for the graphs that were traced elsewhere. Each load starts it afresh.
choices: dict[tuple[str, str], Callable[..., Any]] = {}


def remember(load: Load) -> None:
    _latest[load.release.id, load.on_miss, load.pdl] = load
    choices.clear()


def remembered() -> list[Load]:
    """In an order that does not depend on that of loading."""
    return [load for _, load in sorted(_latest.copy().items())]
