"""suggest --model, against the modules that transformers builds from the same config."""

import importlib
import json
import sys
from unittest import mock

import pytest
import torch
import transformers

from kernelforge.integrations.huggingface.model_types import (
    DEFAULT_TEXT_TYPES,
    FIXED_TEXT_TYPES,
    FLAT_TYPES,
    KNOWN_TYPES,
)
from kernelforge.ops.gated.reference import REFERENCES
from kernelforge.spec import read_spec
from tests.helpers import ROOT, cli_json

TOKENS = 10
ROTATIONS = ("apply_rotary_pos_emb", "apply_rotary_pos_emb_interleave", "apply_rotary_emb")


def built_text_model(folder):
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    # No automatic class gives the text model of every multimodal type, so it is found by its name.
    module = importlib.import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
    name = type(config).__name__.removesuffix("Config") + "Model"
    # There are no values to set on the meta device, and setting them is most of the time of building.
    with torch.device("meta"), mock.patch.object(transformers.PreTrainedModel, "post_init"):
        config._attn_implementation = "eager"
        return getattr(module, name)(config)


class RotationReachedError(Exception):
    pass


def rotation_of(attention, table, hidden):
    """The function with which a layer rotates and the tensors that it passes, or None if it does not rotate."""
    module = sys.modules[type(attention).__module__]

    def stop_at(function):
        def stop(*arguments, **keywords):
            raise RotationReachedError(function, arguments, keywords)

        return stop

    stops = {name: stop_at(getattr(module, name)) for name in ROTATIONS if hasattr(module, name)}
    states = torch.empty(1, 1, hidden, device="meta")
    with mock.patch.multiple(module, **stops), torch.no_grad():
        try:
            attention(states, position_embeddings=table, attention_mask=None, position_ids=None, shared_kv_states={})
        except RotationReachedError as reached:
            return reached.args
    return None


def partner_of_the_first_lane(function, arguments, keywords):
    """The other lane from which a rotation computes its first."""
    query = torch.ones(arguments[0].shape, requires_grad=True)
    others = [torch.full(each.shape, 1 + 1j if each.is_complex() else 1.0) for each in arguments[1:]]
    rotated = function(query, *others, **keywords)
    (rotated[0] if isinstance(rotated, tuple) else rotated).flatten()[0].backward()
    first, partner = query.grad.flatten().nonzero().flatten().tolist()
    assert first == 0
    return partner


