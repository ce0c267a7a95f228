"""The GPU kernel. Its first launch has a warp for each worker and key head, and its second joins their pieces."""

from typing import TYPE_CHECKING, NamedTuple

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr, PrimFunc, assume_aligned
from kernelforge.ops.attention import cpu
from kernelforge.ops.attention.merge import merge, slot_of
from kernelforge.ops.attention.op import TILE
from kernelforge.ops.attention.problem import Problem
from kernelforge.ops.attention.schedule import MOST_TOKENS, Schedule, tiles_a_page
from kernelforge.ops.attention.warp import HEADS_A_WARP, Attention
from kernelforge.ops.by_hand import BY_HAND, far
from kernelforge.ops.hardware import LINE, WARP

if TYPE_CHECKING:
    from kernelforge.plugin import Kernel

#: Guessing the schedule takes a trip to L2 for every 32 sequences, and larger batches have little to gain.
_MOST_GUESSED = 64


class Knobs(NamedTuple):
    #: The elements of one load: a vector, or 1.
    lanes: int
    #: On each multiprocessor, in one block.
    warps: int
    #: The tiles that a warp has in flight.
    stages: int
    #: The warps that join the pieces of one head.
    mergers: int


@T.macro
def _prefetch(p: Problem, keys: Buffer, values: Buffer, guess: Schedule, kv_head: Expr, tiles: int) -> None:
    """Warm L2 with the first tiles of a share. A wrong guess only wastes the prefetch."""
    lane = T.get_thread_binding() % WARP
    own_page, own_rows = T.alloc_local((1,), "int32"), T.alloc_local((1,), "int32")
    page = T.alloc_var("int32")
    is_attended = T.alloc_var("int32")
    guess.look_up(own_page, own_rows, lane)
    for step in T.unroll(T.min(tiles, guess.run), unroll_factor=1):
        page = T.shfl_sync(own_page[0], step)
        is_attended = T.shfl_sync(own_rows[0], step) >> lane % TILE & 1
        if is_attended != 0:
            token = page, guess.place_of(guess.next_tile + step)[1] + lane % TILE, kv_head
            for line in T.unroll(-(-p.head_size // LINE)):
                if lane < TILE:
                    T.prefetch_l2(keys[far((*token, line * LINE))])
                else:
                    T.prefetch_l2(values[far((*token, line * LINE))])


def build(kernel: "Kernel") -> PrimFunc:
    p = Problem(kernel)
    if not kernel.target.is_cuda:
        return cpu.build(p)
    knobs, pdl = Knobs(**dict(kernel.config.knobs)), kernel.target.has_pdl
    units = p.kv_heads * -(-p.ratio // HEADS_A_WARP)
    # The next kernel may start when a warp has this many tiles left. Any sooner, what it prefetches would leave L2.
    lead = knobs.stages + 1 if pdl else 0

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
        processors: T.int32,
    ) -> None:
        T.annotate_pass_configs({**BY_HAND, "tl.disable_loop_unswitching": True})
        workers = T.max(processors * knobs.warps // units, 1)
        sums = T.alloc_global((2 * workers, p.q_heads, p.padded_size), "float32")
        scales = T.alloc_global((2 * workers, p.q_heads, 2), "float32")
        sharers = T.alloc_global((p.batch, 2), "int32")
        with T.Kernel(T.ceildiv(workers * units, knobs.warps), threads=knobs.warps * WARP) as block:
            T.annotate_restrict_buffers(query, key_cache, value_cache, block_table, seq_lens)
            assume_aligned((query, key_cache, value_cache), knobs.lanes)
            T.assume(p.pages < MOST_TOKENS)
            T.assume(p.table_width * p.page_size < MOST_TOKENS)
            T.assume(p.batch * (p.table_width * tiles_a_page(p) + 1) < MOST_TOKENS)
            warp = T.alloc_var("int32", block * knobs.warps + T.shfl_sync(T.get_thread_binding() // WARP, 0))
            worker, unit = T.truncdiv(warp, units), T.truncmod(warp, units)
            attention = Attention(p, unit, knobs.warps, knobs.stages, knobs.lanes, name=p.dtype)
            if pdl:
                if p.batch <= _MOST_GUESSED:
                    guess = Schedule(p, block_table, seq_lens, window, True, name="guess")
                    guess.find_share(worker, workers)
                    _prefetch(p, key_cache, value_cache, guess, attention.kv_head, knobs.stages)
                    if guess.share[0] <= lead:
                        T.pdl_trigger()
                T.pdl_sync()
            work = Schedule(p, block_table, seq_lens, window, False, name="work")
            work.find_share(worker, workers)
            while work.at[0] < work.stop[0]:
                attention.attend(query, key_cache, value_cache, work, p.scale(scale, scale_is_none), lead)
                is_first = work.at[0] == work.start[0]
                if is_first and unit == 0 and T.get_thread_binding() % WARP == 0:
                    sharers[work.sequence[0], 0] = worker
                    sharers[work.sequence[0], 1] = T.truncdiv(work.start[0] + work.tiles[0] - 1, work.share[0])
                if work.run == work.tiles[0]:
                    attention.store_result(o, work.sequence[0])
                else:
                    attention.store_piece(sums, scales, slot_of(worker, is_first))
                work.next_sequence()
        merge(p, sums, scales, sharers, o, knobs.mergers, pdl)

    return paged_attention
