"""y[row, col] = max(x[row, col], x[row, col + 1]) / 2, with 0 past a row's end, in a spelling for each strategy."""

from kernelforge.plugin import Config, Dim, Op, Tensor

SPELLINGS = (
    "widened",
    "named_widened",
    "narrow",
    "named_narrow",
    "named_loads",
    "widened_late",
    "named_widened_late",
    "compared",
    "named_comparison",
    "local",
    "tiles",
    "reinterpreted",
    "exact_constant",
    "libm",
)
OPS = [
    Op(
        name="narrow",
        summary="An op for tests.",
        dims=(Dim("rows", ranged=True), Dim("cols")),
        dtypes=("bfloat16",),
        inputs=("x",),
        outputs=("y",),
        tensors=lambda dtype, _: dict.fromkeys("xy", Tensor(dtype, ("rows", "cols"))),
        strategies=SPELLINGS,
        configs=lambda family, target: list(map(Config.of, SPELLINGS)),
        flops=lambda key: key.size("rows") * key.size("cols"),
    )
]
