"""A cold build of 64 variants, beside TileLang's own parallel compilation of the same kernels.

Usage: python -m benchmarks.build_speed [OP [TARGET]]

OP has the dimensions rows and cols. Each figure is that of a whole new process with an empty cache, on all the cores.
"""

import importlib
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.common import scratch
from kernelforge.compiler import toolchain
from kernelforge.compiler.buckets import plan_library
from kernelforge.compiler.build import Builder
from kernelforge.frontend.declaration import Kernel, Op
from kernelforge.spec import read_spec
from kernelforge.store.cache import Cache
from kernelforge.targets import TARGETS

WIDTHS = [256 * (each + 1) for each in range(64)]


def kernels_of(spec: Path, target: str) -> tuple[Op, list[Kernel]]:
    (((op, _), served),) = Builder(Cache(scratch())).plan([(read_spec(spec), TARGETS[target])]).items()
    return op, list(plan_library(op, TARGETS[target], served).kernel_indices())


def with_tilelang(spec: str, target: str, executor: str) -> None:
    import tilelang

    op, kernels = kernels_of(Path(spec), target)
    functions = list(map(importlib.import_module(f"{op.package}.kernel").build, kernels))
    cores = len(os.sched_getaffinity(0))
    tilelang.par_compile(functions, target={"kind": "cuda", "arch": target}, num_workers=cores, executor=executor)


def seconds(*arguments: object) -> float:
    variables = {"TILELANG_CACHE_DIR": str(scratch()), "CUDA_HOME": str(Path(toolchain.nvcc()).parent.parent)}
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], env=os.environ | variables, capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode())
    return time.perf_counter() - start


def main(op: str = "silu_and_mul", target: str = "sm_90a") -> None:
    spec = scratch() / "spec.yaml"
    spec.write_text(f"kernels: {{op: {op}, dtypes: bfloat16, shapes: {{rows: 1..8192, cols: {WIDTHS}}}}}")
    count = len(kernels_of(spec, target)[1])
    print(f"{len(WIDTHS)} variants, {count} kernels, {len(os.sched_getaffinity(0))} cores")
    ours = seconds("-m", "kernelforge", "build", spec, "--target", target, "--cache", scratch())
    print(f"kernelforge build: {ours:.1f} s")
    program = "import sys; from benchmarks.build_speed import with_tilelang; with_tilelang(*sys.argv[1:])"
    for executor in ("thread", "process"):
        theirs = seconds("-c", program, spec, target, executor)
        print(f"tilelang.par_compile, {executor} executor: {theirs:.1f} s, {theirs / ours:.2f}x as long")


if __name__ == "__main__":
    main(*sys.argv[1:3])
