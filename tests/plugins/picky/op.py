"""y = scale * x * w, a weight for each row. Its kernel asks more of a call than this declaration does."""

from kernelforge.plugin import Config, Dim, Op, Tensor

OPS = [
    Op(
        name="picky",
        summary="An op for tests.",
        dims=(Dim("rows", ranged=True), Dim("cols")),
        unkeyed_dims={"length": "rows"},
        dtypes=("float32",),
        inputs=("x", "w"),
        scalars=("scale",),
        outputs=("y",),
        tensors=lambda dtype, _: {
            **dict.fromkeys("xy", Tensor(dtype, ("rows", "cols"))),
            "w": Tensor(dtype, ("length",)),
        },
        strategies=("loop",),
        configs=lambda family, target: [Config.of("loop")],
        flops=lambda key: key.size("rows") * key.size("cols"),
    )
]
