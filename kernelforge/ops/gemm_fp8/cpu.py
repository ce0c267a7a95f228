"""The kernel for `cpu`."""

import tilelang.language as T

from kernelforge.frontend.dsl import PrimFunc
from kernelforge.ops.by_hand import far
from kernelforge.ops.e4m3 import wide_byte
from kernelforge.ops.gemm_fp8.problem import Arguments, Problem
from kernelforge.ops.hardware import GROUP

#: The columns that one widening of a row's values serves.
_BLOCK_N = 32


def build(p: Problem) -> PrimFunc:
    @T.macro
    def body(t: Arguments) -> None:
        with T.Kernel(1):
            values = T.alloc_local((GROUP,), "float32")
            sums, part = T.alloc_local((_BLOCK_N,), "float32"), T.alloc_local((1,), "float32")
            for across, row in T.grid(-(-p.width // _BLOCK_N), p.rows):
                left = across * _BLOCK_N
                columns = T.min(_BLOCK_N, p.width - left)
                for column in T.serial(_BLOCK_N):
                    sums[column] = 0
                for step in T.serial(p.step_count):
                    for at in T.serial(GROUP):
                        values[at] = wide_byte(t.a[far((row, step * GROUP + at))])
                    # Their product may lie outside float32's range where the scaled sum does not.
                    a_scale = T.cast(t.a_scales[far((row, step))], "float64")
                    scale = a_scale * T.cast(t.b_scales[far((left // GROUP, step))], "float64")
                    for column in T.serial(columns):
                        part[0] = 0
                        for at in T.serial(GROUP):
                            part[0] += values[at] * wide_byte(t.b[far((left + column, step * GROUP + at))])
                        sums[column] += T.cast(T.cast(part[0], "float64") * scale, "float32")
                for column in T.serial(columns):
                    t.c[far((row, left + column))] = T.cast(sums[column], p.dtype)

    return p.function(body, {"tl.disable_safe_memory_legalize": True})
