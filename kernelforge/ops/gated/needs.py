from collections.abc import Iterator

from kernelforge.errors import quote
from kernelforge.frontend.language_model import SILU, TOKEN_POINTS, Model, Need, Tuned, up_to

_OPS = {
    **dict.fromkeys(SILU, "silu_and_mul"),
    "gelu": "gelu_and_mul",
    "gelu_python": "gelu_and_mul",
    "gelu_accurate": "gelu_tanh_and_mul",
    "gelu_fast": "gelu_tanh_and_mul",
    "gelu_new": "gelu_tanh_and_mul",
    "gelu_python_tanh": "gelu_tanh_and_mul",
    "gelu_pytorch_tanh": "gelu_tanh_and_mul",
}


def needs(model: Model) -> Iterator[Need]:
    for layer in model.feed_forwards:
        if layer.activation in _OPS:
            rows = model.tokens * layer.rows_per_token
            variant = up_to(_OPS[layer.activation], model.dtype, rows=rows, cols=layer.width)
            yield Tuned(variant, TOKEN_POINTS) if model.has_few_points else variant
        elif layer.activation:
            yield f"the activation {quote(layer.activation)}: no gated op computes it"
