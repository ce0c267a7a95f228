from collections.abc import Iterator

from kernelforge.errors import quote
from kernelforge.ops.model import Model, Need, up_to

_OPS = {
    "silu": "silu_and_mul",
    "swish": "silu_and_mul",
    "gelu": "gelu_and_mul",
    "gelu_new": "gelu_tanh_and_mul",
    "gelu_pytorch_tanh": "gelu_tanh_and_mul",
}


def needs(model: Model) -> Iterator[Need]:
    if model.activation not in _OPS:
        yield f"the activation {quote(model.activation)}: no gated op computes it"
        return
    for layer in model.feed_forwards:
        yield up_to(_OPS[model.activation], model.dtype, rows=layer.rows, cols=layer.width)
