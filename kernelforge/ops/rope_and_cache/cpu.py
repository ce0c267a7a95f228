"""The kernel for `cpu`."""

from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr, PrimFunc, wide
from kernelforge.ops.norm.problem import scaled
from kernelforge.ops.rope.cpu import rotate_head
from kernelforge.ops.rope.problem import Index, Problem
from kernelforge.ops.rope_and_cache.problem import Arguments, Tokens, as_function, is_given

if TYPE_CHECKING:
    from kernelforge.plugin import Kernel


def build(kernel: "Kernel") -> PrimFunc:
    r = Problem(kernel)
    p = Tokens(r)

    @T.macro
    def update_head(a: Arguments, tensor: Buffer, head: Index, norm: Buffer, position: Expr) -> None:
        cells, pair = T.alloc_local((p.head_size,), "float32"), T.alloc_local((2,), "float32")
        squares, scale = T.alloc_local((1,), "float32"), T.alloc_local((1,), "float32")
        squares[0] = 0
        for lane in T.serial(p.head_size):
            cells[lane] = wide(tensor[(*head, lane)])
            squares[0] += cells[lane] * cells[lane]
        if is_given(norm):
            scale[0] = 1 / T.sqrt(squares[0] / p.head_size + a.eps)
            for lane in T.serial(p.head_size):
                cells[lane] = scaled(cells[lane], scale[0], norm[lane], a.offset)
        if p.is_in_table(position):
            rotate_head(r, pair, cells, cells, (), a.table, position)
        for lane in T.serial(p.head_size):
            tensor[(*head, lane)] = T.cast(cells[lane], r.dtype)

    @T.macro
    def body(a: Arguments) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(1):
            for run, token in T.grid(p.outer, p.inner):
                position = T.cast(a.positions[run, token], "int64")
                slot = T.cast(a.slots[run, token], "int64")
                for head in T.serial(p.q_heads):
                    update_head(a, a.query, (run, token, head), a.q_norm, position)
                for head in T.serial(p.kv_heads):
                    update_head(a, a.key, (run, token, head), a.k_norm, position)
                if p.is_in_cache(slot):
                    for head, lane in T.grid(p.kv_heads, p.head_size):
                        a.key_cache[(*p.place_of(slot), head, lane)] = a.key[run, token, head, lane]
                        a.value_cache[(*p.place_of(slot), head, lane)] = a.value[run, token, head, lane]

    return as_function(p, body)
