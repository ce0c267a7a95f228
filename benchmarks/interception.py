"""Existing kernels under `kernelforge run` and as `jit` entries, beside TileLang's JIT.

Usage: python -m benchmarks.interception [calls] [first] [build]

`build` needs no GPU. It times both executors of par_compile, or those that the variable EXECUTORS names.
"""

import contextlib
import functools
import importlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

import kernelforge
from benchmarks.common import run_kernelforge, scratch
from kernelforge.bench.host import CALLS, host_sample
from kernelforge.tuner.race import medians
from kernelforge.tuner.timing import Stopwatch

CONSTANTS = {"hidden": 4096, "count": 24, "eps": 1e-6, "gain": 2.0, "offset": 1.0, "floor": 0.0}
ROUNDS, PROCESSES, FIRST_CALLS = 101, 3, 6
#: The variants to build: of the short kernel, and of a product through TMA.
SPLITS, WIDTHS = range(1, 129), range(512, 512 + 64 * 128, 128)
KERNELS = Path(__file__).with_name("existing_kernels.py")
RIVALS = "TileLang's JIT", "under run", "as an op"
#: Each function, with what it takes after the tensors.
Rivals = dict[str, tuple[Callable[..., Any], list[Any]]]


def fresh_kernels() -> Any:
    """The module, with no kernel remembered."""
    sys.modules.pop("benchmarks.existing_kernels", None)
    return importlib.import_module("benchmarks.existing_kernels")


def in_child(*arguments: object, **variables: object) -> list[float]:
    """Run one of `STEPS` in a new process, perhaps under a command of kernelforge's."""
    *before, step = map(str, arguments)
    command = [sys.executable, "-m", "benchmarks.interception", step]
    command = [sys.executable, "-m", "kernelforge", *before, "--", *command] if before else command
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [float(word) for word in printed.splitlines()[-1].split()]


def tuned_entries() -> kernelforge.Kernels:
    folder, arguments = scratch(), ", ".join(f"{name}: {value}" for name, value in CONSTANTS.items())
    sizes = "dynamic: {tokens: 1..4096}, tune_at: {tokens: 16}"
    norm = f"jit: '{KERNELS}:mixed_norm', args: {{{arguments}, splits: [4, 16]}}"
    (folder / "spec.yaml").write_text(f"kernels: [{{{norm}, {sizes}}}, {{jit: '{KERNELS}:halved', {sizes}}}]")
    print(run_kernelforge("tune", folder / "spec.yaml", "--cache", folder).partition("Built")[0].strip())
    return kernelforge.load(folder)


def time_chains(title: str, rivals: Rivals, links: list[list[torch.Tensor]]) -> None:
    """The calls take turns with the two lists of tensors, so that each reads what the one before it wrote."""

    def link(call: Callable[..., Any], rest: list[Any], index: int) -> Any:
        return call(*links[index % 2], *rest)

    chains = {name: functools.partial(link, *rival) for name, rival in rivals.items()}
    stopwatch = Stopwatch(links[0][-1].device, 2 * links[0][-1].nbytes)
    report(f"GPU µs a call in a chain, {title}", stopwatch.measure(chains, ROUNDS))


def compare_calls() -> None:
    cache, seen = scratch(), scratch() / "seen"
    in_child("record", seen, "each")
    run_kernelforge("build", seen, "--cache", cache)
    ops, jit, constants = tuned_entries(), fresh_kernels(), [*CONSTANTS.values(), 16, 256]
    # TileLang's own way in, which interception would shorten.
    jit_norm, jit_halved = (functools.partial(type(each).__call__, each) for each in (jit.mixed_norm, jit.halved))
    tensors, a, b = jit.mixed_norm_tensors(16, 16), *torch.randn(2, 4096, 4096, device="cuda").bfloat16()
    jit_halved(a, torch.empty_like(a))
    jit_norm(*tensors, *constants)
    jit_product, wanted = jit.matmul(4096, 4096), [each.clone() for each in tensors]
    kernelforge.intercept(cache)
    served = fresh_kernels()
    norms = dict(
        zip(RIVALS, [(jit_norm, constants), (served.mixed_norm, constants), (ops.mixed_norm, [])], strict=True)
    )
    halves: Rivals = {
        name: (call, []) for name, call in zip(RIVALS, [jit_halved, served.halved, ops.halved], strict=True)
    }
    for name, (norm, rest) in norms.items():
        tensors[-1].zero_()
        norm(*tensors, *rest)
        halves[name][0](a, half := torch.empty_like(a))
        torch.testing.assert_close([*tensors, half], [*wanted, a / 2], atol=0, rtol=0)

    samples = {name: host_sample(call, [*tensors, *rest], {}, CALLS, a.device) for name, (call, rest) in norms.items()}
    report("Host µs a call, eight tensors", medians(samples, ROUNDS))
    for tokens in (1, 16, 4096):
        *sums, x, weight, mixes, y = jit.mixed_norm_tensors(tokens, 16)
        time_chains(f"halved, {tokens} tokens", halves, [[x, y], [y, x]])
        time_chains(f"mixed_norm, {tokens} tokens", norms, [[*sums, x, weight, mixes, y], [*sums, y, weight, mixes, x]])
    products = dict(zip(RIVALS, [jit_product, served.matmul(4096, 4096)], strict=False))
    torch.testing.assert_close(*(product(a, b) for product in products.values()), atol=0, rtol=0)
    calls = {name: functools.partial(lambda product, _: product(a, b), product) for name, product in products.items()}
    report("GPU µs a 4096³ product", Stopwatch(a.device, 3 * a.nbytes).measure(calls, ROUNDS))


