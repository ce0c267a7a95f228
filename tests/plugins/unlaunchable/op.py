"""A strategy for each kind of kernel that the launcher cannot express."""

from kernelforge.plugin import Config, Dim, Op, Tensor

STRATEGIES = (
    "host_loop",
    "host_store",
    "no_kernel",
    "tall_grid",
    "other_compiler",
    "outside_header",
    "outside_folder",
    "bad_flag",
    "persistent_l2",
    "many_threads",
    "growing_shared",
    "one_buffer",
    "swapped",
    "wrong_dtype",
    "extra_tensor",
    "integer_scalar",
    "writes_input",
    "clears_input",
    "adds_to_input",
    "not_a_function",
    "raises",
)
OPS = [
    Op(
        name="unlaunchable",
        summary="y = x.",
        dims=(Dim("rows", ranged=True), Dim("cols")),
        dtypes=("float32",),
        inputs=("x",),
        scalars={"alpha": 1},
        outputs=("y",),
        tensors=lambda dtype, _: dict.fromkeys("xy", Tensor(dtype, ("rows", "cols"))),
        strategies=STRATEGIES,
        configs=lambda family, target: [Config.of(name) for name in STRATEGIES],
        flops=lambda key: 0,
    )
]
