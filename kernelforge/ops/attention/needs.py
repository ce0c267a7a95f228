from collections.abc import Iterator

from kernelforge.frontend.language_model import BATCH_POINTS, Model, Need, Tuned, up_to


def needs(model: Model) -> Iterator[Need]:
    for heads in model.attentions:
        variant = up_to("paged_attention", model.dtype, batch=model.batch, page_size=model.page_size, **heads._asdict())
        yield Tuned(variant, BATCH_POINTS)
