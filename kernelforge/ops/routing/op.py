import math
from collections.abc import Mapping

from kernelforge.ops.hardware import VECTOR_BYTES, WARP
from kernelforge.plugin import Config, Dim, Key, Op, Scalar, Target, Tensor
from kernelforge.signature import ITEM_BYTES

#: The most that a warp's registers hold.
MOST_EXPERTS = 2048


def _tensors(dtype: str, options: Mapping[str, str]) -> dict[str, Tensor]:
    return {
        "logits": Tensor(dtype, ("tokens", "experts")),
        "weights": Tensor("float32", ("tokens", "top_k")),
        "ids": Tensor("int32", ("tokens", "top_k")),
    }


def _configs(family: Key, target: Target) -> list[Config]:
    if not target.is_cuda:
        return [Config.of("portable")]
    experts = family.size("experts")
    if experts > MOST_EXPERTS:
        return []
    # A vector is no wider than a thread's share of the row, or some threads would do the work of others.
    lanes = math.gcd(VECTOR_BYTES // ITEM_BYTES[family.dtype], experts, math.ceil(experts / WARP))
    return [Config.of("warps", lanes=lanes, warps=warps) for warps in (4, 8)]


def _view_configs(family: Key, target: Target) -> list[Config]:
    return [Config.of("strided", lanes=1, warps=4)] if target.is_cuda else []


OPS = [
    Op(
        name="topk_softmax",
        summary="The top_k largest values of each row's softmax, largest first, and the experts that have them."
        " The lower id wins a tie. With renormalize, each row of weights is divided by its sum.",
        dims=(Dim("tokens", ranged=True), Dim("experts"), Dim("top_k", at_most="experts")),
        inputs=("logits",),
        positional=("logits", "top_k"),
        scalars={"renormalize": Scalar("bool", True)},
        outputs=("weights", "ids"),
        tensors=_tensors,
        strategies=("warps", "portable"),
        configs=_configs,
        view_configs=_view_configs,
        # A comparison with each expert for each choice.
        flops=lambda key: key.size("tokens") * key.size("experts") * key.size("top_k"),
    )
]
