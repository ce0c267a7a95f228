"""A kernel with one buffer of shared memory, which TileLang declares by that buffer's name and dtype."""

from kernelforge.plugin import Config, Dim, Op, Tensor

API_VERSION = 2
OPS = [
    Op(
        name="backwards",
        summary="x in reverse.",
        dims=(Dim("n"),),
        inputs=("x",),
        outputs=("y",),
        tensors=lambda dtype, _: dict.fromkeys("xy", Tensor(dtype, ("n",))),
        strategies=("staged",),
        configs=lambda family, target: [Config.of("staged")],
        flops=lambda key: 0,
    )
]
