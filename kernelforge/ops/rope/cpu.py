"""The kernels for `cpu`."""

from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr, PrimFunc, wide
from kernelforge.ops.rope.problem import Index, InPlace, OutOfPlace, Problem

if TYPE_CHECKING:
    from kernelforge.plugin import Kernel


def build(kernel: "Kernel") -> PrimFunc:
    r = Problem(kernel)
    return _rope(r, OutOfPlace(r)) if kernel.family.op == "rope" else _rotary_embedding(r, InPlace(r))


@T.macro
def rotate_head(r: Problem, pair: Buffer, x: Buffer, y: Buffer, head: Index, table: Buffer, position: Expr) -> None:
    """`pair` holds both elements before either is stored, since y may be x."""
    for number in T.serial(r.half):
        u, v = (number, r.half + number) if r.is_neox else (2 * number, 2 * number + 1)
        pair[0] = wide(x[(*head, u)])
        pair[1] = wide(x[(*head, v)])
        cos = wide(table[position, number])
        sin = wide(table[position, r.half + number])
        y[(*head, u)] = T.cast(pair[0] * cos - pair[1] * sin, y.dtype)
        y[(*head, v)] = T.cast(pair[1] * cos + pair[0] * sin, y.dtype)


def _rope(r: Problem, p: OutOfPlace) -> PrimFunc:
    @T.prim_func
    def rope(x: p.x, table: r.table, y: p.y) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(1):
            T.annotate_restrict_buffers(x, y)
            pair = T.alloc_local((2,), "float32")
            for b, position, head in T.grid(*p.shape[:3]):
                rotate_head(r, pair, x, y, (b, position, head), table, position)

    return rope


def _rotary_embedding(r: Problem, p: InPlace) -> PrimFunc:
    @T.prim_func
    def rotary_embedding(positions: p.positions, query: p.query, key: p.key, table: r.table) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(1):
            pair = T.alloc_local((2,), "float32")
            for run, token in T.grid(p.outer, p.inner):
                position = T.cast(positions[run, token], "int64")
                if position >= 0 and position < r.table_rows:
                    for head in T.serial(p.q_heads):
                        rotate_head(r, pair, query, query, (run, token, head), table, position)
                    for head in T.serial(p.key_heads):
                        rotate_head(r, pair, key, key, (run, token, head), table, position)

    return rotary_embedding
