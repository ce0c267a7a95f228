"""What `intercept` costs with 100 and with 1,000 recorded kernels. It needs no GPU.

Usage: python -m benchmarks.many_recorded [TARGET]
"""

import contextlib
import statistics
import subprocess
import sys
import time

import kernelforge
from benchmarks.common import resident_megabytes, run_kernelforge, scratch

COUNTS, PROCESSES = (100, 1000), 5


def measure(cache: str) -> None:
    import tilelang  # noqa: F401

    resident, began = resident_megabytes(), time.perf_counter()
    kernelforge.intercept(cache)
    print(time.perf_counter() - began, resident_megabytes() - resident)


def compare(target: str) -> None:
    from benchmarks.existing_kernels import mixed_norm

    seen, cache = scratch() / "seen", scratch()
    for count in COUNTS:
        kernelforge.intercept(cache, record=seen)
        for index in range(count):
            with contextlib.suppress(kernelforge.KernelMissError):
                mixed_norm.compile(hidden=4096, count=24, eps=1e-6, gain=index, offset=1.0, floor=0.0)
        run_kernelforge("build", seen, "--target", target, "--cache", cache)
        command = [sys.executable, "-m", "benchmarks.many_recorded", "--measure", str(cache)]
        runs = [map(float, subprocess.check_output(command, text=True).split()) for _ in range(PROCESSES)]
        seconds, megabytes = map(statistics.median, zip(*runs, strict=True))
        print(f"{count:5,} kernels for {target}: {seconds:.3f} s and {megabytes:.1f} MB beyond TileLang's import")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(sys.argv[2])
    else:
        compare(sys.argv[1] if sys.argv[1:] else "sm_90a")
