from collections.abc import Mapping

from kernelforge.ops.linear import configs
from kernelforge.plugin import Dim, Key, Op, Tensor


def _tensors(dtype: str, weight_rows: str) -> dict[str, Tensor]:
    return {
        "x": Tensor(dtype, ("rows", "k"), folded=True),
        "weight": Tensor(dtype, (weight_rows, "k")),
        "bias": Tensor(dtype, ("n",), optional=True),
        "y": Tensor(dtype, ("rows", "n"), folded=True),
    }


def _flops(key: Key) -> int:
    return 2 * configs.parts_of(key) * key.size("rows") * key.size("n") * key.size("k")


def _declare(name: str, summary: str, inputs: tuple[str, ...], weight_rows: str) -> Op:
    def tensors(dtype: str, options: Mapping[str, str]) -> dict[str, Tensor]:
        return _tensors(dtype, weight_rows)

    return Op(
        name=name,
        summary=summary,
        dims=(Dim("rows", ranged=True), Dim("n"), Dim("k")),
        inputs=inputs,
        outputs=("y",),
        takes_out=True,
        tensors=tensors,
        strategies=("direct", "staged", "portable"),
        configs=configs.candidates,
        default=configs.default,
        view_configs=configs.for_views,
        flops=_flops,
    )


OPS = [
    _declare("linear", "x @ weight.T, plus bias if there is one.", ("x", "weight", "bias"), "n"),
    _declare(
        "gated_linear",
        "silu(x @ gate.T) * (x @ up.T), where weight holds the rows of gate and then those of up.",
        ("x", "weight"),
        "2 * n",
    ),
]
