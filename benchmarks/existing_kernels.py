"""Kernels as a server's authors write them, for benchmarks/interception.py. Nothing here knows kernelforge."""

from typing import Any

import tilelang
import tilelang.language as T
import torch

HIDDEN, MIXES = 4096, 24


@tilelang.jit(pass_configs={tilelang.PassConfigKey.TL_DISABLE_WARP_SPECIALIZED: True})
def mixed_norm(
    parts: Any,
    squares: Any,
    scale: Any,
    base: Any,
    x: Any,
    weight: Any,
    mixes: Any,
    y: Any,
    hidden: int,
    count: int,
    eps: float,
    gain: float,
    offset: float,
    floor: float,
    splits: int = 16,
    threads: int = 256,
) -> None:
    """It has eight tensors and eight constants, as the kernel of vLLM's that stalls servers most does."""
    tokens = T.dynamic("tokens")
    parts: T.Tensor[[splits, tokens, count], T.float32]
    squares: T.Tensor[[splits, tokens], T.float32]
    scale: T.Tensor[[1], T.float32]
    base: T.Tensor[[count], T.float32]
    x: T.Tensor[[tokens, hidden], T.bfloat16]
    weight: T.Tensor[[hidden], T.bfloat16]
    mixes: T.Tensor[[tokens, count], T.float32]
    y: T.Tensor[[tokens, hidden], T.bfloat16]
    with T.Kernel(tokens, threads=threads) as token:
        total = T.alloc_var(T.float32, init=0)
        for split in T.serial(splits):
            total += squares[split, token] * squares[split, token]
        inverse = T.rsqrt(total / splits + eps)
        sums = T.alloc_fragment(count, T.float32)
        for at in T.Parallel(count):
            sums[at] = 0
            for split in T.serial(splits):
                sums[at] += parts[split, token, at]
            mixes[token, at] = T.max(gain * T.sigmoid(sums[at] * inverse * scale[0] + base[at]), floor)
        for at in T.Parallel(hidden):
            y[token, at] = x[token, at] * inverse * (weight[at] + offset)


def mixed_norm_tensors(tokens: int, splits: int) -> list[torch.Tensor]:
    shapes = [(splits, tokens, MIXES), (splits, tokens), (1,), (MIXES,), (tokens, HIDDEN), (HIDDEN,)]
    tensors = [torch.randn(shape, device="cuda") for shape in (*shapes, (tokens, MIXES), (tokens, HIDDEN))]
    return [tensor.bfloat16() if place in (4, 5, 7) else tensor for place, tensor in enumerate(tensors)]


@tilelang.jit
def halved(x: Any, y: Any) -> None:
    tokens = T.dynamic("tokens")
    x: T.Tensor[[tokens, HIDDEN], T.bfloat16]
    y: T.Tensor[[tokens, HIDDEN], T.bfloat16]
    with T.Kernel(tokens, HIDDEN // 1024, threads=128) as (token, part):
        for at in T.Parallel(1024):
            y[token, part * 1024 + at] = x[token, part * 1024 + at] * 0.5


@tilelang.jit(out_idx=[2])
def matmul(n: int, k: int, block: int = 128, stages: int = 3) -> Any:
    m = T.dynamic("m")

    @T.prim_func
    def main(a: T.Tensor((m, k), "bfloat16"), b: T.Tensor((n, k), "bfloat16"), c: T.Tensor((m, n), "bfloat16")) -> None:
        with T.Kernel(n // block, T.ceildiv(m, block), threads=256) as (j, i):
            left, right = T.alloc_shared((block, 64), "bfloat16"), T.alloc_shared((block, 64), "bfloat16")
            sums = T.alloc_fragment((block, block), "float32")
            T.clear(sums)
            for step in T.Pipelined(k // 64, num_stages=stages):
                T.copy(a[i * block, step * 64], left)
                T.copy(b[j * block, step * 64], right)
                T.gemm(left, right, sums, transpose_B=True)
            T.copy(sums, c[i * block, j * block])

    return main
