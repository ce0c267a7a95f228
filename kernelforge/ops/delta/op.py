import dataclasses
import math
from collections.abc import Mapping

from kernelforge.ops.delta import configs
from kernelforge.plugin import Dim, Key, Op, Scalar, Tensor

#: What `l2norm` adds to a sum of squares.
L2NORM_EPS = 1e-6
_PADDING = " A slot outside the pool is padding: it touches no state, and its row of each output is zero."


def _rule_tensors(dtype: str, options: Mapping[str, str]) -> dict[str, Tensor]:
    keys = Tensor(dtype, ("batch", "k_heads", "dim_k"))
    values = Tensor(dtype, ("batch", "v_heads", "dim_v"))
    gate = Tensor("float32", ("batch", "v_heads"))
    state_dtype = "float32" if options["state_dtype"] == "float32" else dtype
    pool = Tensor(state_dtype, ("pool_size", "v_heads", "dim_v", "dim_k"))
    slots = Tensor(options["slot_dtype"], ("batch",))
    return {"q": keys, "k": keys, "v": values, "g": gate, "beta": gate, "pool": pool, "slots": slots, "o": values}


def _filter_tensors(dtype: str, options: Mapping[str, str], channels: str) -> dict[str, Tensor]:
    return {
        "pool": Tensor(dtype, ("pool_size", channels, "width - 1")),
        "weight": Tensor(dtype, (channels, "width")),
        "slots": Tensor(options["slot_dtype"], ("batch",)),
        "bias": Tensor(dtype, (channels,), optional=True),
    }


def _conv_tensors(dtype: str, options: Mapping[str, str]) -> dict[str, Tensor]:
    x = Tensor(dtype, ("batch", "channels"))
    return {"x": x, "y": x, **_filter_tensors(dtype, options, "channels")}


def _inputs_tensors(dtype: str, options: Mapping[str, str]) -> dict[str, Tensor]:
    v_heads = "k_heads * group"
    return {
        **dict.fromkeys(("q", "k", "q_out", "k_out"), Tensor(dtype, ("batch", "k_heads", "dim_k"))),
        "v": Tensor(dtype, ("batch", "k_heads", "group", "dim_v")),
        **dict.fromkeys(("a", "b"), Tensor(dtype, ("batch", "k_heads", "group"))),
        **_filter_tensors(dtype, options, "k_heads * (2 * dim_k + group * dim_v)"),
        "a_log": Tensor("float32", (v_heads,)),
        "dt_bias": Tensor(dtype, (v_heads,)),
        "v_out": Tensor(dtype, ("batch", v_heads, "dim_v")),
        **dict.fromkeys(("g", "beta"), Tensor("float32", ("batch", v_heads))),
    }


def _rule_flops(key: Key) -> int:
    """For each element of the state: the decay, and a product and a sum each with k, for the update, and with q."""
    return 7 * math.prod(key.size(name) for name in ("batch", "v_heads", "dim_v", "dim_k"))


_RULE = Op(
    name="gated_delta_decode",
    summary="One decode step of the gated delta rule on the states pool[slots], in place. A scale of None means"
    " dim_k ** -0.5." + _PADDING,
    dims=(Dim("batch", ranged=True), Dim("k_heads"), Dim("v_heads", multiple_of="k_heads"), Dim("dim_k"), Dim("dim_v")),
    unkeyed_dims={"pool_size": "batch"},
    options={"state_dtype": ("same", "float32")},
    implied={"slot_dtype": ("int32", "int64")},
    inputs=("q", "k", "v", "g", "beta", "pool", "slots"),
    mutates=("pool",),
    pools=("pool",),
    scalars={"scale": Scalar("float64", optional=True), "l2norm": Scalar("bool", False)},
    outputs=("o",),
    tensors=_rule_tensors,
    strategies=("streaming", "portable"),
    configs=configs.rule_candidates,
    default=configs.rule_default,
    view_configs=configs.rule_for_views,
    flops=_rule_flops,
)
_CONV = dataclasses.replace(
    _RULE,
    name="causal_conv1d_update",
    summary="One decode step of a causal convolution of each channel. pool[slots] holds the earlier inputs, oldest"
    " first, and takes in x." + _PADDING,
    dims=(Dim("batch", ranged=True), Dim("channels"), Dim("width")),
    options={},
    inputs=("x", "pool", "weight", "slots", "bias"),
    scalars={"silu": Scalar("bool", True)},
    outputs=("y",),
    tensors=_conv_tensors,
    strategies=("vectors", "portable"),
    configs=configs.conv_candidates,
    default=configs.conv_default,
    view_configs=configs.conv_for_views,
    flops=lambda key: 2 * key.size("batch") * configs.channels_of(key) * key.size("width"),
)
_INPUTS = dataclasses.replace(
    _CONV,
    name="gated_delta_inputs",
    summary="The inputs of gated_delta_decode: causal_conv1d_update with SiLU on the channels of q, k and v,"
    " g = -exp(a_log) * softplus(a + dt_bias), and beta = sigmoid(b)." + _PADDING,
    dims=(Dim("batch", ranged=True), Dim("k_heads"), Dim("group"), Dim("dim_k"), Dim("dim_v"), Dim("width")),
    inputs=("q", "k", "v", "a", "b", "pool", "weight", "slots", "a_log", "dt_bias", "bias"),
    scalars=(),
    outputs=("q_out", "k_out", "v_out", "g", "beta"),
    tensors=_inputs_tensors,
)
OPS = [_RULE, _CONV, _INPUTS]
