from collections.abc import Iterator

from kernelforge.frontend.language_model import TOKEN_POINTS, Model, Need, Tuned, up_to


def needs(model: Model) -> Iterator[Need]:
    for layer in model.mixtures:
        sizes = {"tokens": model.tokens, "experts": layer.experts, "top_k": layer.rows_per_token}
        yield Tuned(up_to("topk_softmax", model.dtype, **sizes), TOKEN_POINTS)
