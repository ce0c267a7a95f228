"""The kernel for `cpu`."""

from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.frontend.dsl import PrimFunc, wide
from kernelforge.ops.by_hand import MOST_ROWS, far
from kernelforge.ops.grouped_gemm.problem import Problem

if TYPE_CHECKING:
    from kernelforge.plugin import Kernel


def build(kernel: "Kernel") -> PrimFunc:
    p, knobs = Problem(kernel.family, any_strides=True), dict(kernel.config.knobs)
    block_m, block_n = knobs["block_m"], knobs["block_n"]

    @T.prim_func
    def grouped_gemm(a: p.a, b: p.b, ends: p.ends, c: p.c) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(1):
            T.assume(p.rows <= MOST_ROWS)
            sums = T.alloc_local((block_m, block_n), "float32")
            line = T.alloc_local((block_n,), "float32")
            bounds = T.alloc_local((2,), "int32")
            bounds[1] = 0
            for group in T.serial(p.groups):
                bounds[0] = bounds[1]
                bounds[1] = T.min(T.max(ends[far((group,))], bounds[0]), p.rows)
                start = bounds[0]
                rows = bounds[1] - start
                height, depth = (p.height, rows) if p.sums_rows else (rows, p.depth)
                top, begin = (0, start) if p.sums_rows else (start, 0)
                for down, across in T.grid(T.ceildiv(height, block_m), -(-p.width // block_n)):
                    high = T.min(block_m, height - down * block_m)
                    broad = T.min(block_n, p.width - across * block_n)
                    for i, j in T.grid(block_m, block_n):
                        sums[i, j] = 0
                    for at in T.serial(depth):
                        for j in T.serial(broad):
                            line[j] = wide(b[far(p.in_b(group, begin + at, across * block_n + j))])
                        for i in T.serial(high):
                            factor = wide(a[far(p.in_a(top + down * block_m + i, begin + at))])
                            for j in T.serial(broad):
                                sums[i, j] += factor * line[j]
                    for i, j in T.grid(high, broad):
                        place = far(p.in_c(group, top + down * block_m + i, across * block_n + j))
                        c[place] = T.cast(sums[i, j], p.dtype)

    return grouped_gemm
