"""The GPU kernel of the two convolution ops."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import tilelang.language as T

from kernelforge.frontend.dsl import Buffer, Expr, PrimFunc, assume_aligned, assume_multiples, wide
from kernelforge.ops.delta.conv_problem import (
    Arguments,
    Convolution,
    Gates,
    Part,
    activate,
    as_function,
    flat_index,
    flat_size,
    load_gates,
    write_gates,
)
from kernelforge.ops.hardware import VECTOR_BYTES
from kernelforge.ops.slots import guess_slot, is_in_pool, slot_after_loads
from kernelforge.ops.stores import store_vector
from kernelforge.ops.vectors import PREFETCHED_VECTORS, as_vectors, vector_offset, vectors_a_line
from kernelforge.signature import ITEM_BYTES

if TYPE_CHECKING:
    from kernelforge.plugin import Kernel

Index = tuple[Expr, ...]


def build(kernel: "Kernel") -> PrimFunc:
    p = _Tiling(kernel)
    return as_function(p, lambda arguments: _by_channels(p, arguments, kernel.target.has_pdl))


class _Tiling(Convolution):
    """A thread takes `lanes` neighbouring channels of a row, or else the gates of a head, in the row's last blocks."""

    def __init__(self, kernel: "Kernel") -> None:
        super().__init__(kernel.family, any_strides=kernel.config.strategy != "vectors")
        self.lanes, self.threads = (dict(kernel.config.knobs)[name] for name in ("lanes", "threads"))
        self.channel_tiles = -(-self.channels // (self.lanes * self.threads))
        self.per_line = vectors_a_line(self.dtype, self.lanes)
        widest = VECTOR_BYTES // ITEM_BYTES[self.dtype]
        #: A thread's weights are neighbours, and are loaded as vectors of this many.
        self.weight_lanes = math.gcd(self.lanes * self.width, widest) if self.lanes > 1 else 1

    def has_channel(self, channel: Expr) -> Expr:
        """For a thread in a block of channels."""
        return True if self.channels % (self.lanes * self.threads) == 0 else channel < self.channels


@T.macro
def _load(cells: Buffer, first: Index, tensor: Buffer, at: Index, lanes: int) -> None:
    """Copy a vector that starts at `tensor[at]` to registers, from `cells[first]` on."""
    vectors, offset = as_vectors(tensor, lanes), T.alloc_var("int64", vector_offset(tensor, at, lanes))
    for lane in T.vectorized(lanes):
        cells[(*first[:-1], first[-1] + lane)] = vectors[offset, lane]


@T.macro
def _store(cells: Buffer, first: Index, tensor: Buffer, at: Index, lanes: int) -> None:
    offset = T.alloc_var("int64", vector_offset(tensor, at, lanes))
    store_vector(as_vectors(tensor, lanes), (offset, 0), cells, first, lanes)


@T.macro
def _in_part(parts: Sequence[Part], channel: Expr, move: Callable[..., None], *arguments: object) -> None:
    """Call `move` with the part that a channel is in, and its place there."""
    if len(parts) == 1 or channel < parts[1].first:
        move(*arguments, parts[0], channel - parts[0].first)
    elif len(parts) > 1:
        _in_part(parts[1:], channel, move, *arguments)


@T.macro
def _prefetch_input(b: Expr, part: Part, element: Expr) -> None:
    T.prefetch_l2(part.x[flat_index(part.x, b, element)])


@T.macro
def _load_input(p: _Tiling, window: Buffer, b: Expr, part: Part, element: Expr) -> None:
    _load(window, (p.width - 1, 0), part.x, flat_index(part.x, b, element), p.lanes)


@T.macro
def _store_output(p: _Tiling, outputs: Buffer, b: Expr, part: Part, element: Expr) -> None:
    _store(outputs, (0,), part.y, flat_index(part.y, b, element), p.lanes)


@T.macro
def _load_history(p: _Tiling, window: Buffer, pool: Buffer, slot: Expr, channel: Expr) -> None:
    for age in T.unroll(p.width - 1):
        _load(window, (age, 0), pool, (slot, channel, age), p.lanes)


@T.macro
def _prefetch_gates(gates: Gates, b: Expr, head: Expr) -> None:
    T.prefetch_l2(gates.a[flat_index(gates.a, b, head)])
    T.prefetch_l2(gates.b[flat_index(gates.b, b, head)])
    T.prefetch_l2(gates.a_log[head])
    T.prefetch_l2(gates.dt_bias[head])


@T.macro
def _load_filter(p: _Tiling, weights: Buffer, biases: Buffer, a: Arguments, channel: Expr) -> None:
    for vector in T.unroll(p.lanes * p.width // p.weight_lanes):
        first = vector * p.weight_lanes
        _load(weights, (first,), a.weight, (channel + first // p.width, first % p.width), p.weight_lanes)
    for lane in T.vectorized(p.lanes):
        biases[lane] = T.cast(0, p.dtype)
    if a.has_bias:
        _load(biases, (0,), a.bias, (channel,), p.lanes)


@T.macro
def _convolve(p: _Tiling, a: Arguments, b: Expr, channel: Expr, guess: Expr) -> None:
    """The whole warp must come here, also its threads that are past the last channel."""
    # The pool's inputs, oldest first, and then the new one.
    window = T.alloc_local((p.width, p.lanes), p.dtype)
    weights = T.alloc_local((p.lanes * p.width,), p.dtype)
    biases = T.alloc_local((p.lanes,), p.dtype)
    sums = T.alloc_local((p.lanes,), "float32")
    outputs = T.alloc_local((p.lanes,), p.dtype)

    if p.has_channel(channel):
        _load_filter(p, weights, biases, a, channel)
        _in_part(a.parts, channel, _load_input, p, window, b)
        # Where the guess was right, no load waits for another.
        if is_in_pool(guess, p.pool_size):
            _load_history(p, window, a.pool, guess, channel)
    slot = slot_after_loads(a.slots, b)
    if p.has_channel(channel):
        for lane in T.unroll(p.lanes):
            sums[lane] = 0
        if is_in_pool(slot, p.pool_size):
            if slot != guess:
                _load_history(p, window, a.pool, slot, channel)
            for age in T.unroll(p.width - 1):
                _store(window, (age + 1, 0), a.pool, (slot, channel, age), p.lanes)
            for lane in T.unroll(p.lanes):
                sums[lane] = wide(biases[lane])
                for age in T.unroll(p.width):
                    sums[lane] += wide(window[age, lane]) * wide(weights[lane * p.width + age])
            activate(sums, a.silu)
        for lane in T.unroll(p.lanes):
            outputs[lane] = T.cast(sums[lane], p.dtype)
        _in_part(a.parts, channel, _store_output, p, outputs, b)


@T.macro
def _gate(p: _Tiling, gates: Gates, slots: Buffer, b: Expr, head: Expr) -> None:
    """The whole warp must come here too."""
    given, rate = T.alloc_local((3,), p.dtype), T.alloc_local((1,), "float32")
    if head < flat_size(gates.g):
        load_gates(given, rate, gates, b, head)
    slot = slot_after_loads(slots, b)
    if head < flat_size(gates.g):
        write_gates(given, rate, gates, b, head, is_in_pool(slot, p.pool_size))


@T.macro
def _by_channels(p: _Tiling, a: Arguments, pdl: bool) -> None:
    T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
    heads = flat_size(a.gates.g) if a.gates is not None else 0
    tiles = p.channel_tiles - (-heads // p.threads)
    # A call with no rows is still launched, since its pool is not empty, and the driver wants a block.
    with T.Kernel(T.max(p.batch * tiles, 1), threads=p.threads) as block:
        # The previous kernel may still be writing any of them when this one starts.
        T.annotate_restrict_buffers(*a.tensors)
        assume_aligned([part.x for part in a.parts], p.lanes)
        # The stride of a last axis of one element is never used, and the launcher calls it 1.
        assume_multiples(a.pool.strides if p.width > 2 else a.pool.strides[:1], p.lanes)
        thread = T.get_thread_binding()
        # Held in registers, since TileLang takes a minute to reason about the divisions in every index.
        b = T.alloc_var("int64", T.cast(block // tiles, "int64"))
        tile = T.alloc_var("int32", block % tiles)
        vector = T.alloc_var("int64", T.cast(tile, "int64") * p.threads + thread)
        channel, head = vector * p.lanes, vector - p.channel_tiles * p.threads
        has_channels = T.And(b < p.batch, tile < p.channel_tiles)
        has_gates = T.And(b < p.batch, tile >= p.channel_tiles)
        guess = T.alloc_var("int64", -1)
        if pdl:
            # The next kernel can start its own prefetches from now on.
            T.pdl_trigger()
            if block < PREFETCHED_VECTORS // p.threads * a.processors:
                if has_channels and p.has_channel(channel):
                    T.prefetch_l2(a.weight[channel, 0])
                    if thread % p.per_line == 0:
                        _in_part(a.parts, channel, _prefetch_input, b)
                        if a.has_bias:
                            T.prefetch_l2(a.bias[channel])
                    guess = guess_slot(a.slots, b)
                    if thread % p.per_line == 0 and is_in_pool(guess, p.pool_size):
                        for age in T.unroll(p.width - 1):
                            T.prefetch_l2(a.pool[guess, channel, age])
                if a.gates is not None and has_gates and head < heads:
                    _prefetch_gates(a.gates, b, head)
            T.pdl_sync()

        if has_channels:
            _convolve(p, a, b, channel, guess)
        if a.gates is not None and has_gates:
            _gate(p, a.gates, a.slots, b, head)
