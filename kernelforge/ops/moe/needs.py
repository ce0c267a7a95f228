from collections.abc import Iterator

from kernelforge.frontend.language_model import Model, Need, Tuned, up_to

#: The best kernel changes most among a few tokens, as they start to share experts.
_POINTS = (1, 2, 4, 8, 16, 64, 256, 1024, 4096, 16384)


def needs(model: Model) -> Iterator[Need]:
    for layer in model.mixtures:
        sizes = {"experts": layer.experts, "top_k": layer.rows_per_token, "hidden": model.hidden, "inner": layer.width}
        yield Tuned(up_to("fused_moe", model.dtype, tokens=model.tokens, **sizes), _POINTS)
