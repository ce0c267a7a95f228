from collections.abc import Iterator

from kernelforge.frontend.language_model import BATCH_POINTS, TOKEN_POINTS, Model, Need, Tuned, up_to


def needs(model: Model) -> Iterator[Need]:
    for norm in model.norms:
        op = "fused_add_rms_norm" if norm.adds else "rms_norm"
        yield Tuned(up_to(op, model.dtype, rows=model.tokens, cols=norm.width), TOKEN_POINTS)
    for net in model.delta_nets:
        # Each value head is a row.
        variant = up_to("gated_rms_norm", model.dtype, rows=model.batch * net.v_heads, cols=net.dim_v)
        yield Tuned(variant, tuple(batch * net.v_heads for batch in BATCH_POINTS))
