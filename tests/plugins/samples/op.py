"""Ops for tests. `twice` has a strategy for each way to be wrong, `widen` uses TMA and clusters, and
`late_copy` lets the next kernel start long before it writes."""

from kernelforge.plugin import Config, Dim, Op, Tensor

TWICE = (
    "right",
    "skips_a_row",
    "wrong_on_odd_rows",
    "slow",
    "waits_late",
    "waits_in_a_branch",
    "prefetches",
    "prefetches_indirectly",
    "guesses",
    "acquires_early",
    "greedy",
    "bad_source",
    "bad_symbol",
)


def declare(name, strategies, x_dtype, y_dtype="float32"):
    configs = [Config.of(strategy) for strategy in strategies]
    return Op(
        name=name,
        summary="An op for tests.",
        dims=(Dim("rows", ranged=True), Dim("cols")),
        dtypes=(x_dtype,),
        inputs=("x",),
        outputs=("y",),
        takes_out=True,
        tensors=lambda dtype, _: {"x": Tensor(dtype, ("rows", "cols")), "y": Tensor(y_dtype, ("rows", "cols"))},
        strategies=tuple(strategies),
        configs=lambda family, target: configs,
        flops=lambda key: key.size("rows") * key.size("cols"),
    )


OPS = [
    declare("twice", TWICE, "float32"),
    declare("widen", ["tma"], "float16"),
    declare("late_copy", ["slow"], "int32", "int32"),
]
