"""What one eager add costs the host, beside torch, TileLang's JIT and Triton, and what a second launch adds.

Usage: python -m benchmarks.host_time
"""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import kernelforge
from benchmarks import tilelang_peers
from benchmarks.common import build
from kernelforge.bench.host import CALLS, host_sample
from kernelforge.frontend.loader import known_ops
from kernelforge.runtime import serving
from kernelforge.tuner.race import medians

ROWS, COLS, VARIANTS, ROUNDS = 16, 4096, 1000, 201
#: A plugin that gives x + 1 in each of these ways.
STAGED = Path(__file__).parent.parent / "tests" / "plugins" / "steps"
STRATEGIES = {"one launch": "one", "two launches": "twice", "two launches and a workspace": "two"}


@triton.jit
def triton_kernel(a, b, y, count, block: tl.constexpr):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN201
    at = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(y + at, tl.load(a + at, at < count) + tl.load(b + at, at < count), at < count)


def triton_add(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    out, count = torch.empty_like(a) if out is None else out, a.numel()
    triton_kernel[((count + 1023) // 1024,)](a, b, out, count, 1024)
    return out


def with_add(shapes: list[str]) -> kernelforge.Kernels:
    spec = f"kernels: [{{op: add, dtypes: float16, tune_at: {{rows: 1}}, shapes: [{', '.join(shapes)}]}}]"
    return kernelforge.load(build(spec))


def compare_adds() -> None:
    # Ranges that differ in both dimensions make both levels of the dispatch tree large.
    others = [f"{{rows: 1..{ROWS + n}, cols: {8 * n}}}" for n in range(1, VARIANTS + 1) if 8 * n != COLS]
    wanted = f"{{rows: 1..{2 * ROWS}, cols: {COLS}}}"
    kernels = with_add([wanted])
    rivals: dict[str, Callable[..., Any]] = {
        "torch.add": torch.add,
        "kernelforge": kernels.add,
        f"kernelforge, {1 + len(others):,} variants": with_add([wanted, *others]).add,
        "Triton": triton_add,
    }
    a, b, y = torch.randn(3, ROWS, COLS, dtype=torch.float16, device="cuda").unbind()
    calls: dict[tuple[str, str], functools.partial[Any]] = {}
    for name, add in rivals.items():
        calls[name, "allocating"], calls[name, "out="] = (
            functools.partial(add, a, b),
            functools.partial(add, a, b, out=y),
        )
    calls["TileLang JIT", "allocating"] = functools.partial(tilelang_peers.add(ROWS, COLS, allocates=True), a, b)
    calls["TileLang JIT", "out="] = functools.partial(tilelang_peers.add(ROWS, COLS, allocates=False), a, b, y)
    # Tracing defines the torch ops.
    torch.compile(kernels.add, backend="eager", fullgraph=True)(a, b)
    signature = known_ops()["add"].signature
    name, label = serving.torch_name(kernels._load, signature), str(serving.Label.of(kernels._load))
    in_graph = "kernelforge, as a compiled graph calls it"
    calls[in_graph, "allocating"] = functools.partial(getattr(torch.ops.kernelforge, name).default, a, b, label)
    calls[in_graph, "out="] = functools.partial(getattr(torch.ops.kernelforge, f"_{name}").into, a, b, y, label)

    for (name, form), call in calls.items():
        y.zero_()
        result = call()
        torch.testing.assert_close(y if form == "out=" else result, a + b, atol=0, rtol=0, msg=f"{name} is wrong")
    samples = {case: host_sample(call.func, call.args, call.keywords, CALLS, a.device) for case, call in calls.items()}
    times = medians(samples, ROUNDS)
    print(f"float16 [{ROWS}, {COLS}] on {torch.cuda.get_device_name()}, µs a call")
    for (name, form), time in times.items():
        print(f"{name:44}{form:12}{time:6.2f}  {time / times['torch.add', form]:.2f}x torch.add")


def compare_launches() -> None:
    x, y = torch.randn(2, ROWS, 256, device="cuda").unbind()
    samples = {}
    for name, strategy in STRATEGIES.items():
        entry = f"{{op: staged, dtypes: float32, strategies: {strategy}, shapes: {{rows: 1..{2 * ROWS}, cols: 256}}}}"
        staged = kernelforge.load(build(f"plugins: {json.dumps(str(STAGED))}\nkernels: {entry}")).staged
        for form, keywords in (("allocating", {}), ("out=", {"out": y})):
            y.zero_()
            torch.testing.assert_close(staged(x, **keywords), x + 1, atol=0, rtol=0, msg=f"{name} is wrong")
            samples[name, form] = host_sample(staged, [x], keywords, CALLS, x.device)
    times = medians(samples, ROUNDS)
    for (name, form), time in times.items():
        print(f"{name:44}{form:12}{time:6.2f}  {time / times['one launch', form]:.2f}x one launch")


if __name__ == "__main__":
    compare_adds()
    compare_launches()
