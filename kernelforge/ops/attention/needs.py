from collections.abc import Iterator

from kernelforge.frontend.language_model import Model, Need, Tuned, up_to

#: The most sequences that vLLM puts in a batch by default.
_MOST_SEQUENCES = 1024
_POINTS = (1, 8, 64, 256)


def needs(model: Model) -> Iterator[Need]:
    batch = min(model.tokens, _MOST_SEQUENCES)
    for heads in model.attentions:
        variant = up_to("paged_attention", model.dtype, batch=batch, page_size=model.page_size, **heads._asdict())
        yield Tuned(variant, _POINTS)
