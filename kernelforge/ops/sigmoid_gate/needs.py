from collections.abc import Iterator

from kernelforge.frontend.language_model import TOKEN_POINTS, Model, Need, Tuned, up_to


def needs(model: Model) -> Iterator[Need]:
    for gate in model.sigmoid_gates:
        rows, options = model.batch * gate.rows_per_token, {"gate": "row" if gate.is_per_row else "full"}
        yield Tuned(up_to("sigmoid_gate", model.dtype, options, rows=rows, cols=gate.width), TOKEN_POINTS)
