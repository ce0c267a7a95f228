"""The kernel for `cpu`."""

import tilelang.language as T

from kernelforge.frontend.dsl import PrimFunc, wide
from kernelforge.ops.sigmoid_gate.problem import Problem


def build(p: Problem) -> PrimFunc:
    @T.prim_func
    def sigmoid_gate(x: p.x, gate: p.gate, addend: p.addend, y: p.y) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(1):
            # y may be x or the addend.
            T.annotate_restrict_buffers(x, addend, y)
            added = T.alloc_local((1,), "float32")
            for i, j, col in T.grid(p.outer, p.inner, p.cols):
                added[0] = 0
                if p.has_addend:
                    added[0] = wide(addend[i, j, col])
                y[i, j, col] = p.result(x[i, j, col], gate[i, j, p.gate_column(col)], added[0])

    return sigmoid_gate
