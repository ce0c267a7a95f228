from collections.abc import Iterator

from kernelforge.frontend.language_model import TOKEN_POINTS, Model, Need, Tuned, up_to


def needs(model: Model) -> Iterator[Need]:
    for rotary in model.cached_rotaries:
        sizes = rotary._asdict()
        options = {"is_neox": "true" if sizes.pop("is_neox") else "false"}
        variant = up_to("rope_and_cache", model.dtype, options, tokens=model.tokens, page_size=model.page_size, **sizes)
        yield Tuned(variant, TOKEN_POINTS)
