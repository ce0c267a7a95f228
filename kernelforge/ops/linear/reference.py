import torch
from torch import Tensor
from torch.nn import functional

from kernelforge.frontend.reference import ARITHMETIC_SLACK
from kernelforge.ops.linear.configs import parts_of
from kernelforge.plugin import Key
from kernelforge.plugin.reference import Inputs, Peer, Reference, compiled_peer, normal


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
    y = functional.linear(_wide(x), _wide(weight), None if bias is None else _wide(bias))
    return y.to(x.dtype) if out is None else out.copy_(y)


def _gated(x: Tensor, weight: Tensor) -> Tensor:
    both, n = functional.linear(x, weight), len(weight) // 2
    return functional.silu(both[..., :n]) * both[..., n:]


def gated_linear(x: Tensor, weight: Tensor, *, out: Tensor | None = None) -> Tensor:
    y = _gated(_wide(x), _wide(weight))
    return y.to(x.dtype) if out is None else out.copy_(y)


def _inputs(key: Key, generator: torch.Generator) -> Inputs:
    rows, n, k = (size for _, size in key.dims)
    x = normal((rows, k), key.dtype, generator)
    weight = normal((parts_of(key) * n, k), key.dtype, generator, std=max(k, 1) ** -0.5)
    return (x, weight, normal((n,), key.dtype, generator)) if key.op == "linear" else (x, weight)


def _slack(key: Key) -> float:
    """Tensor cores round each partial sum toward zero, so the error grows with the number of terms.

    In gated_linear each sum's error is multiplied by the other sum, which may be 8 times the result's root mean square.
    """
    return max(ARITHMETIC_SLACK, key.size("k") * 2.0**-26) * (8 if key.op == "gated_linear" else 1)


def _without_bias(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The layers of most models have no bias, and cuBLAS has more kernels to choose from without one."""
    return functional.linear(x, weight)


REFERENCES = {
    "linear": Reference(
        linear,
        _inputs,
        peers=(
            Peer("cuBLAS", "torch", lambda: functional.linear),
            Peer("cuBLAS, no bias", "torch", lambda: _without_bias),
        ),
        slack=_slack,
    ),
    "gated_linear": Reference(
        gated_linear, _inputs, peers=(compiled_peer(_gated, "cuBLAS, then torch.compile"),), slack=_slack
    ),
}