def rope_entry(model, attention):
    rotary = type(model.rotary_emb)(model.config)
    by_kind = [model.config.layer_types[attention.layer_idx]] if isinstance(rotary.rope_type, dict) else []
    positions = torch.ones((3, 1, 1) if hasattr(rotary, "mrope_section") else (1, 1), dtype=torch.long)
    table = rotary(torch.ones(1), positions, *by_kind)
    if not (rotation := rotation_of(attention, table, model.config.hidden_size)):
        return None
    rotary_dim = 2 * len(getattr(rotary, "_".join([*by_kind, "inv_freq"])))
    partner = partner_of_the_first_lane(*rotation)
    assert partner in (1, rotary_dim // 2)

    query, key = rotation[1][:2]
    if hasattr(attention, "kv_a_proj_with_mqa"):
        head_size, kv_heads = query.shape[-1], key.numel() // key.shape[-1]
    else:
        head_size = attention.head_dim
        # Some layers rotate queries and keys in separate calls.
        kv_heads = key.numel() // key.shape[-1] if key.is_meta else attention.k_proj.out_features // head_size
    return (
        f"rotary_embedding {'is_neox=false ' if partner == 1 else ''}tokens=1..{TOKENS}"
        f" q_heads={query.numel() // query.shape[-1]} kv_heads={kv_heads} head_size={head_size} rotary_dim={rotary_dim}"
    )


def gated_op(module):
    """The op that gives the values of a module's gate, or None."""
    if getattr(module, "activation_sparsity", 0):
        return None
    x = torch.linspace(-12, 12, 101, dtype=torch.float64).repeat(1, 2)
    if hasattr(module, "_apply_gate"):
        y = module._apply_gate(x)
    else:
        y = (getattr(module, "act_fn", None) or module.activation_fn)(x[:, :101]) * x[:, 101:]
    return next((op for op, each in REFERENCES.items() if torch.allclose(each.compute(x), y, atol=1e-6)), None)


def feed_forward_entries(layer, hidden):
    for module in layer.modules():
        down, rows = getattr(module, "down_proj", None), f"rows=1..{TOKENS}"
        if isinstance(down, torch.nn.Linear):
            width = down.in_features
        elif down is None:
            continue
        else:
            routers = (each.top_k for each in layer.modules() if hasattr(each, "top_k"))
            rows = f"rows=1..{TOKENS * (next(routers, None) or layer.config.top_k_experts)}"
            width = down[0].numel() // hidden
            # One of the two weights may be square, which hides its layout.
            is_nn = module.gate_up_proj.shape[1:] == (hidden, 2 * width) and down.shape[1:] == (width, hidden)
            for weight in (module.gate_up_proj, down):
                groups, n, k = (weight.mT if is_nn else weight).shape
                yield f"grouped_gemm {'layout=nn ' if is_nn else ''}{rows} groups={groups} n={n} k={k}"
        if op := gated_op(module):
            yield f"{op} {rows} cols={width}"


def entries_of(model):
    hidden = model.embed_tokens.embedding_dim
    # Layers that print alike are alike, but for these attributes. One of each kind is enough.
    attentions, layers = {}, {}
    for layer in model.layers:
        layers[str(layer), getattr(getattr(layer, "mlp", None), "activation_sparsity", 0)] = layer
        attention = getattr(layer, "self_attn", None)
        # A layer that reuses the keys of another has that layer's heads.
        if attention and not getattr(attention, "is_kv_shared_layer", False):
            attentions[str(attention), getattr(attention, "use_rope", 1), getattr(attention, "layer_type", 0)] = (
                attention
            )
    return {
        f"add rows=1..{TOKENS} cols={hidden}",
        *filter(None, (rope_entry(model, attention) for attention in attentions.values())),
        *(entry for layer in layers.values() for entry in feed_forward_entries(layer, hidden)),
    }


def suggested(folder):
    """The entries of the printed spec, and all that it says is left out."""
    document = cli_json("suggest", "--model", folder, "--max-tokens", TOKENS, "--dtype", "bfloat16")
    (folder / "spec.yaml").write_text(document["spec"])
    variants = [request.variant for request in read_spec(folder / "spec.yaml").requests]
    return {f"{each.op} {each}".replace(" bfloat16", "") for each in variants}, "\n".join(document["left_out"])


def assert_fits(folder, config):
    """As it is written, and again in full as transformers saves it. Returns the entries."""
    (folder / "config.json").write_text(json.dumps(config))
    model = built_text_model(folder)
    wanted = entries_of(model)
    has_mrope = hasattr(model.rotary_emb, "mrope_section") and config["model_type"] != model.config.model_type
    if has_mrope:
        wanted = {entry for entry in wanted if not entry.startswith("rotary_embedding")}
    for is_full in (False, True):
        if is_full:
            transformers.AutoConfig.from_pretrained(folder).save_pretrained(folder)
        entries, left_out = suggested(folder)
        assert entries == wanted
        assert ("several positions" in left_out) == has_mrope
        if not any("_and_mul" in entry for entry in wanted):
            assert "activation" in left_out
    return wanted


#: What transformers cannot run a type without.
REQUIRED = {
    "ministral": {"head_dim": 128},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "glm4v_text": {"rope_parameters": {"rope_type": "default", "mrope_section": [16, 24, 24]}},
    "glm4v_moe_text": {"rope_parameters": {"rope_type": "default", "mrope_section": [3, 4, 4]}},
}


@pytest.mark.parametrize("kind", KNOWN_TYPES)
def test_a_type_with_its_defaults(tmp_path, kind):
    assert len(assert_fits(tmp_path, {"model_type": kind, **REQUIRED.get(kind, {})})) > 1


#: No two sizes are the same, so one that is read in place of another shows. Each type ignores many of these keys.
SMALL = {
    "num_hidden_layers": 4,
    "hidden_size": 384,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "intermediate_size": 80,
    "intermediate_size_mlp": 112,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 56,
    "n_shared_experts": 3,
    "n_routed_experts": 16,
    "num_experts_per_tok": 3,
    "qk_rope_head_dim": 48,
    "num_kv_shared_layers": 0,
}


def small(kind, **changes):
    config = {"model_type": kind, **REQUIRED.get(kind, {}), **SMALL, **changes}
    if "glm4v" in kind or "qwen2_vl" in kind or "qwen2_5_vl" in kind:
        # Their default sections fit only the default size of a head.
        lanes = 16 if "moe" in kind else 32
        config["rope_parameters"] = {"rope_type": "default", "mrope_section": [lanes - 8, 4, 4]}
    return config


@pytest.mark.parametrize("kind", KNOWN_TYPES)
def test_a_type_with_sizes_of_its_own(tmp_path, kind):
    assert f"add rows=1..{TOKENS} cols=384" in assert_fits(tmp_path, small(kind))


SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 2}
GEMMA4_WIDE = {"use_double_wide_mlp": True, "num_kv_shared_layers": 2, "layer_types": [SLIDING, FULL] * 2}
#: A type, what is changed in it, and a part of an entry that shows the change to have had an effect.
FORMS = [
    ("llama", {"head_dim": 32, "hidden_act": "gelu"}, "gelu_and_mul"),
    ("mistral", {"num_key_value_heads": 3, "head_dim": None}, "kv_heads=3 head_size=64"),
    ("qwen2", {"num_key_value_heads": None}, "kv_heads=6"),
    ("mixtral", {"num_experts": 5, "num_local_experts": 7}, "groups=5"),
    ("llama", {"num_local_experts": 5}, "cols=80"),
    ("llama4_text", {"interleave_moe_layer_step": 2}, "cols=112"),
    ("llama4_text", {"interleave_moe_layer_step": 2, "moe_layers": [0, 1, 2, 3]}, "layout=nn"),
    ("llama4_text", {"moe_layers": [], "no_rope_layers": []}, "is_neox=false"),
    ("llama4_text", {"no_rope_layers": [0] * 4}, "cols=80"),
    ("smollm3", {"no_rope_layer_interval": 1}, "cols=80"),
    ("qwen2_moe", {"decoder_sparse_step": 2}, "cols=80"),
    ("qwen2_moe", {"num_experts": 0}, "cols=80"),
    ("qwen3_moe", {"mlp_only_layers": [0], "num_local_experts": 5, "head_dim": 16}, "groups=5"),
    ("qwen3_moe", {"mlp_only_layers": [1, 3], "decoder_sparse_step": 2}, "cols=80"),
    ("qwen3_moe", {"mlp_only_layers": [9]}, "cols=24"),
    ("qwen3_next", {"mlp_only_layers": [2], "rope_parameters": {"partial_rotary_factor": 0.5}}, "rotary_dim=128"),
    ("qwen3_next", {"full_attention_interval": 5}, "cols=56"),
    ("qwen3_next", {"layer_types": ["mamba", "attention"] * 2}, "rotary_dim=64"),
    ("glm", {"rope_scaling": {"type": "proportional"}}, "rotary_dim=128"),
    ("qwen3_5_text", {"layer_types": [LINEAR] * 4}, "cols=80"),
    ("qwen3_5_moe_text", {"mlp_only_layers": [0], "decoder_sparse_step": 2, "num_experts": 5}, "groups=5"),
    ("gemma", {"hidden_act": "gelu"}, "gelu_tanh_and_mul"),
    ("gemma2", {"hidden_act": "silu", "hidden_activation": "gelu"}, "gelu_and_mul"),
    ("gemma3_text", {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}, "dim=256"),
    ("gemma3n_text", {"intermediate_size": [8, 16, 24, 32], "activation_sparsity_pattern": [0.9, 0.0] * 2}, "cols=32"),
    ("gemma3n_text", {"intermediate_size": [8] * 10 + [16], "num_hidden_layers": 11}, "cols=16"),
    ("gemma4_text", GEMMA4_EXPERTS | GEMMA4_WIDE, "cols=160"),
    ("gemma4_text", {"num_global_key_value_heads": 1, "global_head_dim": 96}, "kv_heads=2 head_size=96"),
    ("gemma4_text", {"num_global_key_value_heads": 1, "attention_k_eq_v": True}, "kv_heads=1 head_size=512"),
    ("gemma4_text", {"per_layer_config": {"3": {"head_dim": 40, "num_key_value_heads": 3}}}, "head_size=40"),
    ("gemma4_unified_text", GEMMA4_EXPERTS | GEMMA4_WIDE, "cols=160"),
    ("phi", {"partial_rotary_factor": 0.4, "hidden_size": 480}, "head_size=80 rotary_dim=32"),
    ("phi3", {"partial_rotary_factor": 0.75}, "rotary_dim=48"),
    ("phi4_multimodal", {"partial_rotary_factor": 0.75}, "rotary_dim=48"),
    ("deepseek_v2", {"first_k_dense_replace": 1, "num_experts": 5}, "groups=5"),
    ("deepseek_v3", {"rope_interleave": False, "first_k_dense_replace": 0}, "rotary_embedding tokens"),
    ("deepseek_v3", {"first_k_dense_replace": 4}, "is_neox=false"),
    ("glm4", {"partial_rotary_factor": 1.0, "rope_parameters": {"partial_rotary_factor": 0.25}}, "rotary_dim=32"),
    ("glm4_moe", {"head_dim": 128, "num_local_experts": 5}, "rotary_dim=64"),
    ("glm4_moe_lite", {"mlp_layer_types": ["sparse"] * 4, "head_dim": 32}, "head_size=32"),
    ("gpt_oss", {"hidden_act": "silu", "swiglu_limit": 7.0, "intermediate_size": 384}, "layout=nn"),
    ("minimax_m2", {"rotary_dim": 64}, "head_size=128 rotary_dim=64"),
]


