from collections.abc import Iterator

from kernelforge.ops.model import Model, Need, up_to


def needs(model: Model) -> Iterator[Need]:
    if model.rotary:
        yield up_to("rotary_embedding", model.dtype, tokens=model.tokens, **model.rotary._asdict())
