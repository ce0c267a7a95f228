"""The kernels for `cpu`."""

from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.frontend.dsl import Expr, PrimFunc, wide
from kernelforge.ops.delta import conv_problem, problem
from kernelforge.ops.delta.conv_problem import (
    Convolution,
    Part,
    activate,
    flat_index,
    flat_size,
    load_gates,
    write_gates,
)
from kernelforge.ops.delta.problem import Rule, inverse_norm, update_of
from kernelforge.ops.slots import is_in_pool, slot_of

if TYPE_CHECKING:
    from kernelforge.plugin import Kernel


def build_rule(kernel: "Kernel") -> PrimFunc:
    p = Rule(kernel.family, any_strides=True)

    @T.macro
    def update_head(a: problem.Arguments, b: Expr, h: Expr, slot: Expr) -> None:
        query, key = T.alloc_local((p.dim_k,), "float32"), T.alloc_local((p.dim_k,), "float32")
        squares, factors = T.alloc_local((2,), "float32"), T.alloc_local((2,), "float32")
        total, update, cell = (T.alloc_local((1,), "float32") for _ in range(3))
        squares[0] = 0
        squares[1] = 0
        for col in T.serial(p.dim_k):
            query[col] = wide(a.q[b, h // p.group, col])
            key[col] = wide(a.k[b, h // p.group, col])
            squares[0] += query[col] * query[col]
            squares[1] += key[col] * key[col]
        factors[0] = a.scale * inverse_norm(squares[0], a.l2norm)
        factors[1] = inverse_norm(squares[1], a.l2norm)
        decay = T.exp(a.g[b, h])
        for row in T.serial(p.dim_v):
            total[0] = 0
            for col in T.serial(p.dim_k):
                total[0] += wide(a.pool[slot, h, row, col]) * key[col]
            update[0] = update_of(total[0], a.v[b, h, row], decay, a.beta[b, h], factors[1])
            total[0] = 0
            for col in T.serial(p.dim_k):
                cell[0] = decay * wide(a.pool[slot, h, row, col]) + update[0] * key[col]
                total[0] += cell[0] * query[col]
                a.pool[slot, h, row, col] = T.cast(cell[0], p.state_dtype)
            a.o[b, h, row] = T.cast(factors[0] * total[0], p.dtype)

    @T.macro
    def body(a: problem.Arguments) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(1):
            for b, h in T.grid(p.batch, p.v_heads):
                slot = slot_of(a.slots, b)
                if is_in_pool(slot, p.pool_size):
                    update_head(a, b, h, slot)
                else:
                    for row in T.serial(p.dim_v):
                        a.o[b, h, row] = T.cast(0, p.dtype)

    return problem.as_function(p, body)


def build_convolution(kernel: "Kernel") -> PrimFunc:
    p = Convolution(kernel.family, any_strides=True)

    @T.macro
    def convolve(a: conv_problem.Arguments, parts: tuple[Part, ...], b: Expr, slot: Expr) -> None:
        window, total = T.alloc_local((p.width,), "float32"), T.alloc_local((1,), "float32")
        x, y, first = parts[0]
        for element in T.serial(flat_size(x)):
            total[0] = 0
            if is_in_pool(slot, p.pool_size):
                for age in T.serial(p.width - 1):
                    window[age] = wide(a.pool[slot, first + element, age])
                window[p.width - 1] = wide(x[flat_index(x, b, element)])
                for age in T.serial(p.width - 1):
                    a.pool[slot, first + element, age] = T.cast(window[age + 1], p.dtype)
                if a.has_bias:
                    total[0] = wide(a.bias[first + element])
                for age in T.serial(p.width):
                    total[0] += window[age] * wide(a.weight[first + element, age])
                activate(total, a.silu)
            y[flat_index(y, b, element)] = T.cast(total[0], p.dtype)
        if len(parts) > 1:
            convolve(a, parts[1:], b, slot)

    @T.macro
    def body(a: conv_problem.Arguments) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(1):
            for b in T.serial(p.batch):
                slot = slot_of(a.slots, b)
                convolve(a, a.parts, b, slot)
                if a.gates is not None:
                    given, rate = T.alloc_local((3,), p.dtype), T.alloc_local((1,), "float32")
                    for head in T.serial(flat_size(a.gates.g)):
                        load_gates(given, rate, a.gates, b, head)
                        write_gates(given, rate, a.gates, b, head, is_in_pool(slot, p.pool_size))

    return conv_problem.as_function(p, body)
