"""The kernel for `cpu`."""

import tilelang.language as T

from kernelforge.frontend.dsl import PrimFunc, wide
from kernelforge.ops.attention.problem import LOWEST, Problem


def build(p: Problem) -> PrimFunc:
    @T.prim_func
    def paged_attention(
        query: p.query,
        key_cache: p.key_cache,
        value_cache: p.value_cache,
        block_table: p.block_table,
        seq_lens: p.seq_lens,
        o: p.o,
        scale: T.float32,
        window: T.int32,
        scale_is_none: T.bool,
    ) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(1):
            sums = T.alloc_local((p.head_size,), "float32")
            score = T.alloc_var("float32")
            decay = T.alloc_var("float32")
            for sequence, head in T.grid(p.batch, p.q_heads):
                end = p.end(seq_lens[sequence])
                begin = p.begin(end, window)
                peak = T.alloc_var("float32", LOWEST)
                total = T.alloc_var("float32", 0)
                for at in T.serial(p.head_size):
                    sums[at] = 0
                for step in T.serial(end - begin):
                    page = T.cast(block_table[sequence, (begin + step) // p.page_size], "int64")
                    token = page, (begin + step) % p.page_size, head // p.ratio
                    if p.has_page(page):
                        score = 0
                        for at in T.serial(p.head_size):
                            score += wide(query[sequence, head, at]) * wide(key_cache[(*token, at)])
                        score *= p.scale(scale, scale_is_none)
                        decay = 1
                        if score > peak:
                            decay = T.exp(peak - score)
                            peak = score
                        score = T.exp(score - peak)
                        total = total * decay + score
                        for at in T.serial(p.head_size):
                            sums[at] = sums[at] * decay + score * wide(value_cache[(*token, at)])
                for at in T.serial(p.head_size):
                    o[sequence, head, at] = T.cast(sums[at] / T.Select(total == 0, 1.0, total), p.dtype)

    return paged_attention
