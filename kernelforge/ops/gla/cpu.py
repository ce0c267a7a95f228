"""The kernel for `cpu`."""

from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.frontend.dsl import PrimFunc, wide
from kernelforge.ops.gla.problem import Arguments, Problem, as_function

if TYPE_CHECKING:
    from kernelforge.plugin import Kernel


def build(kernel: "Kernel") -> PrimFunc:
    p, block_v = Problem(kernel.family, any_strides=True), dict(kernel.config.knobs)["block_v"]

    @T.macro
    def body(a: Arguments) -> None:
        with T.Kernel(1):
            sums = T.alloc_local((block_v,), "float32")
            cell = T.alloc_local((1,), "float32")
            for b, h, tile in T.grid(p.batch, p.heads, -(-p.dim_v // block_v)):
                slot = T.cast(a.slots[b], "int64") if p.in_place else b
                for j in T.serial(block_v):
                    sums[j] = 0
                if p.is_live(slot):
                    for row in T.serial(p.dim_k):
                        decay = T.exp(wide(a.gk[b, h, row]))
                        for j in T.serial(block_v):
                            col = tile * block_v + j
                            if col < p.dim_v:
                                update = wide(a.k[b, h, row]) * wide(a.v[b, h, col])
                                cell[0] = decay * wide(a.state[slot, h, row, col]) + update
                                sums[j] += wide(a.q[b, h, row]) * cell[0]
                                a.new_state[slot, h, row, col] = T.cast(cell[0], p.state_dtype)
                for j in T.serial(block_v):
                    col = tile * block_v + j
                    if col < p.dim_v:
                        a.o[b, h, col] = p.output(sums[j], a.scale, slot)

    return as_function(p, body)
