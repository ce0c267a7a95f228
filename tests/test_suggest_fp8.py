"""suggest --model for checkpoints in FP8 with block scales."""

import random

import pytest
from click.testing import CliRunner

from benchmarks import vllm_step
from kernelforge.cli import main
from kernelforge.integrations.vllm import fp8
from kernelforge.spec import find_specs
from tests.helpers import cli, cli_json
from tests.test_suggest_engines import BUILT_IN, QWEN3_NEXT, command, entries, requests_of

DENSE, MIXTURE = BUILT_IN["qwen3-8b"] | {"num_hidden_layers": 2}, BUILT_IN["qwen3-30b-a3b"] | {"num_hidden_layers": 2}
HEAD = "linear rows=1..64 n=151936 k=4096"


def in_fp8(config, *unconverted, **settings):
    block = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": list(unconverted)}
    return config | {"quantization_config": block | settings}


def in_layers(module, layers=(0, 1)):
    return [f"model.layers.{layer}.{module}" for layer in layers]


def products(folder, config, *flags, engine="vllm"):
    found = entries(folder, config, *flags, engine=engine)
    return {entry for entry in found if any(part in entry.split()[0] for part in ("linear", "moe", "gemm", "silu"))}


def ops(document):
    return {each["op"] for each in document["variants"]}


@pytest.mark.parametrize("name", ["qwen3-8b-fp8", "qwen3-30b-a3b-fp8"])
def test_a_built_in_spec_is_what_suggest_gives_for_its_model(tmp_path, name):
    suggested = requests_of(cli(*command(tmp_path, vllm_step.MODELS[name])).stdout, tmp_path)
    (spec,) = find_specs([name])
    assert spec.requests == suggested


@pytest.mark.parametrize("settings", [{}, {"fmt": "e4m3", "activation_scheme": "dynamic", "scale_fmt": "ue8m0"}])
def test_a_dense_model_differs_from_a_16_bit_one_in_its_layers_products_alone(tmp_path, settings):
    plain = entries(tmp_path, DENSE) - products(tmp_path, DENSE)
    assert entries(tmp_path, in_fp8(DENSE, **settings)) == plain | {
        HEAD,
        *(f"linear_fp8 rows=1..{fp8.MOST_ROWS} n={n} k={k}" for n, k in ((6144, 4096), (4096, 4096), (4096, 12288))),
        f"gated_linear_fp8 rows=1..{fp8.MOST_ROWS} n=12288 k=4096",
    }


