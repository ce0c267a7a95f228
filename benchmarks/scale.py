"""`ls`, `load` and a build with nothing to do, at 200 and at 2,000 variants.

Usage: python -m benchmarks.scale [TARGET]

Of the variants, a tenth have a width that is compiled in, and so kernels of their own. Each has the default 14 tuning
points. A figure is that of a whole new process, Python's own start included. None of the three imports torch.
"""

import os
import statistics
import subprocess
import sys
import time

from benchmarks.common import run_kernelforge, scratch

SIZES, RUNS = (200, 2000), 5


def spec(variants: int) -> str:
    counts = {"add": variants * 9 // 20, "mul": variants * 9 // 20, "silu_and_mul": variants // 10}
    lines = ["kernels:"]
    for op, count in counts.items():
        lines += [f"  - op: {op}", "    dtypes: bfloat16", "    shapes:"]
        lines += [f"      - {{rows: 1..8192, cols: {64 * (1 + each)}}}" for each in range(count)]
    return "\n".join(lines)


def measure(arguments: list[str]) -> tuple[float, float]:
    """A process's seconds, and the most megabytes that it held."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def main(target: str = "sm_90a") -> None:
    commands = {("Python alone", 0): ["-c", "pass"]}
    for size in SIZES:
        cache = scratch()
        (cache / "spec.yaml").write_text(spec(size))
        build = ["build", str(cache / "spec.yaml"), "--target", target, "--cache", str(cache)]
        run_kernelforge(*build)
        commands["ls", size] = ["-m", "kernelforge", "ls", "--cache", str(cache)]
        commands["load", size] = ["-c", "import sys, kernelforge; kernelforge.load(sys.argv[1])", str(cache)]
        commands["build", size] = ["-m", "kernelforge", *build]
    runs = [{case: measure(command) for case, command in commands.items()} for _ in range(RUNS)]
    for name, size in sorted(commands):
        seconds, megabytes = map(statistics.median, zip(*(run[name, size] for run in runs), strict=True))
        print(f"{name:14}{size:6,} variants: {seconds:.2f} s, {megabytes:.0f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:2])
