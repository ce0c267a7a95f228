"""What a spec says of a function, as plain data."""

from typing import NamedTuple

from kernelforge.keys import Options


class JitEntry(NamedTuple):
    """A place is `module:name` or `file.py:name`. Every argument's value is text, as signature/literals.py spells it."""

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