def test_a_mixture_keeps_its_head_and_its_listed_routers_in_16_bits(tmp_path):
    assert products(tmp_path, in_fp8(MIXTURE, *in_layers("mlp.gate")), "--tp", 2) == {
        *(f"linear rows=1..64 n={n} k=2048" for n in (128, 151936 // 2)),
        *(f"linear_fp8 rows=1..64 n={n} k=2048" for n in (2560, 2048)),
        f"fused_moe_fp8 tokens=1..{fp8.MOST_TOKENS} experts=128 top_k=8 hidden=2048 inner=384",
    }


ROUTER, QKV, GATED, EXPERTS = "n=128 k=2048", "n=6144 k=4096", "n=12288 k=4096", "inner=768"
SPLIT_QKV = [name for part in "qkv" for name in in_layers(f"self_attn.{part}_proj")]
#: A config, the end of some entries, and their ops.
FORMATS = [
    (in_fp8(MIXTURE), ROUTER, {"linear_fp8"}),
    (in_fp8(MIXTURE, "mlp.gate", "model.layers.*.mlp.gate"), ROUTER, {"linear_fp8"}),
    (in_fp8(MIXTURE, *in_layers("mlp.gate", [1])), ROUTER, {"linear", "linear_fp8"}),
    (in_fp8(MIXTURE | {"mlp_only_layers": [0]}, *in_layers("mlp.gate", [1])), ROUTER, {"linear"}),
    (in_fp8(MIXTURE, ignored_layers=in_layers("mlp.gate")), ROUTER, {"linear"}),
    (in_fp8(MIXTURE, *in_layers("mlp.gate"), ignored_layers=["lm_head"]), ROUTER, {"linear_fp8"}),
    (in_fp8(MIXTURE, *in_layers("mlp.experts.7.up_proj", [0])), EXPERTS, {"fused_moe", "fused_moe_fp8"}),
    (in_fp8(MIXTURE, *in_layers("mlp.experts")), EXPERTS, {"fused_moe"}),
    (in_fp8(DENSE, *SPLIT_QKV), QKV, {"linear"}),
    (in_fp8(DENSE, *in_layers("self_attn.qkv_proj", [0])), QKV, {"linear", "linear_fp8"}),
    (in_fp8(DENSE, *in_layers("mlp.gate")), GATED, {"gated_linear_fp8"}),
    (in_fp8(DENSE, *in_layers("mlp.gate_up_proj", [0])), "cols=12288", {"silu_and_mul"}),
    (in_fp8(DENSE | {"mlp_bias": True}), ("n=24576 k=4096", "cols=12288"), {"linear_fp8", "silu_and_mul"}),
    (in_fp8(QWEN3_NEXT), "n=512 k=2048", {"linear", "gated_linear_fp8"}),
    (
        in_fp8(QWEN3_NEXT | {"num_hidden_layers": 4}, *in_layers("linear_attn.in_proj_ba", range(3))),
        "n=64 k=2048",
        {"linear"},
    ),
]


@pytest.mark.parametrize(("config", "end", "wanted"), FORMATS)
def test_a_product_gets_an_op_for_each_format_that_vllm_gives_it(tmp_path, config, end, wanted):
    assert {entry.split()[0] for entry in products(tmp_path, config) if entry.endswith(end)} == wanted


ALONE = {"linear", "paged_attention"}
LEFT_OUT = [
    (in_fp8(DENSE | {"intermediate_size": 11008}), 4, ALONE, "mlp.down_proj has a size of 2752"),
    (in_fp8(DENSE | {"head_dim": 64}), 8, ALONE, "self_attn.qkv_proj has a size of 64"),
    (in_fp8(DENSE, *in_layers("self_attn.v_proj", [1])), 1, ALONE, "joins into layer 1's self_attn.qkv_proj"),
    (in_fp8(MIXTURE), 4, ALONE, "FP8 weights whose sizes on one GPU are not multiples of 128"),
    (in_fp8(QWEN3_NEXT), 2, ALONE | {"topk_softmax", "fused_moe_fp8"}, "linear_attn.in_proj_ba has a size of 32"),
    *(
        (in_fp8(MIXTURE, **{key: value}), 1, {"paged_attention"}, "quantised (see quantization_config)")
        for key, value in {
            "quant_method": "compressed-tensors",
            "weight_block_size": [64, 64],
            "activation_scheme": "static",
            "fmt": "e5m2",
            "scale_fmt": "e4m3",
            "store_dtype": "mxfp4",
        }.items()
    ),
]


@pytest.mark.parametrize(("config", "tp", "wanted", "why"), LEFT_OUT)
def test_cut_blocks_and_other_quantisations_are_left_out_and_named(tmp_path, config, tp, wanted, why):
    document = cli_json(*command(tmp_path, config, "--tp", tp))
    assert ops(document) == wanted
    assert any(why in text for text in document["left_out"])


def test_with_no_engine_fp8_experts_take_the_place_of_the_grouped_products(tmp_path):
    assert entries(tmp_path, in_fp8(DENSE), engine=None) == entries(tmp_path, DENSE, engine=None)
    plain = {entry for entry in entries(tmp_path, MIXTURE, engine=None) if not entry.startswith("grouped_gemm")}
    experts = "fused_moe_fp8 tokens=1..8192 experts=128 top_k=8 hidden=2048 inner=768"
    assert entries(tmp_path, in_fp8(MIXTURE), engine=None) == {*plain, experts}
    both = cli_json(*command(tmp_path, in_fp8(MIXTURE, *in_layers("mlp.experts", [0])), engine=None))
    assert {"grouped_gemm", "fused_moe_fp8"} <= ops(both)


@pytest.mark.parametrize(
    ("config", "flags", "why"),
    [
        (MIXTURE, ["--tp", 4], "inner=192 must be multiples of 128"),
        (MIXTURE | {"hidden_act": "gelu"}, [], "only experts with SiLU"),
        (MIXTURE, ["--dtype", "float32"], "fused_moe_fp8: it takes"),
        (BUILT_IN["llama-3-8b"], ["--engine", "transformers"], "the dense products: the model's weights are quantised"),
    ],
)
def test_outside_vllm_what_no_fp8_op_serves_is_left_out_and_named(tmp_path, config, flags, why):
    document = cli_json(*command(tmp_path, in_fp8(config), *flags, engine=None))
    assert not [op for op in ops(document) if op.endswith(("fp8", "gemm", "linear"))]
    assert any(why in text for text in document["left_out"])


def test_any_value_of_any_setting_gives_a_valid_spec_or_one_line_of_error(tmp_path):
    result = cli(*command(tmp_path, in_fp8(DENSE, ignored_layers="lm_head")), status=2)
    assert "ignored_layers must be a list of names" in result.stderr
    keys = ["quant_method", "weight_block_size", "scale_fmt", "ignored_layers", "modules_to_not_convert"]
    odd = [None, True, 128, "", "x", [], [0], [[]], {}, {"0": 1}, in_layers("mlp.gate", [10**30, 7])]
    choose = random.Random(0).choice
    for config in [DENSE, MIXTURE] * 15:
        arguments = command(tmp_path, in_fp8(config, **{choose(keys): choose(odd)}))
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        if result.exit_code:
            assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
        else:
            assert requests_of(result.stdout, tmp_path)
