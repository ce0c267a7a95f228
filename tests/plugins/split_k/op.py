"""Products whose sum is split along k, with each way to join the parts that a launch plan has."""

import dataclasses

from kernelforge.plugin import Config, Dim, Op, Tensor

API_VERSION = 2


def tensors(dtype, y_dtype):
    return {"x": Tensor(dtype, ("rows", "k")), "w": Tensor(dtype, ("n", "k")), "y": Tensor(y_dtype, ("rows", "n"))}


def configs(family, target):
    found = [Config.of("workspace", splits=splits) for splits in (2, 4)]
    return [*found, Config.of("cooperative", splits=2), Config.of("whole", splits=1)] if target.is_cuda else found


SPLIT_K = Op(
    name="split_k",
    summary="x @ w.T.",
    dims=(Dim("rows", ranged=True), Dim("n"), Dim("k", multiple=256)),
    dtypes=("bfloat16",),
    inputs=("x", "w"),
    outputs=("y",),
    takes_out=True,
    tensors=lambda dtype, _: tensors(dtype, dtype),
    strategies=("workspace", "cooperative", "whole"),
    configs=configs,
    flops=lambda key: 2 * key.size("rows") * key.size("n") * key.size("k"),
)
ATOMIC = dataclasses.replace(
    SPLIT_K,
    name="split_k_atomic",
    summary="x @ w.T in float32. A memset clears it, and each part is then added atomically.",
    tensors=lambda dtype, _: tensors(dtype, "float32"),
    strategies=("atomic",),
    configs=lambda family, target: [Config.of("atomic", splits=4)],
)
OPS = [SPLIT_K, ATOMIC]
