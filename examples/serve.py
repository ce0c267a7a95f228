"""An ordinary TileLang program, which knows nothing of kernelforge. It runs on a GPU, or else on the CPU.

TileLang compiles the kernel once for each width, at its first call. A server would stall there.
"""

import time
from typing import Any

import tilelang
import tilelang.language as T
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@tilelang.jit(target="cuda" if DEVICE == "cuda" else "c")
def layer_scale(x: Any, residual: Any, scale: Any, block: int = 256) -> Any:
    tokens, width = T.dynamic("tokens"), T.const("width")
    x: T.Tensor[[tokens, width], T.float32]
    residual: T.Tensor[[tokens, width], T.float32]
    scale: T.Tensor[[width], T.float32]
    y = T.empty([tokens, width], T.float32)
    with T.Kernel(tokens, T.ceildiv(width, block), threads=128) as (token, part):
        for at in T.Parallel(block):
            col = part * block + at
            y[token, col] = residual[token, col] + x[token, col] * scale[col]
    return y


def main() -> None:
    for tokens, width in ((4, 1024), (7, 1024), (4, 4096)):
        x, residual = torch.randn(2, tokens, width, device=DEVICE)
        scale = torch.randn(width, device=DEVICE)
        start = time.perf_counter()
        y = layer_scale(x, residual, scale).cpu()
        milliseconds = (time.perf_counter() - start) * 1e3
        torch.testing.assert_close(y, (residual + x * scale).cpu())
        print(f"{tokens} tokens of {width} on {DEVICE}: {milliseconds:,.1f} ms, and the result matches torch")


if __name__ == "__main__":
    main()
