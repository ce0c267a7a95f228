"""What the tuner asks of a worker, and what it hears back."""

from typing import NamedTuple

from kernelforge.compiler.candidates import Candidates
from kernelforge.frontend.loader import Parcel
from kernelforge.keys import Config, Key
from kernelforge.store.tuning import Timing
from kernelforge.targets import Target

PRELOADED = "kernelforge.tuner.measuring"


class Machine(NamedTuple):
    model: str
    target: Target
    torch: str


class Job(NamedTuple):
    """One tuning point."""

    op: Parcel
    target: Target
    key: Key
    #: The keys to check at.
    ends: tuple[Key, ...]
    library: Candidates
    configs: tuple[Config, ...]
    #: The sets of configs that each need a winner.
    classes: tuple[tuple[Config, ...], ...]
    holder: Config
    #: The seconds after which a config is taken to hang. None means a limit that grows with the work.
    timeout: float | None


class Measured(NamedTuple):
    #: The best right config of each strategy, winner first.
    timings: tuple[Timing, ...]
    rejected: dict[Config, str]
