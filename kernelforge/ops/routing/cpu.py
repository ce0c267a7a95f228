"""The kernel for `cpu`."""

from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.frontend.dsl import Expr, PrimFunc, wide
from kernelforge.ops.routing.problem import Problem, step_to

if TYPE_CHECKING:
    from kernelforge.plugin import Kernel

_QUIET_NAN = 0x7FC00000


def _canonical(logit: Expr) -> Expr:
    nan = T.reinterpret(T.uint32(_QUIET_NAN), "float32")
    return T.Select(T.isnan(logit), nan, T.Select(logit == 0, T.float32(0), logit))


def build(kernel: "Kernel") -> PrimFunc:
    p = Problem(kernel.family, any_strides=True)

    @T.prim_func
    def topk_softmax(logits: p.logits, weights: p.weights, ids: p.ids, renormalize: T.bool) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(1):
            last, step, best = [T.alloc_local((1,), p.rank_dtype) for _ in range(3)]
            logit, largest = [T.alloc_local((1,), "float32") for _ in range(2)]
            # One running sum of float32 would lose the small terms of a long row.
            total = T.alloc_local((1,), "float64")
            for token in T.serial(p.tokens):
                last[0] = 0
                for choice in T.serial(p.top_k):
                    best[0] = 0
                    for expert in T.serial(p.experts):
                        logit[0] = _canonical(wide(logits[token, expert]))
                        step[0] = step_to(p.rank(logit[0], expert), last[0])
                        best[0] = T.max(best[0], step[0])
                    last[0] += best[0]
                    if choice == 0:
                        largest[0] = p.logit_of(last[0])
                    ids[token, choice] = p.id_of(last[0])
                    weights[token, choice] = T.exp(p.logit_of(last[0]) - largest[0])
                total[0] = 0
                if renormalize:
                    for choice in T.serial(p.top_k):
                        total[0] += T.cast(weights[token, choice], "float64")
                else:
                    for expert in T.serial(p.experts):
                        total[0] += T.cast(T.exp(wide(logits[token, expert]) - largest[0]), "float64")
                for choice in T.serial(p.top_k):
                    weights[token, choice] /= wide(total[0])

    return topk_softmax
