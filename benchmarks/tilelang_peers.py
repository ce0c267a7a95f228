"""Kernels as a server would write them for TileLang's JIT. Static shapes give it its cheapest call."""

from typing import Any

import tilelang
import tilelang.language as T


def add(rows: int, cols: int, *, allocates: bool) -> Any:
    whole = (rows, cols), "float16"

    @T.prim_func
    def kernel(a: T.Tensor(*whole), b: T.Tensor(*whole), y: T.Tensor(*whole)) -> None:
        with T.Kernel(cols // 1024, rows, threads=128) as (part, row):
            for i in T.Parallel(1024):
                y[row, part * 1024 + i] = a[row, part * 1024 + i] + b[row, part * 1024 + i]

    return tilelang.compile(kernel, out_idx=[2] if allocates else None)


def gla_decode(batch: int, heads: int, dim: int) -> Any:
    token, states = ((batch, heads, dim), "bfloat16"), ((batch, heads, dim, dim), "bfloat16")

    @T.prim_func
    def kernel(
        q: T.Tensor(*token),
        k: T.Tensor(*token),
        v: T.Tensor(*token),
        gk: T.Tensor(*token),
        state: T.Tensor(*states),
        o: T.Tensor(*token),
        new_state: T.Tensor(*states),
    ) -> None:
        with T.Kernel(heads, batch, threads=dim) as (head, row):
            column, total = T.get_thread_binding(), T.alloc_local((1,), "float32")
            total[0] = 0
            for i in T.serial(dim):
                decayed = T.exp(T.float32(gk[row, head, i])) * T.float32(state[row, head, i, column])
                value = decayed + T.float32(k[row, head, i]) * T.float32(v[row, head, column])
                new_state[row, head, i, column] = value
                total[0] += T.float32(q[row, head, i]) * value
            o[row, head, column] = total[0] * dim**-0.5

    return tilelang.compile(kernel, out_idx=[5, 6])
