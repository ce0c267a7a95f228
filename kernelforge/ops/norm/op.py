import dataclasses
import math
from collections.abc import Mapping

from kernelforge.ops.hardware import LINE_BYTES, VECTOR_BYTES, WARP
from kernelforge.plugin import Config, Dim, Key, Op, Target, Tensor
from kernelforge.signature import ITEM_BYTES

#: A larger block would leave little of its multiprocessor to the next kernel, which starts while this one waits.
_MOST_THREADS = 512
#: Rows that need no more than a warp each share a block of this size.
_SHARED_BLOCK = 128
#: The most vectors of a row that a thread holds in registers. A longer row is read twice.
_MOST_STEPS = 8
#: Up to this many elements, a call takes as long as one thread does, and memory is not the limit.
_FEW_ELEMENTS = 2**20


def _tensors(dtype: str, options: Mapping[str, str]) -> dict[str, Tensor]:
    rows = Tensor(dtype, ("rows", "cols"), folded=True)
    return {"x": rows, "residual": rows, "gate": rows, "weight": Tensor(dtype, ("cols",)), "y": rows}


def _tiling(strategy: str, cols: int, lanes: int, steps: int) -> Config:
    """A team of threads takes a row, with about `steps` vectors for each thread."""
    vectors = cols // lanes
    wanted = math.ceil(vectors / steps)
    if wanted <= WARP:
        team, threads = 1 << (wanted - 1).bit_length(), _SHARED_BLOCK
    else:
        team = threads = min(math.ceil(wanted / WARP) * WARP, _MOST_THREADS)
    passes = math.ceil(vectors / (team * _MOST_STEPS))
    return Config.of(strategy, lanes=lanes, steps=math.ceil(vectors / (team * passes)), team=team, threads=threads)


def _vectors(key: Key, thread_bytes: int) -> Config:
    """Each thread takes about that many bytes of a row, in the widest vectors that rows start on."""
    cols, item_bytes = key.size("cols"), ITEM_BYTES[key.dtype]
    lanes = math.gcd(min(thread_bytes, VECTOR_BYTES) // item_bytes, cols)
    # A team reads at least a cache line at each step.
    most_steps = min(max(cols * item_bytes // LINE_BYTES, 1), _MOST_STEPS)
    return _tiling("vectors", cols, lanes, min(thread_bytes // (lanes * item_bytes), most_steps))


def _thread_bytes(key: Key) -> tuple[int, ...]:
    """The choices, least first. With a gate each element takes longer, so few rows are spread over more threads."""
    return (8, 16, 32) if key.op == "gated_rms_norm" else (16, 32, 64, 128)


def _configs(family: Key, target: Target) -> list[Config]:
    if not target.is_cuda:
        return [Config.of("portable")]
    return sorted({_vectors(family, thread_bytes) for thread_bytes in _thread_bytes(family)})


def _default(key: Key, target: Target) -> Config:
    if not target.is_cuda:
        return Config.of("portable")
    if key.size("rows") * key.size("cols") <= _FEW_ELEMENTS:
        return _vectors(key, _thread_bytes(key)[0])
    # A thread has this many bytes on their way from memory, which the other ops take from two tensors.
    in_flight = 32 if key.size("rows") * key.size("cols") <= 2 * _FEW_ELEMENTS else 64
    return _vectors(key, in_flight if key.op == "rms_norm" else in_flight // 2)


def _view_configs(family: Key, target: Target) -> list[Config]:
    return [_tiling("strided", family.size("cols"), 1, 4)] if target.is_cuda else []


_NORM = Op(
    name="rms_norm",
    summary="x / sqrt(mean(x^2) + eps) * (weight + offset), over the last axis.",
    dims=(Dim("rows", ranged=True), Dim("cols")),
    inputs=("x", "weight"),
    scalars={"eps": 1e-6, "offset": 0.0},
    outputs=("y",),
    takes_out=True,
    out_may_be=("x",),
    tensors=_tensors,
    strategies=("vectors", "portable"),
    configs=_configs,
    default=_default,
    view_configs=_view_configs,
    # For each element: its square, the sum of those, the offset, and two products.
    flops=lambda key: 5 * key.size("rows") * key.size("cols"),
)
_FUSED = dataclasses.replace(
    _NORM,
    name="fused_add_rms_norm",
    summary="Set residual to x + residual, and x to the rms_norm of that sum before it is rounded.",
    inputs=("x", "residual", "weight"),
    mutates=("x", "residual"),
    outputs=(),
    takes_out=False,
    out_may_be=(),
    flops=lambda key: 6 * key.size("rows") * key.size("cols"),
)
_GATED = dataclasses.replace(
    _NORM,
    name="gated_rms_norm",
    summary="rms_norm(x, weight) * silu(gate), which is rounded once.",
    inputs=("x", "gate", "weight"),
    scalars={"eps": 1e-6},
    flops=lambda key: 9 * key.size("rows") * key.size("cols"),
)
OPS = [_NORM, _FUSED, _GATED]
