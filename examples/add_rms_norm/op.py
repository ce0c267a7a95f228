from kernelforge.plugin import Config, Dim, Key, Op, Target, Tensor

API_VERSION = 1
SHAPES = {"weight": ("cols",)} | dict.fromkeys(("x", "residual", "y", "total"), ("rows", "cols"))


def configs(family: Key, target: Target) -> list[Config]:
    return [Config.of("row", threads=threads) for threads in ((256, 128, 512, 1024) if target.is_cuda else (1,))]


OPS = [
    Op(
        name="add_rms_norm",
        summary="total = x + residual, and y = total / sqrt(mean(total ** 2) + eps) * weight.",
        dims=(Dim("rows", ranged=True), Dim("cols")),
        inputs=("x", "residual", "weight"),
        scalars={"eps": 1e-6},
        outputs=("y", "total"),
        tensors=lambda dtype, options: {name: Tensor(dtype, dims) for name, dims in SHAPES.items()},
        strategies=("row",),
        configs=configs,
        flops=lambda key: 5 * key.size("rows") * key.size("cols"),
    )
]
