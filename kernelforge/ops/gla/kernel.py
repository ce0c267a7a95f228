from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.ops.dsl import Buffer, Expr, PrimFunc, assume_aligned, size, strided, wide

if TYPE_CHECKING:
    from kernelforge.keys import Key
    from kernelforge.ops.declaration import Kernel

WARP = 32
PREFETCHING_BLOCKS = 2  # on each multiprocessor


def build(kernel: "Kernel") -> PrimFunc:
    knobs = dict(kernel.config.knobs)
    if not kernel.target.is_cuda:
        return _portable(_Problem(kernel.family, any_strides=True), **knobs)
    problem = _Problem(kernel.family, any_strides=kernel.config.strategy == "strided")
    return _streaming(problem, kernel.target.has_pdl, **knobs)


class _Problem:
    """The sizes, dtypes and tensor parameters of a family. Batch and head strides are always run-time values."""

    def __init__(self, family: "Key", *, any_strides: bool) -> None:
        self.batch = size("batch")
        self.heads, self.dim_k, self.dim_v = (family.size(name) for name in ("heads", "dim_k", "dim_v"))
        self.dtype = family.dtype
        self.state_dtype = dict(family.options).get("state_dtype", family.dtype)

        def given(name: str, dtype: str, *dims: int) -> Buffer:
            return strided(name, (self.batch, self.heads, *dims), dtype, 2 + len(dims) * any_strides)

        self.q, self.k, self.gk = (given(name, self.dtype, self.dim_k) for name in ("q", "k", "gk"))
        self.v = given("v", self.dtype, self.dim_v)
        self.state = given("state", self.state_dtype, self.dim_k, self.dim_v)
        self.o = T.Tensor((self.batch, self.heads, self.dim_v), self.dtype)
        self.new_state = T.Tensor((self.batch, self.heads, self.dim_k, self.dim_v), self.state_dtype)

    def scale(self, given: Expr) -> Expr:
        return T.if_then_else(given <= 0, T.float32(self.dim_k**-0.5), given)


def _streaming(p: _Problem, pdl: bool, *, lanes: int, across: int, threads: int, steps: int) -> PrimFunc:
    """One pass over the state. A block owns `across` vectors of `lanes` columns, in every row of one head."""
    block_v = across * lanes
    tiles = -(-p.dim_v // block_v)
    down = threads // across
    passes = -(-p.dim_k // (down * steps))
    warps = threads // WARP
    shuffles = (WARP // across).bit_length() - 1

    @T.prim_func
    def gla_decode(
        q: p.q,
        k: p.k,
        v: p.v,
        gk: p.gk,
        state: p.state,
        o: p.o,
        new_state: p.new_state,
        scale: T.float32,
        processors: T.int32,
    ) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(p.batch * p.heads * tiles, threads=threads) as block:
            assume_aligned((v, state), lanes)
            cells = T.alloc_local((steps, lanes), p.state_dtype)
            values = T.alloc_local((lanes,), p.dtype)
            queries = T.alloc_local((steps,), p.dtype)
            keys = T.alloc_local((steps,), p.dtype)
            gates = T.alloc_local((steps,), p.dtype)
            sums = T.alloc_local((lanes,), "float32")
            warp_sums = T.alloc_shared((warps, block_v), "float32")

            thread = T.get_thread_binding()
            b = T.cast(block // (p.heads * tiles), "int64")
            h = T.cast(block // tiles % p.heads, "int64")
            first_col = block % tiles * block_v
            col = first_col + thread % across * lanes
            for lane in T.unroll(lanes):
                sums[lane] = 0
            if pdl:
                # The first blocks start while the previous kernel drains, and use that time to warm L2.
                if block < PREFETCHING_BLOCKS * processors and col < p.dim_v:
                    for step in T.unroll(steps):
                        row = step * down + thread // across
                        if row < p.dim_k and thread % min(across, 8) == 0:
                            T.prefetch_l2(state[b, h, row, col])
                            if thread % across == 0 and row % 8 == 0:
                                T.prefetch_l2(gk[b, h, row])
                                T.prefetch_l2(k[b, h, row])
                                T.prefetch_l2(q[b, h, row])
                    if thread < across and thread % 8 == 0:
                        T.prefetch_l2(v[b, h, col])
                T.pdl_sync()
                T.pdl_trigger()

            if col < p.dim_v:
                for part in T.serial(passes):
                    # Issue every load before the first use, so that they are all in flight together.
                    for step in T.unroll(steps):
                        row = (part * steps + step) * down + thread // across
                        if row < p.dim_k:
                            for lane in T.vectorized(lanes):
                                cells[step, lane] = state[b, h, row, col + lane]
                    for lane in T.vectorized(lanes):
                        values[lane] = v[b, h, col + lane]
                    for step in T.unroll(steps):
                        row = (part * steps + step) * down + thread // across
                        if row < p.dim_k:
                            gates[step] = gk[b, h, row]
                            keys[step] = k[b, h, row]
                            queries[step] = q[b, h, row]
                    for step in T.unroll(steps):
                        row = (part * steps + step) * down + thread // across
                        if row < p.dim_k:
                            decay = T.exp(wide(gates[step]))
                            for lane in T.unroll(lanes):
                                cell = decay * wide(cells[step, lane]) + wide(keys[step]) * wide(values[lane])
                                sums[lane] += wide(queries[step]) * cell
                                cells[step, lane] = T.cast(cell, p.state_dtype)
                            for lane in T.vectorized(lanes):
                                new_state[b, h, row, col + lane] = cells[step, lane]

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
                    o[b, h, first_col + mine] = T.cast(sums[0] * p.scale(scale), p.dtype)

    return gla_decode


def _portable(p: _Problem, *, block_v: int) -> PrimFunc:
    @T.prim_func
    def gla_decode(
        q: p.q, k: p.k, v: p.v, gk: p.gk, state: p.state, o: p.o, new_state: p.new_state, scale: T.float32
    ) -> None:
        with T.Kernel(1):
            sums = T.alloc_local((block_v,), "float32")
            for b, h, tile in T.grid(p.batch, p.heads, -(-p.dim_v // block_v)):
                for j in T.serial(block_v):
                    sums[j] = 0
                for row in T.serial(p.dim_k):
                    decay = T.exp(wide(gk[b, h, row]))
                    for j in T.serial(block_v):
                        col = tile * block_v + j
                        if col < p.dim_v:
                            cell = decay * wide(state[b, h, row, col]) + wide(k[b, h, row]) * wide(v[b, h, col])
                            sums[j] += wide(q[b, h, row]) * cell
                            new_state[b, h, row, col] = T.cast(cell, p.state_dtype)
                for j in T.serial(block_v):
                    col = tile * block_v + j
                    if col < p.dim_v:
                        o[b, h, col] = T.cast(sums[j] * p.scale(scale), p.dtype)

    return gla_decode
