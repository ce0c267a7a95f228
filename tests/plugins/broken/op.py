"""y = 2x, and total += x in place. All but the first two strategies are broken on purpose."""

from kernelforge.plugin import Config, Dim, Op, Tensor

STRATEGIES = (
    "right",
    "right_too",
    "faults",
    "hangs",
    "raises",
    "crashes_the_compiler",
    "bad_source",
    "bad_symbol",
    "writes_after",
    "writes_after_in_place",
    "one_wrong",
    "one_wrong_in_place",
    "varies",
)
OPS = [
    Op(
        name="broken",
        summary="An op for tests.",
        dims=(Dim("rows", ranged=True), Dim("cols")),
        dtypes=("float32",),
        inputs=("x", "total"),
        mutates=("total",),
        outputs=("y",),
        tensors=lambda dtype, _: dict.fromkeys(("x", "total", "y"), Tensor(dtype, ("rows", "cols"))),
        strategies=STRATEGIES,
        configs=lambda family, target: [Config.of(name) for name in STRATEGIES],
        flops=lambda key: 2 * key.size("rows") * key.size("cols"),
    )
]
