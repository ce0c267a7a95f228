"""The GPU kernel. A thread takes one vector of the output, which a block covers without regard to where rows end."""

from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr, PrimFunc, assume_aligned
from kernelforge.ops.sigmoid_gate import cpu
from kernelforge.ops.sigmoid_gate.problem import Problem
from kernelforge.ops.stores import store_vector
from kernelforge.ops.vectors import PREFETCHED_VECTORS, vectors_a_line

if TYPE_CHECKING:
    from kernelforge.plugin import Kernel


def build(kernel: "Kernel") -> PrimFunc:
    p = Problem(kernel)
    if not kernel.target.is_cuda:
        return cpu.build(p)
    return _vectors(p, kernel.target.has_pdl, **dict(kernel.config.knobs))


@T.macro
def _load(cells: Buffer, tensor: Buffer, i: Expr, j: Expr, vector: Expr) -> None:
    for lane in T.vectorized(cells.shape[0]):
        cells[lane] = tensor[i, j, vector * cells.shape[0] + lane]


def _vectors(p: Problem, pdl: bool, *, lanes: int, threads: int) -> PrimFunc:
    per_row = p.cols // lanes

    @T.prim_func
    def sigmoid_gate(x: p.x, gate: p.gate, addend: p.addend, y: p.y, processors: T.int32) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(T.ceildiv(p.outer * p.inner * per_row, threads), threads=threads) as block:
            # The previous kernel may still be writing any of them when this one starts.
            T.annotate_restrict_buffers(x, gate, addend, y)
            assume_aligned((x, addend, y) if p.is_by_row else (x, gate, addend, y), lanes)
            values, added = [T.alloc_local((lanes,), p.dtype) for _ in range(2)]
            gates = T.alloc_local((1 if p.is_by_row else lanes,), p.dtype)
            if pdl:
                # The next kernel can warm L2 with its own weights from now on.
                T.pdl_trigger()
            vector = T.alloc_var("int64", T.cast(block, "int64") * threads + T.get_thread_binding())
            i = T.alloc_var("int64", 0)
            j = T.alloc_var("int64", T.truncdiv(vector, per_row))
            in_row = T.alloc_var("int64", vector - j * per_row)
            if p.outer > 1:
                i = T.truncdiv(j, p.inner)
                j -= i * p.inner
            has_row = T.And(i < p.outer, j < p.inner)
            if pdl:
                is_early = vector < PREFETCHED_VECTORS * processors
                if is_early and has_row and T.get_thread_binding() % vectors_a_line(p.dtype, lanes) == 0:
                    col = in_row * lanes
                    T.prefetch_l2(x[i, j, col])
                    T.prefetch_l2(gate[i, j, p.gate_column(col)])
                    if p.has_addend:
                        T.prefetch_l2(addend[i, j, col])
                T.pdl_sync()

            for lane in T.vectorized(lanes):
                added[lane] = 0
            if has_row:
                _load(gates, gate, i, j, p.gate_column(in_row))
                _load(values, x, i, j, in_row)
                if p.has_addend:
                    _load(added, addend, i, j, in_row)
                for lane in T.unroll(lanes):
                    values[lane] = p.result(values[lane], gates[p.gate_column(lane)], added[lane])
                store_vector(y, (i, j, in_row * lanes), values, (0,), lanes)

    return sigmoid_gate
