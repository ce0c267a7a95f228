from collections.abc import Mapping

from kernelforge.keys import Config, Key
from kernelforge.ops.declaration import Op
from kernelforge.signature import ITEM_BYTES, Dim, Tensor
from kernelforge.targets import Target


def _tensors(dtype: str, options: Mapping[str, str]) -> dict[str, Tensor]:
    return dict.fromkeys(("a", "b", "y"), Tensor(dtype, ("rows", "cols"), folded=True))


def _lanes(key: Key) -> int:
    return 16 // ITEM_BYTES[key.dtype]


def _configs(family: Key, target: Target) -> list[Config]:
    lanes = _lanes(family)
    if not target.is_cuda:
        return [Config.of("explicit_parallel", lanes=lanes), Config.of("direct", lanes=1)]
    vectors = [
        Config.of("explicit_parallel", lanes=lanes, steps=steps, threads=threads)
        for steps in (1, 2)
        for threads in (128, 256, 512)
    ]
    return vectors + [Config.of("direct", lanes=1, steps=1, threads=threads) for threads in (256, 512, 1024)]


def _default(key: Key, target: Target) -> Config:
    if not target.is_cuda:
        return Config.of("explicit_parallel", lanes=_lanes(key))
    return Config.of("explicit_parallel", lanes=_lanes(key), steps=1, threads=256)


def _view_configs(family: Key, target: Target) -> list[Config]:
    if not target.is_cuda:
        return []
    return [Config.of("strided", lanes=lanes, threads=256) for lanes in (_lanes(family), 1)]


OPS = [
    Op(
        name="add",
        summary="a + b, for tensors of one shape and dtype.",
        package=__package__,
        dims=(Dim("rows", ranged=True), Dim("cols", ranged=True)),
        options={"broadcast": ("none",)},
        inputs=("a", "b"),
        outputs=("y",),
        takes_out=True,
        out_may_be=("a", "b"),
        tensors=_tensors,
        strategies=("direct", "explicit_parallel"),
        configs=_configs,
        default=_default,
        view_configs=_view_configs,
        flops=lambda key: key.size("rows") * key.size("cols"),
    )
]
