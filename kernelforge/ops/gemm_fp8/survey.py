"""A spare warp of the Hopper kernel looks for scales whose products may not fit float32.

A branch for such scales in the loop that multiplies would cost every call 2% or more. So that loop takes no care of
them, and a block that has met one works out its tiles a second time.
"""

import tilelang.language as T

from kernelforge.frontend.dsl import Expr
from kernelforge.ops.hardware import WARP

#: The product of two magnitudes within these is a normal float32.
_LEAST_ORDINARY, _LARGEST_ORDINARY = 2.0**-63, 2.0**63


@T.meta_class
class Survey:
    """The range of the scales that a thread has seen. Zeros and NaN do not count, since their products are right."""

    def __init__(self, name: str = "survey") -> None:
        self.least, self.largest = (T.alloc_var("float32", init=1) for _ in range(2))
        self.answer = T.alloc_shared((1,), "int32", scope="shared")
        self.answered = T.alloc_barrier([1])

    @T.inline
    def note(self, scale: Expr) -> None:
        magnitude = T.abs(scale)
        self.largest[0] = T.max(self.largest[0], magnitude)
        self.least[0] = T.min(self.least[0], T.Select(magnitude == 0, T.float32(1), magnitude))

    @T.inline
    def report(self) -> None:
        """The warp that noted the scales calls this once."""
        found = T.alloc_var("int32")
        found = T.any_sync(self.least[0] < _LEAST_ORDINARY or self.largest[0] > _LARGEST_ORDINARY)
        if T.get_thread_binding() % WARP == 0:
            self.answer[0] = found
            T.mbarrier_arrive(self.answered[0])

    @T.inline
    def finds_extremes(self) -> Expr:
        """Wait for the report, and say whether any scale was not ordinary."""
        T.mbarrier_wait_parity(self.answered[0], 0)
        # The vote shows the compiler that the warp branches as one.
        return T.any_sync(self.answer[0]) != 0
