"""suggest --model with --engine, and the built-in specs that it gives."""

import json
import random

import pytest
import torch
import transformers
from click.testing import CliRunner

from kernelforge.cli import main
from kernelforge.frontend.loader import known_ops
from kernelforge.integrations.huggingface.engines import VLLM_TYPES
from kernelforge.integrations.huggingface.model_types import KNOWN_TYPES
from kernelforge.spec import find_specs, read_spec
from tests.helpers import ROOT, cli, cli_json
from tests.test_suggest_model_types import built_text_model, small
from tests.vllm_plugin import models

_8B = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "torch_dtype": "bfloat16"}
LLAMA = {
    **_8B,
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "intermediate_size": 14336,
    "vocab_size": 128256,
}
QWEN3_NEXT = {"model_type": "qwen3_next", "torch_dtype": "bfloat16"}
BUILT_IN = {
    "llama-3-8b": LLAMA,
    "llama-3.2-1b": LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "head_dim": 64},
    "qwen3-8b": _8B | {"model_type": "qwen3", "intermediate_size": 12288, "head_dim": 128, "vocab_size": 151936},
    # The other sizes of these two are their types' defaults.
    "qwen3-30b-a3b": {"model_type": "qwen3_moe", "torch_dtype": "bfloat16", "head_dim": 128, "num_hidden_layers": 48},
    "qwen3-next": QWEN3_NEXT,
}
PRODUCTS, NORMS = {"linear", "gated_linear"}, {"rms_norm", "fused_add_rms_norm"}


def command(folder, config, *flags, engine="vllm"):
    (folder / "config.json").write_text(json.dumps(config))
    return "suggest", "--model", folder, *(["--engine", engine] if engine else []), *flags


def requests_of(text, folder):
    (folder / "spec.yaml").write_text(text)
    return read_spec(folder / "spec.yaml").requests


def entries(folder, config, *flags, engine="vllm"):
    requests = requests_of(cli(*command(folder, config, *flags, engine=engine)).stdout, folder)
    return {f"{each.variant.op} {each.variant}".replace(" bfloat16", "") for each in requests}


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_spec_is_what_suggest_gives_for_its_model(tmp_path, name):
    (spec,) = find_specs([name])
    assert spec.requests == requests_of(cli(*command(tmp_path, BUILT_IN[name])).stdout, tmp_path)


@pytest.mark.parametrize("name", models.COUNTERS)
def test_it_gives_the_ops_and_shapes_that_the_plug_in_is_seen_to_call_in_vllm(tmp_path, name):
    def families(requests):
        return {known_ops()[each.variant.op].signature.family(each.variant.highest) for each in requests}

    suggested = families(requests_of(cli(*command(tmp_path, models.CONFIGS[name])).stdout, tmp_path))
    assert {family.op for family in suggested} == models.COUNTERS[name] - {"decode_batches"}
    assert suggested <= families(read_spec(models.SPEC).requests)


def test_each_op_has_a_few_tuning_points(tmp_path):
    requests = requests_of(cli(*command(tmp_path, LLAMA)).stdout, tmp_path)
    assert {each.variant.op: each.points[0] for each in requests} == {
        **dict.fromkeys(PRODUCTS, (1, 8, 16, 32, 64)),
        **dict.fromkeys([*NORMS, "rope_and_cache", "silu_and_mul"], (1, 8, 64, 512, 8192)),
        "paged_attention": (1, 8, 64, 256, 1024),
    }


def test_tensor_parallel_shares_the_padded_vocabulary_and_copies_a_lone_key_head(tmp_path):
    flags = "--tp", 16, "--block-size", 32, "--max-tokens", 2048
    assert entries(tmp_path, LLAMA | {"vocab_size": 32001}, *flags) == {
        "linear rows=1..64 n=512 k=4096",
        "linear rows=1..64 n=4096 k=256",
        "gated_linear rows=1..64 n=896 k=4096",
        "linear rows=1..64 n=4096 k=896",
        f"linear rows=1..64 n={32064 // 16} k=4096",
        "silu_and_mul rows=1..2048 cols=896",
        "rms_norm rows=1..2048 cols=4096",
        "fused_add_rms_norm rows=1..2048 cols=4096",
        "rope_and_cache tokens=1..2048 q_heads=2 kv_heads=1 head_size=128 page_size=32 rotary_dim=128",
        "paged_attention batch=1..1024 q_heads=2 kv_heads=1 head_size=128 page_size=32",
    }


