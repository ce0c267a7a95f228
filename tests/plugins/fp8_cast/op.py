from kernelforge.plugin import Config, Dim, Op, Tensor

API_VERSION = 2


def tensors(dtype, options):
    return {
        "x": Tensor(dtype, ("rows", "cols")),
        "q": Tensor("float8_e4m3fn", ("rows", "cols")),
        "scales": Tensor("float32", ("rows", "cols // 128")),
    }


OPS = [
    Op(
        name="fp8_cast",
        summary="x in FP8, with a scale for each 128 values of a row.",
        dims=(Dim("rows", ranged=True), Dim("cols", multiple=128)),
        dtypes=("bfloat16",),
        inputs=("x",),
        outputs=("q", "scales"),
        tensors=tensors,
        strategies=("blocks",),
        configs=lambda family, target: [
            Config.of("blocks", rows=rows) for rows in ((4, 8) if target.is_cuda else (1,))
        ],
        flops=lambda key: 3 * key.size("rows") * key.size("cols"),
    )
]
