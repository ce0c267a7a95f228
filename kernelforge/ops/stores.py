"""A TileLang helper for stores that must stay whole."""

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr
from kernelforge.ops.hardware import VECTOR_BYTES


@T.macro
def store_vector(tensor: Buffer, at: tuple[Expr, ...], cells: Buffer, first: tuple[Expr, ...], lanes: int) -> None:
    """Copy `lanes` neighbours from registers to a tensor. They start at `cells[first]` and go to `tensor[at]`."""
    if lanes * T.dtype(tensor.dtype).bytes == VECTOR_BYTES:
        # Depending on the form of its address, nvcc splits a plain store of this width into four.
        T.stg128(tensor[at], T.reinterpret(cells[(*first[:-1], T.Ramp(first[-1], 1, lanes))], "uint32x4"))
    else:
        for lane in T.vectorized(lanes):
            tensor[(*at[:-1], at[-1] + lane)] = cells[(*first[:-1], first[-1] + lane)]
