from collections.abc import Iterator

from kernelforge.frontend.language_model import TOKEN_POINTS, Model, Need, Tuned, up_to


def needs(model: Model) -> Iterator[Need]:
    for norm in model.norms:
        op = "fused_add_rms_norm" if norm.adds else "rms_norm"
        yield Tuned(up_to(op, model.dtype, rows=model.tokens, cols=norm.width), TOKEN_POINTS)
