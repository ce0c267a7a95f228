"""Run a GLA decode loop from a built cache, on the best device present, and check it against torch.

Usage: python examples/decode_loop.py [CACHE]
"""

import sys

import torch

import kernelforge

BATCH, HEADS, DIM, STEPS = 4, 32, 128, 16


def main() -> None:
    kernels = kernelforge.load(sys.argv[1] if len(sys.argv) > 1 else None)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        kernels.preload(device)
    except kernelforge.CacheError as reason:
        if device == "cpu":
            raise
        print(f"Using the cpu: {reason}")
        device = "cpu"

    torch.manual_seed(0)
    state = torch.zeros(BATCH, HEADS, DIM, DIM, dtype=torch.bfloat16, device=device)
    exact_state = state.double()
    worst = 0.0
    for _ in range(STEPS):
        q, k, v = 0.1 * torch.randn(3, BATCH, HEADS, DIM, dtype=torch.bfloat16, device=device)
        gk = -torch.rand_like(q)

        o, state = kernels.gla_decode(q, k, v, gk, state)

        exact_state = gk.double().exp()[..., None] * exact_state + k.double()[..., None] * v.double()[..., None, :]
        exact_o = DIM**-0.5 * torch.einsum("bhk,bhkv->bhv", q.double(), exact_state)
        error = float((o - exact_o).norm() / exact_o.norm())
        if not error < 1e-2:
            sys.exit(f"Wrong result: the relative error is {error:.1e}")
        worst = max(worst, error)
    print(f"{STEPS} bfloat16 decode steps on {device} match torch in float64: relative error at most {worst:.1e}")


if __name__ == "__main__":
    main()