def report(title: str, times: dict[str, float]) -> None:
    print(title)
    for name, taken in times.items():
        print(f"  {name:40}{taken:9.2f}  {taken / next(iter(times.values())):.3f}x")


def ask_for_each() -> list[float]:
    kernels = fresh_kernels()
    kernels.mixed_norm.compile(**CONSTANTS)
    kernels.matmul(4096, 4096)
    kernels.halved.compile()
    return [0]


def time_first_calls() -> list[float]:
    kernels, taken = fresh_kernels(), []
    for splits in range(1, FIRST_CALLS + 1):
        tensors = kernels.mixed_norm_tensors(16, splits)
        torch.cuda.synchronize()
        began = time.perf_counter()
        kernels.mixed_norm(*tensors, *CONSTANTS.values(), splits)
        torch.cuda.synchronize()
        taken.append(1e3 * (time.perf_counter() - began))
    return taken


def compare_first_calls() -> None:
    warm, seen, cache = scratch(), scratch() / "seen", scratch()
    cold = in_child("record", seen, "first_calls", TILELANG_CACHE_DIR=warm)
    run_kernelforge("build", seen, "--cache", cache)
    runs: dict[str, list[list[float]]] = {"TileLang's warm cache": [], "under run": []}
    for _ in range(PROCESSES):
        runs["TileLang's warm cache"].append(in_child("first_calls", TILELANG_CACHE_DIR=warm))
        runs["under run"].append(in_child("run", "--cache", cache, "first_calls", TILELANG_CACHE_DIR=scratch()))
    runs["TileLang, cold"] = [cold]
    for title, part in (("of a process's first kernel", slice(1)), ("of a later kernel", slice(1, None))):
        times = {name: statistics.median(ms for run in each for ms in run[part]) for name, each in runs.items()}
        report(f"ms for the first call {title}", times)


def variants() -> list[tuple[Any, list[dict[str, Any]]]]:
    kernels = fresh_kernels()
    norms = [{**CONSTANTS, "splits": splits} for splits in SPLITS]
    return [(kernels.mixed_norm, norms), (kernels.matmul, [{"n": n, "k": 4096} for n in WIDTHS])]


def miss_all() -> list[float]:

    for function, configs in variants():
        for config in configs:
            with contextlib.suppress(kernelforge.KernelMissError):
                function.compile(**config)
    return [0]


def time_par_compile() -> list[float]:
    """It leaves out tracing and even TileLang's import, which a build pays for. All variants start at once."""

    import tilelang

    def compile_all(function: Any, programs: list[Any]) -> None:
        options = {
            "out_idx": function.out_idx,
            "pass_configs": function.pass_configs,
            "target": {"kind": "cuda", "arch": "sm_90a"},
        }
        tilelang.par_compile(programs, **options, executor=os.environ["EXECUTOR"])

    traced = [(function, [function.get_tir(**config) for config in configs]) for function, configs in variants()]
    began = time.perf_counter()
    with ThreadPoolExecutor() as pool:
        list(pool.map(compile_all, *zip(*traced, strict=True)))
    return [time.perf_counter() - began]


def compare_builds() -> None:
    seen = scratch() / "seen"
    in_child("run", "--cache", scratch(), "--record", seen, "miss_all")
    times = {
        f"TileLang's par_compile, {executor}": in_child("par_compile", EXECUTOR=executor, TILELANG_CACHE_DIR=scratch())[
            0
        ]
        for executor in os.environ.get("EXECUTORS", "thread process").split()
    }
    began = time.perf_counter()
    run_kernelforge("build", seen, "--target", "sm_90a", "--cache", scratch())
    times = dict(sorted(times.items(), key=lambda item: item[1])) | {"kernelforge build": time.perf_counter() - began}
    report(f"Seconds to compile {len(SPLITS) + len(WIDTHS)} kernels on {len(os.sched_getaffinity(0))} cores", times)


STEPS = {"each": ask_for_each, "first_calls": time_first_calls, "miss_all": miss_all, "par_compile": time_par_compile}
PARTS = {"calls": compare_calls, "first": compare_first_calls, "build": compare_builds}

if __name__ == "__main__":
    for word in sys.argv[1:] or PARTS:
        if word in STEPS:
            print(*STEPS[word]())
        else:
            PARTS[word]()
