from collections.abc import Iterator

from kernelforge.frontend.language_model import Model, Need, up_to


def needs(model: Model) -> Iterator[Need]:
    if model.adds_residuals:
        yield up_to("add", model.dtype, rows=model.tokens, cols=model.hidden)