@pytest.mark.parametrize(
    ("kind", "changes", "shown"), FORMS, ids=[f"{kind}-{'-'.join(keys)}" for kind, keys, _ in FORMS]
)
def test_a_form_of_a_type(tmp_path, kind, changes, shown):
    assert shown in "\n".join(assert_fits(tmp_path, small(kind, **changes)))


@pytest.mark.parametrize(("outer", "kind"), [*FIXED_TEXT_TYPES.items(), *DEFAULT_TEXT_TYPES.items()])
def test_a_text_model_takes_its_type_but_no_size_from_the_multimodal_config_around_it(tmp_path, outer, kind):
    text = {key: value for key, value in small(kind).items() if key not in ("model_type", "intermediate_size")}
    assert_fits(tmp_path, {"model_type": outer, "intermediate_size": 88, "head_dim": 8, "text_config": text})


@pytest.mark.parametrize(
    ("outer", "stated", "shown"),
    [("llava", "qwen3", "head_size=128"), ("paligemma", "gemma2", "gelu_tanh"), ("gemma3", "llama", "gelu_tanh")],
)
def test_a_text_model_names_its_own_type_where_the_multimodal_one_lets_it(tmp_path, outer, stated, shown):
    assert shown in "\n".join(assert_fits(tmp_path, {"model_type": outer, "text_config": small(stated)}))


