"""A strategy for each way to give the compiler an option."""

from kernelforge.plugin import Config, Dim, Op, Tensor

API_VERSION = 2
STRATEGIES = ("plain", "annotated", "given", "both", "device_flags", "fast_math", "annotated_fast_math", "registers")
OPS = [
    Op(
        name="scaled",
        summary="x times the macro FACTOR, over the square root of x.",
        dims=(Dim("n", ranged=True),),
        dtypes=("float32",),
        inputs=("x",),
        outputs=("y",),
        tensors=lambda dtype, _: dict.fromkeys("xy", Tensor(dtype, ("n",))),
        strategies=STRATEGIES,
        configs=lambda family, target: [Config.of(name) for name in STRATEGIES],
        flops=lambda key: key.size("n"),
    )
]