def test_experts_are_tuned_more_finely_and_a_delta_net_at_the_same_batches_as_attention(tmp_path):
    requests = requests_of(cli(*command(tmp_path, QWEN3_NEXT, "--max-tokens", 16384)).stdout, tmp_path)
    points = {each.variant.op: each.points[0] for each in requests}
    assert points["fused_moe"] == (1, 2, 4, 8, 16, 64, 256, 1024, 4096, 16384)
    assert points["gated_delta_inputs"] == points["gated_delta_decode"] == points["paged_attention"]
    assert points["gated_rms_norm"] == tuple(32 * batch for batch in points["paged_attention"])


def test_tensor_parallel_shares_a_hybrids_heads_and_experts_but_not_its_routers(tmp_path):
    """A GPU's states are 274,432 bytes, which 268 tokens of its one key head hold."""
    assert entries(tmp_path, QWEN3_NEXT, "--tp", 4, "--max-tokens", 2048) == {
        *(f"linear rows=1..64 n={n} k=2048" for n in (1, 16, 512, 2560, 3072, 151936 // 4)),
        *(f"linear rows=1..64 n=2048 k={k}" for k in (128, 1024)),
        "gated_linear rows=1..64 n=128 k=2048",
        "silu_and_mul rows=1..2048 cols=128",
        "sigmoid_gate gate=row rows=1..1024 cols=2048",
        "topk_softmax tokens=1..2048 experts=512 top_k=10",
        "fused_moe tokens=1..2048 experts=512 top_k=10 hidden=2048 inner=128",
        *(f"{op} rows=1..2048 cols=2048" for op in NORMS),
        "rope_and_cache tokens=1..2048 q_heads=4 kv_heads=1 head_size=256 page_size=272 rotary_dim=64",
        "paged_attention batch=1..1024 q_heads=4 kv_heads=1 head_size=256 page_size=272",
        "sigmoid_gate rows=1..4096 cols=256",
        "gated_delta_inputs batch=1..1024 k_heads=4 group=2 dim_k=128 dim_v=128 width=4",
        "gated_delta_decode batch=1..1024 k_heads=4 v_heads=8 dim_k=128 dim_v=128",
        "gated_rms_norm rows=1..8192 cols=128",
    }


@pytest.mark.parametrize(("block_size", "page_size"), [(8, 544), (16, 544), (64, 576), (1024, 1024)])
def test_a_hybrids_page_is_the_least_multiple_of_the_block_that_holds_its_states(tmp_path, block_size, page_size):
    """They take as much memory as 536 tokens."""
    variants = cli_json(*command(tmp_path, QWEN3_NEXT, "--block-size", block_size))["variants"]
    assert [each["dims"]["page_size"][0] for each in variants if "page_size" in each["dims"]] == [page_size] * 2


def test_a_hybrid_gets_only_the_kinds_of_layer_that_it_has(tmp_path):
    assert "linear attention" not in cli(*command(tmp_path, QWEN3_NEXT)).stdout
    changes = {"layer_types": ["full_attention"] * 48, "attn_output_gate": False, "shared_expert_intermediate_size": 0}
    found = entries(tmp_path, QWEN3_NEXT | changes)
    assert {entry.split()[0] for entry in found} == {"linear", "rope_and_cache", *NORMS, *ATTENTION, *EXPERTS}
    assert "linear rows=1..64 n=5120 k=2048" in found


def test_no_range_goes_past_the_most_tokens(tmp_path):
    variants = cli_json(*command(tmp_path, LLAMA, "--max-tokens", 5))["variants"]
    assert {tuple(next(iter(each["dims"].values()))) for each in variants} == {(1, 5)}


def layer_entries(layer):
    """The products and DeltaNet of a `transformers` decoder layer, joined as vLLM joins them."""

    def joined(module, *names):
        return torch.cat([getattr(module, name).weight for name in names if hasattr(module, name)]).shape

    if net := getattr(layer, "linear_attn", None):
        yield from (("linear", *joined(net, name)) for name in ("in_proj_qkvz", "in_proj_ba", "out_proj"))
        dims, group = (net.head_k_dim, net.head_v_dim), net.num_v_heads // net.num_k_heads
        yield "gated_delta_inputs", net.num_k_heads, group, *dims, net.conv1d.weight.shape[-1]
        yield "gated_delta_decode", net.num_k_heads, net.num_v_heads, *dims
        yield "gated_rms_norm", *net.norm.weight.shape
    else:
        yield "linear", *joined(layer.self_attn, "q_proj", "k_proj", "v_proj", "qkv_proj")
        yield "linear", *joined(layer.self_attn, "o_proj")
    mlp = layer.mlp
    if hasattr(mlp, "experts"):
        yield "topk_softmax", len(mlp.gate.weight), mlp.gate.top_k
        yield "fused_moe", len(mlp.experts.down_proj), mlp.gate.top_k, *mlp.experts.down_proj.shape[1:]
        yield from (("linear", *joined(mlp, name)) for name in ("gate", "shared_expert_gate") if hasattr(mlp, name))
        mlp = getattr(mlp, "shared_expert", None)
    if mlp:
        gate_up, hidden = joined(mlp, "gate_proj", "up_proj", "gate_up_proj")
        yield "gated_linear", gate_up // 2, hidden
        yield "linear", *joined(mlp, "down_proj")


#: As `small` has it, no two sizes are the same. The first layer of a Qwen with experts is then a dense one.
FURTHER_SIZES = {
    "mlp_only_layers": [0],
    "linear_num_key_heads": 5,
    "linear_num_value_heads": 15,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
    "linear_conv_kernel_dim": 2,
}


@pytest.mark.parametrize("name", VLLM_TYPES)
def test_a_types_products_and_heads_are_those_of_the_model_that_transformers_builds(tmp_path, name):
    config = small(name, **FURTHER_SIZES, **({"shared_expert_intermediate_size": 0} if name == "qwen3_moe" else {}))
    found = {
        (each["op"], *[high for dim, (_, high) in each["dims"].items() if dim != "page_size"][1:])
        for each in cli_json(*command(tmp_path, config, "--dtype", "bfloat16"))["variants"]
    }
    kind, model = VLLM_TYPES[name], built_text_model(tmp_path)
    assert model.embed_tokens.num_embeddings == kind.vocabulary

    wanted = {("linear", *model.embed_tokens.weight.shape)} if kind.has_lm_head else set()
    if not kind.other_layers and not kind.other_experts:
        wanted.update(*map(layer_entries, model.layers))
    if not kind.other_attention and not kind.soft_cap:
        attention = model.layers[-1].self_attn
        q_heads = attention.o_proj.in_features // attention.head_dim
        wanted.add(("paged_attention", q_heads, q_heads // attention.num_key_value_groups, attention.head_dim))
    assert {
        entry for entry in found if entry[0] not in (*NORMS, "rope_and_cache", "silu_and_mul", "sigmoid_gate")
    } == wanted


def of_type(kind, **changes):
    return {"model_type": kind, "architectures": None, **changes}


HEAD, ATTENTION, EXPERTS = {"linear"}, {"paged_attention"}, {"topk_softmax", "fused_moe"}
EVERY_OP = PRODUCTS | NORMS | ATTENTION | {"rope_and_cache", "silu_and_mul"}
#: Changes to a Llama, the ops that it then has, and the reason for the others.
LEFT_OUT = [
    ({"quantization_config": {"quant_method": "fp8"}}, ATTENTION, "are quantised (see quantization_config)"),
    ({"quantization_config": {"kv_cache_scheme": {"num_bits": 8}}}, set(), "a quantised cache"),
    (of_type("deepseek_v3"), HEAD, "(MLA)"),
    (of_type("deepseek_v3"), HEAD, "their routing: they have a router that chooses among groups"),
    (of_type("phimoe"), HEAD | ATTENTION, "their routing: they have a router of their own"),
    (of_type("minimax_m2"), HEAD | ATTENTION, "this model has experts that stay with vLLM"),
    (of_type("mixtral", quantization_config={"bits": 4}), ATTENTION, "their routing: they have quantised weights"),
    (of_type("mixtral", hidden_act="gelu"), HEAD | ATTENTION, "their routing: they have an activation other than"),
    (of_type("qwen3_moe", dual_chunk_attention_config={"chunk_size": 8}), HEAD | EXPERTS, "dual chunks"),
    (of_type("qwen3_moe", shared_expert_intermediate_size=8), HEAD | ATTENTION | EXPERTS, "a shared expert on which"),
    (of_type("qwen3_next", output_gate_type="sigmoid"), HEAD | ATTENTION | EXPERTS, "whose gate is not SiLU"),
    (of_type("qwen3_next", layer_scale=True), HEAD | ATTENTION | EXPERTS, "whose outputs are scaled"),
    (of_type("gemma2"), set(), "a soft cap"),
    (of_type("gemma2", attn_logit_softcapping=None), ATTENTION, "the LM head"),
    (of_type("gemma3_text"), HEAD | ATTENTION, "Gemma's norms"),
    (of_type("gemma3", text_config={}), HEAD, "a mask of its own"),
    (of_type("gpt_oss"), HEAD, "it has sinks"),
    (of_type("qwen2", dual_chunk_attention_config={"chunk_size": 8}), HEAD, "dual chunks"),
    (of_type("phi3", rope_scaling={"type": "longrope"}), HEAD | ATTENTION, "LongRoPE"),
    (of_type("mistral", llama_4_scaling={"beta": 0.1}), HEAD | ATTENTION, "scaled by their position"),
    (of_type("mistral", ada_rms_norm_t_cond=True), HEAD | ATTENTION, "depend on the time"),
    ({"hidden_act": "gelu"}, HEAD | ATTENTION, "other than SiLU"),
    ({"rope_parameters": {"rope_dim": 64}}, HEAD | ATTENTION, "transformers and vLLM may differ"),
    ({"partial_rotary_factor": 0.5}, HEAD | ATTENTION, "sets partial_rotary_factor"),
    ({"mlp_bias": True}, EVERY_OP - {"gated_linear"}, "it has a bias"),
    ({"head_dim": 512}, EVERY_OP - ATTENTION, "head_size=512 page_size=16: "),
]


@pytest.mark.parametrize(("changes", "ops", "why"), LEFT_OUT)
def test_what_vllm_keeps_is_left_out_and_named(tmp_path, changes, ops, why):
    result = cli(*command(tmp_path, LLAMA | changes))
    assert {each["op"] for each in cli_json(*command(tmp_path, LLAMA | changes))["variants"]} == ops
    assert why in result.stdout
    assert why in result.stderr


UNKNOWN = [
    (of_type("cohere"), 'builds for "cohere" are not known'),
    (of_type("qwen3_5_text"), 'builds for "qwen3_5_text" are not known'),
    (of_type("qwen3_next", num_hidden_layers=3), "no layer with full attention"),
    (of_type("other", text_config={"model_type": "llama"}), 'builds for "other" are not known'),
    ({"architectures": ["LlamaForSequenceClassification"]}, 'vLLM builds a "LlamaForSequenceClassification"'),
    ({"is_causal": False}, "it has no decode step"),
    ({"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config"),
    (of_type("qwen2", head_dim=64), "sets head_dim"),
]


@pytest.mark.parametrize(("changes", "why"), UNKNOWN)
def test_a_model_whose_layers_in_vllm_are_not_known_gets_nothing(tmp_path, changes, why):
    document = cli_json(*command(tmp_path, LLAMA | changes))
    assert document["variants"] == []
    assert [text for text in document["left_out"] if text.startswith("the whole model: ") and why in text]


def test_a_multimodal_model_gets_its_text_models_attention_and_lm_head(tmp_path):
    config = {"model_type": "llava", "architectures": ["LlavaForConditionalGeneration"], "text_config": LLAMA}
    assert entries(tmp_path, config) == {
        "linear rows=1..64 n=128256 k=4096",
        "paged_attention batch=1..1024 q_heads=32 kv_heads=8 head_size=128 page_size=16",
    }


def test_vllm_runs_a_float32_model_in_bfloat16_unless_it_is_told_otherwise(tmp_path):
    config = LLAMA | {"torch_dtype": "float32"}
    assert entries(tmp_path, config) == entries(tmp_path, LLAMA)
    document = cli_json(*command(tmp_path, config, "--dtype", "float32"))
    assert document["variants"] == []
    assert "the whole model: the plug-in takes no layer in float32" in document["left_out"]


def test_transformers_adds_a_llamas_norms_and_products_to_the_plain_entries(tmp_path):
    plain = entries(tmp_path, LLAMA | {"vocab_size": 1001}, engine=None)
    assert {entry.split()[0] for entry in plain} == {"add", "rotary_embedding", "silu_and_mul"}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(tmp_path, num_hidden_layers=1))
    shapes = [
        module.weight.shape
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and not name.endswith(("gate_proj", "up_proj"))
    ]
    assert entries(tmp_path, LLAMA | {"vocab_size": 1001}, engine="transformers") == {
        *plain,
        *(f"linear rows=1..64 n={n} k={k}" for n, k in shapes),
        "gated_linear rows=1..64 n=14336 k=4096",
        *(f"{op} rows=1..8192 cols=4096" for op in NORMS),
    }


def test_transformers_adds_nothing_for_another_type_and_says_so(tmp_path):
    config = LLAMA | of_type("phi3")
    assert entries(tmp_path, config, engine="transformers") == entries(tmp_path, config, engine=None)
    assert 'are known, not "phi3"' in cli(*command(tmp_path, config, engine="transformers")).stdout


BAD = [
    ("vllm", {"vocab_size": None}, [], 'it has no "vocab_size"'),
    ("vllm", {"architectures": "LlamaForCausalLM"}, [], "architectures must be a list of names"),
    (
        "vllm",
        {"num_attention_heads": 24, "num_key_value_heads": 3, "intermediate_size": 96, "vocab_size": 100},
        ["--tp", 3],
        "--tp 3 does not divide the vocabulary, which vLLM pads to 128",
    ),
    ("vllm", of_type("qwen3_next", linear_num_value_heads=24), [], "must be a multiple of linear_num_key_heads"),
    ("vllm", of_type("qwen3_next"), ["--tp", 32], "--tp 32 does not divide linear_num_key_heads=16"),
    ("transformers", {}, ["--tp", 2], "takes no --tp"),
    ("transformers", {}, ["--block-size", 32], "--block-size goes with --engine vllm"),
    (None, {}, ["--block-size", 16], "--block-size goes with --engine vllm"),
    ("sglang", {}, [], "is not one of"),
]


@pytest.mark.parametrize(("engine", "changes", "flags", "problem"), BAD)
def test_a_config_or_a_flag_that_does_not_fit_is_named(tmp_path, engine, changes, flags, problem):
    result = cli(*command(tmp_path, LLAMA | changes, *flags, engine=engine), status=2)
    assert (result.stdout, problem in result.stderr) == ("", True)


def test_an_engine_needs_a_model(tmp_path):
    assert "--engine goes with --model" in cli("suggest", tmp_path / "log", "--engine", "vllm", status=2).stderr


def test_any_value_of_any_key_gives_a_valid_spec_or_none_or_one_line_of_error(tmp_path):
    others = ["vocab_size", "architectures", "quantization_config", "attn_logit_softcapping", "rope_parameters"]
    odd = [None, True, 0, -1, 3, 2**40, 2**70, 0.5, "", "x", [], [0], {}, {"0": 1}]
    choose = random.Random(0).choice
    for name in list(VLLM_TYPES) * 15:
        config = LLAMA | of_type(name) | {choose([*KNOWN_TYPES[name].defaults, *others]): choose(odd)}
        result = CliRunner().invoke(main, list(map(str, command(tmp_path, config))), catch_exceptions=False)
        if result.exit_code:
            assert (result.exit_code, result.stderr.count("\n")) == (2, 1), config
        else:
            assert "nothing to build" in result.stderr or requests_of(result.stdout, tmp_path), config


def test_the_docs_name_every_type_that_is_known_in_vllm():
    docs = (
        (ROOT / "docs" / "reference" / "suggest.md")
        .read_text(encoding="utf-8")
        .partition("## For vLLM")[2]
        .partition("\n#")[0]
    )
    assert [name for name in VLLM_TYPES if f"`{name}`" not in docs] == []