@pytest.mark.parametrize("kind", FLAT_TYPES)
def test_an_older_multimodal_config_holds_the_text_models_keys_itself(tmp_path, kind):
    assert f"silu_and_mul rows=1..{TOKENS} cols=80" in assert_fits(tmp_path, small(kind))


def test_every_activation_gets_the_op_that_gives_its_values_or_none(tmp_path):
    for name in transformers.activations.ACT2CLS.keys() - {"prelu", "xielu"}:
        (tmp_path / "config.json").write_text(json.dumps(small("llama", hidden_act=name)))
        module = torch.nn.ModuleDict({"act_fn": transformers.activations.ACT2FN[name]})
        ops = [entry.split()[0] for entry in suggested(tmp_path)[0] if "_and_mul" in entry]
        assert (name, ops) == (name, list(filter(None, [gated_op(module)])))


@pytest.mark.parametrize("kind", ["cohere", "starcoder2"])
def test_an_unknown_type_that_looks_like_llama_gets_only_its_residuals(tmp_path, kind):
    """Cohere pairs neighbouring lanes and StarCoder has no gate, though neither config says so."""
    transformers.AutoConfig.for_model(**small(kind)).save_pretrained(tmp_path)
    entries, left_out = suggested(tmp_path)
    assert entries == {f"add rows=1..{TOKENS} cols=384"} < entries_of(built_text_model(tmp_path))
    assert f'RoPE, and every MLP and expert: they depend on the type, and "{kind}" is not' in left_out


def test_the_docs_name_every_known_type():
    docs = (ROOT / "docs" / "reference" / "suggest.md").read_text(encoding="utf-8")
    assert [name for name in KNOWN_TYPES if f"`{name}`" not in docs] == []
