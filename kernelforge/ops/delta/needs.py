from collections.abc import Iterator

from kernelforge.frontend.language_model import BATCH_POINTS, Model, Need, Tuned, up_to


def needs(model: Model) -> Iterator[Need]:
    for net in model.delta_nets:
        sizes = {"batch": model.batch, "k_heads": net.k_heads, "dim_k": net.dim_k, "dim_v": net.dim_v}
        group = net.v_heads // net.k_heads
        yield Tuned(up_to("gated_delta_inputs", model.dtype, group=group, width=net.width, **sizes), BATCH_POINTS)
        yield Tuned(up_to("gated_delta_decode", model.dtype, v_heads=net.v_heads, **sizes), BATCH_POINTS)
