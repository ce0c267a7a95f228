"""What the op takes and gives, and the configs that the tuner tries. This must import neither torch nor TileLang."""

from collections.abc import Mapping

from kernelforge.plugin import Config, Dim, Key, Op, Target, Tensor

API_VERSION = 2


def tensors(dtype: str, options: Mapping[str, str]) -> dict[str, Tensor]:
    return {name: Tensor(dtype, ("rows", "cols")) for name in ("a", "b", "y")}


def configs(family: Key, target: Target) -> list[Config]:
    """The first serves until the op is tuned. An empty list says that there is no kernel for the target."""
    if not target.is_cuda:
        return [Config.of("loop")]
    return [Config.of("tiled", threads=threads, each=each) for threads in (128, 256) for each in (8, 2)]


OPS = [
    Op(
        name="my_op",
        summary="a + alpha * b.",
        # A ranged dimension is a run-time value. The others are compiled in.
        dims=(Dim("rows", ranged=True), Dim("cols")),
        inputs=("a", "b"),
        scalars={"alpha": 2.0},
        outputs=("y",),
        takes_out=True,
        tensors=tensors,
        strategies=("tiled", "loop"),
        configs=configs,
        flops=lambda key: 2 * key.size("rows") * key.size("cols"),
    )
]
