"""What kernels can be compiled for, and which devices run each target's code."""

from collections.abc import Iterable
from typing import NamedTuple


class Target(NamedTuple):
    name: str
    capability: tuple[int, int] = (0, 0)
    shared_bytes: int = 0  # the most shared memory that one block can have

    @property
    def is_cuda(self) -> bool:
        return self.name != "cpu"

    @property
    def has_pdl(self) -> bool:
        return self.capability >= (9, 0)

    def runs_on(self, capability: tuple[int, int]) -> bool:
        """Code for an `a` target runs on that chip alone; other code also runs on later chips of its major version.

        For an `f` target, those chips are its family.
        """
        if self.name.endswith("a"):
            return capability == self.capability
        return capability[0] == self.capability[0] and capability >= self.capability


CPU = Target("cpu")
TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", (8, 0), 163 * 1024),
        Target("sm_86", (8, 6), 99 * 1024),
        Target("sm_89", (8, 9), 99 * 1024),
        Target("sm_90a", (9, 0), 227 * 1024),
        Target("sm_100a", (10, 0), 227 * 1024),
        Target("sm_100f", (10, 0), 227 * 1024),
        Target("sm_120a", (12, 0), 99 * 1024),
        Target("sm_120f", (12, 0), 99 * 1024),
        CPU,
    )
}


def best_target(capability: tuple[int, int], names: Iterable[str] = TARGETS) -> Target | None:
    """The newest of the named targets that runs on a device, and its own before its family's. A CPU is (0, 0)."""
    usable = [TARGETS[name] for name in names if name in TARGETS and TARGETS[name].runs_on(capability)]
    return max(usable, key=lambda target: (target.capability, target.name.endswith("a")), default=None)
