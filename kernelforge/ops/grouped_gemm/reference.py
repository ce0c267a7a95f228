import functools
import itertools
import random
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from kernelforge.frontend.reference import ARITHMETIC_SLACK
from kernelforge.ops.grouped_gemm.op import LAYOUTS, layout_of, sums_rows
from kernelforge.ops.hardware import VECTOR
from kernelforge.ops.peers import vllm_module
from kernelforge.plugin import Key
from kernelforge.plugin.reference import Inputs, Peer, Reference, Workload, normal

#: The standard deviation of the logarithm of a group's popularity. Of 128 groups, the busiest gets about 5x the mean.
_SKEW = 0.75
#: DeepGEMM gives each tile of this many rows to one group.
_DEEP_GEMM_ROWS = 128


def _products(a: Tensor, b: Tensor, c: Tensor, ends: Sequence[int], layout: str) -> Iterator[tuple[Tensor, ...]]:
    """Each group's two factors, and the part of c that their product fills."""
    bounds = itertools.accumulate(ends, lambda start, end: min(max(start, end), len(a)), initial=0)
    for group, (start, end) in enumerate(itertools.pairwise(bounds)):
        rows = slice(start, end)
        if layout[0] == "t":
            yield a[rows].T, b[:, rows].T if layout == "tt" else b[rows], c[group]
        elif end > start:
            yield a[rows], b[group].T if layout == "nt" else b[group], c[rows]


def _output_shape(a: Tensor, b: Tensor, ends: Tensor, layout: str) -> tuple[int, ...]:
    width = b.shape[-2 if layout[1] == "t" else -1]
    return (len(ends), a.shape[1], width) if layout[0] == "t" else (len(a), width)


def grouped_gemm(a: Tensor, b: Tensor, ends: Tensor, *, layout: str = "nt", out: Tensor | None = None) -> Tensor:
    wide = torch.promote_types(a.dtype, torch.float32)
    c = a.new_zeros(_output_shape(a, b, ends, layout)) if out is None else out
    for left, right, product in _products(a, b, c, ends.tolist(), layout):
        product.copy_(left.to(wide) @ right.to(wide))
    return c


def _uneven(rows: int, groups: int) -> list[int]:
    """Sizes as a router gives them: each row picks a group, and some groups are more popular than others."""
    chance = random.Random(0)
    popularity = [chance.lognormvariate(0, _SKEW) for _ in range(groups)]
    sizes = [0] * groups
    for group in chance.choices(range(groups), popularity, k=rows):
        sizes[group] += 1
    return sizes


def _even(rows: int, groups: int) -> list[int]:
    return [rows // groups + (1 if group < rows % groups else 0) for group in range(groups)]


def _ends(sizes: Sequence[int], generator: torch.Generator) -> Tensor:
    return torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=generator.device)


def _a(key: Key, generator: torch.Generator) -> Tensor:
    dims, _, _ = LAYOUTS[layout_of(key)]
    return normal(tuple(map(key.size, dims)), key.dtype, generator)


