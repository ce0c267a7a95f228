import math
from collections.abc import Mapping

from kernelforge.ops.moe import configs
from kernelforge.plugin import Dim, Key, Op, Tensor
from kernelforge.signature import ITEM_BYTES


def _tensors(dtype: str, options: Mapping[str, str]) -> dict[str, Tensor]:
    return {
        "x": Tensor(dtype, ("tokens", "hidden")),
        "w13": Tensor(dtype, ("experts", "2 * inner", "hidden")),
        "w2": Tensor(dtype, ("experts", "hidden", "inner")),
        "weights": Tensor("float32", ("tokens", "top_k")),
        "ids": Tensor(options["id_dtype"], ("tokens", "top_k")),
        "y": Tensor(dtype, ("tokens", "hidden")),
    }


def _untouched_bytes(key: Key) -> int:
    """The weights of the experts that no token chooses, where tokens choose at random."""
    experts, share = key.size("experts"), min(key.size("top_k") / key.size("experts"), 1)
    unused = math.floor(experts * (1 - share) ** key.size("tokens"))
    return unused * 3 * key.size("hidden") * key.size("inner") * ITEM_BYTES[key.dtype]


OPS = [
    Op(
        name="fused_moe",
        summary="For each token, the weighted sum of the gated MLPs of its experts. An id of no expert adds nothing.",
        dims=(Dim("tokens", ranged=True), Dim("experts"), Dim("top_k"), Dim("hidden"), Dim("inner")),
        implied={"id_dtype": ("int32", "int64")},
        inputs=("x", "w13", "w2", "weights", "ids"),
        outputs=("y",),
        takes_out=True,
        tensors=_tensors,
        strategies=("direct", "fitted", "tiled", "portable"),
        configs=configs.candidates,
        default=configs.default,
        suits=configs.suits,
        view_configs=configs.for_views,
        flops=lambda key: 6 * math.prod(map(key.size, ("tokens", "top_k", "hidden", "inner"))),
        untouched_bytes=_untouched_bytes,
    )
]
