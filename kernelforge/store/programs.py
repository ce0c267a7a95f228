"""How a recording's index and a manifest describe a program that somebody else's code traced."""

from collections.abc import Iterable
from typing import NamedTuple

from kernelforge.errors import printable
from kernelforge.keys import Json


class Listing(NamedTuple):
    #: It alone identifies the program. The next three are for people.
    digest: str
    function: str
    #: The compile-time arguments, and the values that a closure holds.
    arguments: Json
    tensors: str
    #: For the winner of TileLang's autotuner: its `config`, the `call` that it won, and the latencies.
    winner: Json | None = None
    #: In a library: the index of its kernel, or else why it has none.
    kernel: int | None = None
    failure: str = ""
    #: In a library: whether a callback of the program's had changed the CUDA that was compiled.
    is_rewritten: bool = False

    @property
    def name(self) -> str:
        """Without its module: a script is `__main__` in one run and a module in another, and a spec may name a file."""
        return self.function.rpartition(":")[2]

    @property
    def call(self) -> str:
        arguments = ", ".join(f"{name}={value}" for name, value in self.arguments.items())
        return printable(f"{self.function}({arguments})")

    @property
    def variant(self) -> str:
        """What tells it from others of its function, for a table."""
        return printable(" ".join(f"{name}={value}" for name, value in self.arguments.items()) or self.tensors)

    def differences(self, other: "Listing") -> list[str]:
        """Each of the other's arguments that is not as here."""
        names = {**other.arguments, **self.arguments}
        differing = [name for name in names if self.arguments.get(name) != other.arguments.get(name)]
        return [printable(f"{name}={other.arguments.get(name, 'nothing')}") for name in differing]

    def nearest(self, others: Iterable["Listing"]) -> "Listing | None":
        """Of some variants of its function, the one that differs least."""

        def distance(other: Listing) -> tuple[int, bool, float]:
            pairs = [(value, other.arguments.get(name)) for name, value in self.arguments.items()]
            gap = sum(abs(a - b) for a, b in pairs if isinstance(a, int | float) and isinstance(b, int | float))
            return len(self.differences(other)), other.tensors != self.tensors, gap

        return min(others, key=distance, default=None)

    def to_json(self) -> Json:
        defaults = self._field_defaults
        return {
            name: value for name, value in self._asdict().items() if name not in defaults or value != defaults[name]
        }

    @staticmethod
    def from_json(data: Json) -> "Listing":
        listing = Listing(**data)
        kinds = str, str, dict, str, dict | None, int | None, str, bool
        if not all(map(isinstance, listing, kinds)):
            raise ValueError("a program's entry has a value of the wrong type")
        return listing
