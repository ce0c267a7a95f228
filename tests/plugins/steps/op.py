"""y = x + 1 by way of a workspace, with a strategy for each way to arrange the steps, right or wrong."""

from kernelforge.plugin import Config, Dim, Op, Tensor

API_VERSION = 2
STRATEGIES = ("two", "one", "twice", "second_never_waits", "cleared", "branches", "vast", "uncleared", "spills")
OPS = [
    Op(
        name="staged",
        summary="x + 1.",
        dims=(Dim("rows", ranged=True), Dim("cols")),
        dtypes=("float32",),
        inputs=("x",),
        outputs=("y",),
        takes_out=True,
        tensors=lambda dtype, _: dict.fromkeys("xy", Tensor(dtype, ("rows", "cols"))),
        strategies=STRATEGIES,
        configs=lambda family, target: [Config.of(name) for name in STRATEGIES],
        flops=lambda key: key.size("rows") * key.size("cols"),
    )
]
