from collections.abc import Iterator

from kernelforge.frontend.language_model import Model, Need, up_to


def needs(model: Model) -> Iterator[Need]:
    for rotary in model.rotaries:
        sizes = rotary._asdict()
        options = {"is_neox": "true" if sizes.pop("is_neox") else "false"}
        yield up_to("rotary_embedding", model.dtype, options, tokens=model.tokens, **sizes)