def _b(key: Key, generator: torch.Generator) -> Tensor:
    _, dims, _ = LAYOUTS[layout_of(key)]
    *others, length = map(key.size, dims)
    # In tt, rows are padded to whole vectors, as a caller who wants speed would pass them.
    padded = -(-length // VECTOR) * VECTOR if layout_of(key) == "tt" else length
    return normal((*others, padded), key.dtype, generator, std=0.1)[..., :length]


def _inputs(key: Key, generator: torch.Generator) -> Inputs:
    return _a(key, generator), _b(key, generator), _ends(_uneven(key.size("rows"), key.size("groups")), generator)


def _workload(split: Callable[[int, int], list[int]], key: Key, generator: torch.Generator) -> Workload:
    rows, groups, n, k = (size for _, size in key.dims)
    # In tt, grouped_mm takes only groups of whole vectors.
    unit = VECTOR if layout_of(key) == "tt" and rows % VECTOR == 0 else 1
    sizes = [size * unit for size in split(rows // unit, groups)]
    used = [size for size in sizes if size]
    touched = groups if sums_rows(key) else len(used)

    def sets() -> Iterator[Inputs]:
        while True:
            b = _b(key, generator)
            if 2 * touched > groups:
                yield _a(key, generator), b, _ends(sizes, generator)
                continue
            # Weights of their own for each set would not fit in memory. Sets that use different groups share them.
            order = random.Random(0).sample(range(groups), groups)
            for first in range(0, groups - touched + 1, touched):
                chosen = dict(zip(order[first : first + touched], used, strict=True))
                yield _a(key, generator), b, _ends([chosen.get(group, 0) for group in range(groups)], generator)

    return Workload(2 * (rows * (n + k) + touched * n * k) + 4 * groups, sets())


def _slack(key: Key) -> float:
    """Tensor cores round each partial sum toward zero, so the error grows with the number of terms."""
    return max(ARITHMETIC_SLACK, key.size("rows" if sums_rows(key) else "k") * 2.0**-26)


def cublas_per_group() -> Callable[..., Tensor]:
    """The host must know the sizes. It reads them once for each set of inputs, outside the timing."""
    known: dict[int, list[int]] = {}

    def call(a: Tensor, b: Tensor, ends: Tensor, *, layout: str) -> Tensor:
        if ends.data_ptr() not in known:
            known[ends.data_ptr()] = ends.tolist()
        c = a.new_empty(_output_shape(a, b, ends, layout))
        for left, right, product in _products(a, b, c, known[ends.data_ptr()], layout):
            torch.mm(left, right, out=product)
        return c

    return call


def _grouped_mm(a: Tensor, b: Tensor, ends: Tensor, *, layout: str) -> Tensor:
    return torch.nn.functional.grouped_mm(a.mT if layout[0] == "t" else a, b.mT if layout[1] == "t" else b, offs=ends)


def _grouped_mm_takes(key: Key, inputs: Inputs) -> bool:
    """Elsewhere it waits for the host, which no graph can hold, or stops the device with an assertion."""
    rows, groups, n, k = (size for _, size in key.dims)
    is_one_kernel = key.dtype == "bfloat16" and torch.cuda.get_device_capability()[0] in (9, 10)
    whole_vectors = [n, k, rows] if sums_rows(key) else [n, k]
    if layout_of(key) == "tt":
        whole_vectors += (ends := inputs[2].tolist())
        if len({0, *ends}) <= groups:
            return False
    return is_one_kernel and groups < 1024 and not any(size % VECTOR for size in whole_vectors)


def _deep_gemm() -> Callable[..., Tensor]:
    """It wants each row's group in place of the ends. That is made once for each set of inputs, outside the timing."""
    deep_gemm = vllm_module("vllm.third_party.deep_gemm")
    deep_gemm.set_pdl(True)
    known: dict[int, Tensor] = {}

    def call(a: Tensor, b: Tensor, ends: Tensor, *, layout: str) -> Tensor:
        if ends.data_ptr() not in known:
            rows = torch.arange(len(a), dtype=ends.dtype, device=ends.device)
            known[ends.data_ptr()] = torch.bucketize(rows, ends, right=True, out_int32=True)
        c = a.new_empty(_output_shape(a, b, ends, layout))
        getattr(deep_gemm, f"m_grouped_bf16_gemm_{layout}_contiguous")(a, b, c, known[ends.data_ptr()])
        return c

    return call


def _deep_gemm_takes(key: Key, inputs: Inputs) -> bool:
    """Other groups it would have to pad, and its sum over rows adds to what c held. Neither is the same work."""
    is_whole = not (key.size("n") % VECTOR or key.size("k") % VECTOR or (inputs[2] % _DEEP_GEMM_ROWS).any())
    is_supported = key.dtype == "bfloat16" and not sums_rows(key)
    return is_whole and is_supported and torch.cuda.get_device_capability()[0] in (9, 10)


REFERENCES = {
    "grouped_gemm": Reference(
        grouped_gemm,
        _inputs,
        peers=(
            Peer("cuBLAS per group", "torch", cublas_per_group),
            Peer("grouped_mm", "torch", lambda: _grouped_mm, _grouped_mm_takes),
            Peer("DeepGEMM", "vllm", _deep_gemm, _deep_gemm_takes),
        ),
        workloads={"uneven": functools.partial(_workload, _uneven), "even": functools.partial(_workload, _even)},
        slack=_slack,
        synchronises=True,
    )
}
