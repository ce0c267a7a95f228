"""What a spec says of a function, as plain data."""

from typing import NamedTuple

from kernelforge.keys import Options

#: As it is written; with a wait for PDL at its start; and with that and a signal that lets the next kernel start.
STRATEGIES = {"plain": None, "wait": False, "wait_and_signal": True}


class JitEntry(NamedTuple):
    """A place is `module:name` or `file.py:name`. Each argument's value is text, as in signature/literals.py."""

    name: str
    place: str
    #: The spec's, to which files are relative.
    folder: str
    #: The arguments of each variant, sorted by name.
    variants: tuple[Options, ...]
    #: The run-time sizes that the spec bounds.
    dynamic: tuple[str, ...]
    #: Each tuned argument with its values. None leaves them to `@tilelang.autotune`, if the function has that.
    tune: tuple[tuple[str, tuple[str, ...]], ...] | None
    reference: str | None
    inputs: str | None
