from kernelforge.plugin import Config, Dim, Op, Scalar, Tensor

API_VERSION = 2


def tensors(dtype, options):
    return {
        "x": Tensor(dtype, ("tokens", "cols")),
        "cu_seqlens": Tensor("int32", ("batch + 1",)),
        "y": Tensor(dtype, ("batch", "cols")),
    }


OPS = [
    Op(
        name="segment_sum",
        summary="The sum of the last `window` tokens of each sequence. A window of -1 takes them all.",
        dims=(Dim("tokens", ranged=True), Dim("batch", ranged=True), Dim("cols")),
        dtypes=("float32",),
        inputs=("x", "cu_seqlens"),
        scalars={"window": Scalar("int32"), "negate": Scalar("bool", False)},
        outputs=("y",),
        tensors=tensors,
        strategies=("columns",),
        configs=lambda family, target: [Config.of("columns", threads=threads) for threads in (32, 128)],
        flops=lambda key: key.size("tokens") * key.size("cols"),
    )
]
