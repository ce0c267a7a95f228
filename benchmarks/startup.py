"""Time and memory from `import kernelforge` to the first GLA result, with torch and the device already up.

Usage: python benchmarks/startup.py [CACHE]

The cache must hold the built-in gla_decode spec. Each run is a new process that cannot import the compiler's packages,
as on a server without the `compiler` extra.
"""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

RUNS = 5
COMPILER_MODULES = ("tilelang", "ml_dtypes", "torch_c_dlpack_ext")


def resident_megabytes() -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmRSS"))
    return int(line.split()[1]) * 1024 / 1e6


def one_run(cache: str | None) -> None:
    sys.modules.update(dict.fromkeys(COMPILER_MODULES))  # type: ignore[arg-type]
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    token = torch.zeros(4, 1, 32, 128, dtype=torch.bfloat16, device=device).unbind()
    state = torch.zeros(1, 32, 128, 128, dtype=torch.bfloat16, device=device)
    state.cpu()

    megabytes, start = resident_megabytes(), time.perf_counter()
    import kernelforge

    o, _ = kernelforge.load(cache).gla_decode(*token, state)
    o.cpu()
    seconds = time.perf_counter() - start
    print(json.dumps({"device": device, "seconds": seconds, "megabytes": resident_megabytes() - megabytes}))


def main(arguments: list[str]) -> None:
    if arguments[:1] == ["--one-run"]:
        one_run(arguments[1] if len(arguments) > 1 else None)
        return
    command = [sys.executable, __file__, "--one-run", *arguments]
    runs = [json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout) for _ in range(RUNS)]
    for name in ("seconds", "megabytes"):
        values = [run[name] for run in runs]
        print(f"{name} on {runs[0]['device']}: median {statistics.median(values):.3f}, most {max(values):.3f}")


if __name__ == "__main__":
    main(sys.argv[1:])
