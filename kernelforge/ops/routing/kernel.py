"""The GPU kernel."""

from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr, PrimFunc, assume_aligned, wide
from kernelforge.ops.hardware import WARP
from kernelforge.ops.routing import cpu
from kernelforge.ops.routing.problem import Problem, high_half, joined, step_to
from kernelforge.ops.vectors import PREFETCHED_VECTORS, as_tree, vectors_a_line

if TYPE_CHECKING:
    from kernelforge.plugin import Kernel

#: Past this many choices, their loop is not unrolled.
_MOST_UNROLLED = 16


def build(kernel: "Kernel") -> PrimFunc:
    if not kernel.target.is_cuda:
        return cpu.build(kernel)
    return _by_warps(_Tiling(kernel), kernel.target.has_pdl)


def _thread() -> Expr:
    """Its number within its warp."""
    return T.get_thread_binding() % WARP


class _Tiling(Problem):
    """A warp takes a token. Each of its threads holds `vectors` of the logits, and stores `turns` of the choices."""

    def __init__(self, kernel: "Kernel") -> None:
        super().__init__(kernel.family, any_strides=kernel.config.strategy == "strided")
        self.lanes, self.warps = (dict(kernel.config.knobs)[name] for name in ("lanes", "warps"))
        self.vectors = -(-self.experts // (WARP * self.lanes))
        self.held = self.vectors * self.lanes
        self.turns = -(-self.top_k // WARP)

    def start(self, vector: Expr) -> Expr:
        """The first expert of one of this thread's vectors."""
        return (vector * WARP + _thread()) * self.lanes

    def is_in_row(self, vector: Expr) -> Expr:
        return True if self.experts == self.held * WARP else self.start(vector) < self.experts

    def is_choice(self, turn: Expr) -> Expr:
        return turn * WARP + _thread() < self.top_k


@T.macro
def _rank(p: _Tiling, ranks: Buffer, cells: Buffer) -> None:
    for vector in T.unroll(p.vectors):
        for lane in T.unroll(p.lanes):
            ranks[vector * p.lanes + lane] = 0
            if p.is_in_row(vector):
                # Adding 0 turns -0.0 into 0.0, and on a GPU each NaN into 0x7fffffff. TileLang would drop a plain sum.
                logit = T.alloc_var("float32", T.ieee_add(wide(cells[vector, lane]), T.float32(0)))
                ranks[vector * p.lanes + lane] = p.rank(logit, p.start(vector) + lane)


@T.macro
def _choose_next(p: _Tiling, last: Buffer, ranks: Buffer) -> None:
    steps = T.alloc_local((p.held,), p.rank_dtype)
    for place in T.unroll(p.held):
        steps[place] = step_to(ranks[place], last[0])
    best = T.alloc_var(p.rank_dtype, as_tree(T.max, lambda at: steps[at], p.held))
    if p.is_narrow:
        last[0] += T.warp_reduce_max(best)
    else:
        # The instruction takes 32 bits.
        high = T.alloc_var("uint32", T.warp_reduce_max(high_half(best)))
        low = T.alloc_var("uint32", T.Select(high_half(best) == high, T.cast(best, "uint32"), T.uint32(0)))
        last[0] += joined(high, T.warp_reduce_max(low))


@T.macro
def _choose(p: _Tiling, chosen: Buffer, largest: Buffer, ranks: Buffer) -> None:
    """Thread t is left with the rank of choice `turn * WARP + t` in `chosen[turn]`."""
    last = T.alloc_local((1,), p.rank_dtype)
    last[0] = 0
    for turn in T.unroll(p.turns):
        chosen[turn] = 0
        count = p.top_k if p.turns == 1 else T.min(p.top_k - turn * WARP, WARP)
        for owner in T.unroll(count) if p.top_k <= _MOST_UNROLLED else T.serial(count):
            _choose_next(p, last, ranks)
            if turn == 0 and owner == 0:
                largest[0] = p.logit_of(last[0])
            chosen[turn] = T.Select(_thread() == owner, last[0], chosen[turn])


def _by_warps(p: _Tiling, pdl: bool) -> PrimFunc:
    @T.prim_func
    def topk_softmax(
        logits: p.logits, weights: p.weights, ids: p.ids, renormalize: T.bool, processors: T.int32
    ) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(T.ceildiv(p.tokens, p.warps), threads=p.warps * WARP) as block:
            # The previous kernel may still be writing any of them when this one starts.
            T.annotate_restrict_buffers(logits, weights, ids)
            assume_aligned((logits,), p.lanes)
            cells = T.alloc_local((p.vectors, p.lanes), p.dtype)
            ranks, chosen = [T.alloc_local((count,), p.rank_dtype) for count in (p.held, p.turns)]
            largest, total, terms = [T.alloc_local((count,), "float32") for count in (1, 1, p.turns)]
            token = T.alloc_var("int64", T.cast(block, "int64") * p.warps + T.get_thread_binding() // WARP)
            if pdl:
                # The next kernel can start its own prefetches from now on.
                T.pdl_trigger()
                is_early = block < max(PREFETCHED_VECTORS // (p.vectors * p.warps * WARP), 1) * processors
                if is_early and token < p.tokens and _thread() % vectors_a_line(p.dtype, p.lanes) == 0:
                    for vector in T.unroll(p.vectors):
                        if p.is_in_row(vector):
                            T.prefetch_l2(logits[token, p.start(vector)])
                T.pdl_sync()

            if token < p.tokens:
                for vector in T.unroll(p.vectors):
                    if p.is_in_row(vector):
                        for lane in T.vectorized(p.lanes):
                            cells[vector, lane] = logits[token, p.start(vector) + lane]
                _rank(p, ranks, cells)
                _choose(p, chosen, largest, ranks)

                total[0] = 0
                for turn in T.unroll(p.turns):
                    terms[turn] = T.exp(p.logit_of(chosen[turn]) - largest[0])
                    total[0] += T.Select(p.is_choice(turn), terms[turn], T.float32(0))
                # The sum over all experts cancels where the weights are divided by their own.
                if not renormalize:
                    total[0] = 0
                    for vector in T.unroll(p.vectors):
                        if p.is_in_row(vector):
                            for lane in T.unroll(p.lanes):
                                total[0] += T.exp(wide(cells[vector, lane]) - largest[0])
                total[0] = T.warp_reduce_sum(total[0])
                for turn in T.unroll(p.turns):
                    if p.is_choice(turn):
                        ids[token, turn * WARP + _thread()] = p.id_of(chosen[turn])
                        weights[token, turn * WARP + _thread()] = terms[turn] / total[0]

    return topk_softmax
