"""Time and memory from the import to the first GLA result, with torch and the device already up.

Usage: python -m benchmarks.startup [CACHE...]

Each cache must hold the built-in gla_decode spec. With none, this builds one with every built-in spec. Each run is a
new process. That of a server cannot import the compiler's packages, as where the `compiler` extra is not installed. The
check of a signature is timed on a signed copy of the first cache.
"""

import json
import os
import statistics
import subprocess
import sys
import time

from benchmarks.common import resident_megabytes, run_kernelforge, scratch

RUNS = 5
COMPILER_MODULES = ("tilelang", "ml_dtypes", "torch_c_dlpack_ext")
BATCH, HEADS, DIM = 1, 32, 128


def one_run(kind: str, cache: str) -> None:
    if kind in ("server", "trusting"):
        sys.modules.update(dict.fromkeys(COMPILER_MODULES))  # type: ignore[arg-type]
    os.environ["TILELANG_CACHE_DIR"] = cache
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    q, k, v, gk = torch.full((4, BATCH, HEADS, DIM), -0.5, dtype=torch.bfloat16, device=device)
    state = torch.zeros(BATCH, HEADS, DIM, DIM, dtype=torch.bfloat16, device=device)
    state.cpu()

    megabytes, start = resident_megabytes(), time.perf_counter()
    if kind == "jit":
        from benchmarks import tilelang_peers

        step = tilelang_peers.gla_decode(BATCH, HEADS, DIM)
    else:
        import kernelforge

        step = kernelforge.load(cache, trust=[f"{cache}.pub"] if kind == "trusting" else None).gla_decode
    o = step(q, k, v, gk, state)[0].cpu()
    figures = {"seconds": time.perf_counter() - start, "megabytes": resident_megabytes() - megabytes}
    torch.testing.assert_close(o, torch.full_like(o, -(0.5**3) * DIM**0.5))
    print(json.dumps(figures))


def main(caches: list[str]) -> None:
    from kernelforge.compiler.gpu import present_gpu

    if not caches:
        run_kernelforge("build", "--cache", every_spec := scratch())
        caches = [str(every_spec)]
    signed = str(scratch() / "signed")
    run_kernelforge("keygen", signed)
    run_kernelforge("push", signed, "--sign", f"{signed}.key", "--cache", caches[0])
    runs: dict[str, list[dict[str, float]]] = {}
    for _ in range(RUNS):
        cases = {f"kernelforge, {cache}": ("server", cache) for cache in caches}
        cases[f"kernelforge with a signature check, {caches[0]}"] = "trusting", signed
        cases[f"kernelforge with the compiler extra, {caches[0]}"] = "builder", caches[0]
        if present_gpu():
            jit = "jit", str(scratch())
            cases |= {"TileLang JIT, empty cache": jit, "TileLang JIT, warm cache": jit}
        for name, case in cases.items():
            output = subprocess.check_output([sys.executable, "-m", "benchmarks.startup", "--one-run", *case])
            runs.setdefault(name, []).append(json.loads(output.splitlines()[-1]))
    for name, each in runs.items():
        seconds, megabytes = ([run[figure] for run in each] for figure in ("seconds", "megabytes"))
        spread = f"{min(seconds):.3f} to {max(seconds):.3f}"
        print(f"{name}: median {statistics.median(seconds):.3f} s ({spread}), {statistics.median(megabytes):.0f} MB")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one-run"]:
        one_run(*sys.argv[2:])
    else:
        main(sys.argv[1:])
