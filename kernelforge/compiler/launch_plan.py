"""A launch plan: what the host does for one call of one kernel, as data. host_ir.py reads it, and glue.py prints it.

Its expressions have a `Place` where they use something that the call supplies.
"""

from typing import NamedTuple, Protocol

from kernelforge.signature import DTYPES
from kernelforge.signature.expressions import Expr

#: The dtypes that a launch can pass.
C_TYPES = {
    "handle": "void *",
    "bool": "bool",
    "float32": "float",
    "float64": "double",
    **{name: f"{name}_t" for name, dtype in DTYPES.items() if dtype.kind in ("int", "uint")},
}
Extent = tuple[Expr, Expr, Expr]


class Names(Protocol):
    """Those of a call's parameters, by their numbers in a `Place`. A `Signature` has them."""

    @property
    def tensors(self) -> tuple[str, ...]: ...

    @property
    def scalars(self) -> tuple[str, ...]: ...

    @property
    def results(self) -> tuple[str, ...]:
        """The tensors that may be written."""


class TensorMap(NamedTuple):
    """A TMA descriptor. The fields are the arguments of cuTensorMapEncodeTiled."""

    dtype: Expr
    address: Expr
    shape: tuple[Expr, ...]
    #: Of every axis but the first, which is contiguous.
    byte_strides: tuple[Expr, ...]
    box: tuple[Expr, ...]
    element_strides: tuple[Expr, ...]
    #: The interleave, the swizzle, the L2 promotion and the fill.
    modes: tuple[Expr, ...]


class Im2ColMap(TensorMap):
    """One for cuTensorMapEncodeIm2col. Its box is the pixels and channels, and the corners follow its modes."""


class Argument(NamedTuple):
    #: The parameter's, as TileLang names it. A pointer is a "handle".
    dtype: str
    value: Expr | TensorMap


class Launch(NamedTuple):
    """On `cpu` a plan has just one, which is a plain call and has the defaults."""

    symbol: str
    arguments: tuple[Argument, ...]
    #: The step is left out unless this holds.
    condition: Expr | None = None
    grid: Extent = (1, 1, 1)
    block: Extent = (1, 1, 1)
    cluster: Extent = (1, 1, 1)
    dynamic_shared_bytes: int = 0
    static_shared_bytes: int = 0
    #: Whether it may start while the launch before it drains.
    pdl: bool = False
    #: Whether all its blocks must run at once, so that they can wait for one another.
    cooperative: bool = False


class Memset(NamedTuple):
    address: Expr
    byte: Expr
    length: Expr
    condition: Expr | None = None


Step = Launch | Memset


class LaunchPlan(NamedTuple):
    #: The conditions under which the kernel is right. All are checked, in order, before the first step.
    guards: tuple[Expr, ...]
    #: The bytes of each buffer of the workspace.
    workspace: tuple[Expr, ...]
    steps: tuple[Step, ...]

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    def without_names(self) -> object:
        """What shapes a call's speed, for the fingerprint. A guard does not, and neither does a variable's name."""
        steps = [
            step._replace(symbol="", arguments=tuple(step.arguments[place] for place in canonical_order(step)))
            if isinstance(step, Launch)
            else step
            for step in self.steps
        ]
        return self.workspace, steps


def canonical_order(launch: Launch) -> list[int]:
    """The places of its arguments, sorted by their values. TileLang sorts them by their names."""
    return sorted(range(len(launch.arguments)), key=lambda place: repr(launch.arguments[place]))
