"""The GPU kernel."""

from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.frontend.dsl import Expr, PrimFunc, assume_aligned, wide
from kernelforge.ops.gla import cpu
from kernelforge.ops.gla.problem import Arguments, Body, Problem, as_function
from kernelforge.ops.hardware import WARP
from kernelforge.ops.slots import guess_slot, slot_of
from kernelforge.ops.vectors import vectors_a_line

if TYPE_CHECKING:
    from kernelforge.plugin import Kernel

ROWS_A_SECTOR = 8  # of q, k and gk in float32


def build(kernel: "Kernel") -> PrimFunc:
    if not kernel.target.is_cuda:
        return cpu.build(kernel)
    p = Problem(kernel.family, any_strides=kernel.config.strategy != "streaming")
    return as_function(p, _streaming(p, kernel.target.has_pdl, **dict(kernel.config.knobs)))


def _streaming(
    p: Problem, pdl: bool, *, lanes: int, across: int, threads: int, steps: int, resident: int, early: int, ahead: int
) -> Body:
    """One pass over the state. A block owns `across` vectors of `lanes` columns, in every row of one head.

    The other knobs count blocks a multiprocessor. Registers are capped so that `resident` fit. The first `early`
    prefetch their own tiles, and every block prefetches the tile that comes `ahead` later, unless that is 0.
    """
    block_v = across * lanes
    tiles = -(-p.dim_v // block_v)
    down = threads // across
    passes = -(-p.dim_k // (down * steps))
    warps = threads // WARP
    shuffles = (WARP // across).bit_length() - 1
    per_line = min(vectors_a_line(p.state_dtype, lanes), across)
    lines_a_row = across // per_line
    prefetched_lines = min(down * steps, p.dim_k) * lines_a_row

    def place(block: Expr) -> tuple[Expr, Expr, Expr]:
        """A block's row of the batch, its head, and its first column."""
        b, h = block // (p.heads * tiles), block // tiles % p.heads
        return T.cast(b, "int64"), T.cast(h, "int64"), block % tiles * block_v

    @T.macro
    def prefetch_tile(a: Arguments, block: Expr, worker: Expr, workers: int, has_waited: bool = False) -> None:
        b, h, first_col = place(block)
        slot = T.alloc_var("int64", b)
        if p.in_place:
            # Until the wait, the previous kernel may yet change the slot, which would only waste the prefetch.
            slot = slot_of(a.slots, b) if has_waited else guess_slot(a.slots, b)
        if p.is_live(slot):
            for turn in T.unroll(-(-prefetched_lines // workers)):
                line = turn * workers + worker
                col = first_col + line % lines_a_row * per_line * lanes
                if line < prefetched_lines and col < p.dim_v:
                    T.prefetch_l2(a.state[slot, h, line // lines_a_row, col])

    @T.macro
    def body(a: Arguments) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(p.batch * p.heads * tiles, threads=threads) as block:
            T.annotate_min_blocks_per_sm(resident)
            assume_aligned((a.v, a.state), lanes)
            cells = T.alloc_local((steps, lanes), p.state_dtype)
            values = T.alloc_local((lanes,), p.dtype)
            queries = T.alloc_local((steps,), p.dtype)
            keys = T.alloc_local((steps,), p.dtype)
            gates = T.alloc_local((steps,), p.dtype)
            sums = T.alloc_local((lanes,), "float32")
            warp_sums = T.alloc_shared((warps, block_v), "float32")

            thread = T.get_thread_binding()
            b, h, first_col = place(block)
            col = first_col + thread % across * lanes
            slot = T.alloc_var("int64", b)
            for lane in T.unroll(lanes):
                sums[lane] = 0
            if pdl:
                # The first blocks start while the previous kernel drains, and use that time to warm L2.
                if block < early * a.processors:
                    if not p.in_place:
                        prefetch_tile(a, block, thread, threads)
                    elif thread >= threads - WARP:
                        # One warp waits for the slot, so that the others are free to let the next kernel start.
                        prefetch_tile(a, block, thread % WARP, WARP)
                    if thread < WARP:
                        if thread * ROWS_A_SECTOR < p.dim_k:
                            T.prefetch_l2(a.gk[b, h, thread * ROWS_A_SECTOR])
                            T.prefetch_l2(a.k[b, h, thread * ROWS_A_SECTOR])
                            T.prefetch_l2(a.q[b, h, thread * ROWS_A_SECTOR])
                        if thread < across and thread % per_line == 0 and col < p.dim_v:
                            T.prefetch_l2(a.v[b, h, col])
                T.pdl_sync()
                T.pdl_trigger()
            if ahead:
                later = T.cast(block, "int64") + ahead * a.processors
                if thread >= threads - WARP and later < p.batch * p.heads * tiles:
                    prefetch_tile(a, T.cast(later, "int32"), thread % WARP, WARP, has_waited=True)
            if p.in_place:
                slot = slot_of(a.slots, b)

            if col < p.dim_v and p.is_live(slot):
                for part in T.serial(passes):
                    # Issue every load before the first use, so that they are all in flight together.
                    for step in T.unroll(steps):
                        row = (part * steps + step) * down + thread // across
                        if row < p.dim_k:
                            for lane in T.vectorized(lanes):
                                cells[step, lane] = a.state[slot, h, row, col + lane]
                    for lane in T.vectorized(lanes):
                        values[lane] = a.v[b, h, col + lane]
                    for step in T.unroll(steps):
                        row = (part * steps + step) * down + thread // across
                        if row < p.dim_k:
                            gates[step] = a.gk[b, h, row]
                            keys[step] = a.k[b, h, row]
                            queries[step] = a.q[b, h, row]
                    for step in T.unroll(steps):
                        row = (part * steps + step) * down + thread // across
                        if row < p.dim_k:
                            decay = T.exp(wide(gates[step]))
                            for lane in T.unroll(lanes):
                                cell = decay * wide(cells[step, lane]) + wide(keys[step]) * wide(values[lane])
                                sums[lane] += wide(queries[step]) * cell
                                cells[step, lane] = T.cast(cell, p.state_dtype)
                            for lane in T.vectorized(lanes):
                                a.new_state[slot, h, row, col + lane] = cells[step, lane]

            # Sum over rows: within each warp, then across warps.
            for level in T.unroll(shuffles):
                for lane in T.unroll(lanes):
                    sums[lane] += T.shfl_xor(sums[lane], across << level)
            if thread % WARP < across:
                for lane in T.vectorized(lanes):
                    warp_sums[thread // WARP, thread % WARP * lanes + lane] = sums[lane]
            T.sync_threads()
            for part in T.unroll(-(-block_v // threads)):
                mine = part * threads + thread
                if mine < block_v and first_col + mine < p.dim_v:
                    sums[0] = 0
                    for warp in T.unroll(warps):
                        sums[0] += warp_sums[warp, mine]
                    a.o[b, h, first_col + mine] = p.output(sums[0], a.scale, slot)

    return body
