"""The types of model that `suggest --model` knows: each one's layers, and its defaults in `transformers`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from kernelforge.integrations.huggingface import layers
from kernelforge.integrations.huggingface.config import ModelConfig
from kernelforge.keys import Json


class ModelType(NamedTuple):
    rope: Callable[[ModelConfig, int], layers.Rotaries]
    feed_forwards: Callable[[ModelConfig, int], layers.FeedForwards]
    #: The value of each key that a config leaves out.
    defaults: Json
    #: Other names for keys. Where a config has both, the other name wins.
    aliases: Mapping[str, str] = {}
    #: Whether its RoPE gives a token of an image or a video several positions.
    has_mrope: bool = False
    #: The keys that its layers take from `per_layer_config`.
    per_layer: tuple[str, ...] = ()

    def but(self, **defaults: Any) -> "ModelType":
        return self._replace(defaults=self.defaults | defaults)


def _sizes(hidden: int, width: int | None, depth: int, heads: int, kv_heads: int | None, **others: Any) -> Json:
    """With no `kv_heads`, each head has its own key. With no `head_dim`, the heads divide the hidden size."""
    return {
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "hidden_act": "silu",
        **others,
    }


def _like_llama(defaults: Json) -> ModelType:
    return ModelType(layers.whole_rope, layers.gated_mlp, defaults)


def _with_mrope(kind: ModelType) -> ModelType:
    return kind._replace(has_mrope=True)


def _local_experts(count: int, chosen: int) -> Json:
    return {"num_local_experts": count, "num_experts_per_tok": chosen}


def _qwen_experts(count: int, chosen: int, width: int) -> Json:
    return {
        "num_experts": count,
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": width,
        "decoder_sparse_step": 1,
    }


def _routed_experts(count: int, chosen: int | None, width: int, shared: int = 1) -> Json:
    return {
        "n_routed_experts": count,
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": width,
        "n_shared_experts": shared,
    }


_TO_LOCAL_EXPERTS = {"num_experts": "num_local_experts"}
_TO_EXPERTS = {"num_local_experts": "num_experts"}
_TO_ROUTED_EXPERTS = {"num_local_experts": "n_routed_experts"}

_LLAMA = _like_llama(_sizes(4096, 11008, 32, 32, None))
_MISTRAL = _like_llama(_sizes(4096, 14336, 32, 32, 8))
_QWEN2 = _like_llama(_sizes(4096, 22016, 32, 32, 32))
_QWEN2_VL = _with_mrope(_like_llama(_sizes(8192, 29568, 80, 64, 8)))
_QWEN3_NEXT = {"head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4}
_DELTA_NET = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_PHI3 = ModelType(layers.partial_rope, layers.gated_mlp, _sizes(3072, 8192, 32, 32, None))
_GEMMA = {"head_dim": 256, "hidden_activation": "gelu_pytorch_tanh"}
_GEMMA2 = ModelType(layers.whole_rope, layers.gemma2_mlp, _sizes(2304, 9216, 26, 8, 4, **_GEMMA))
_GEMMA4 = ModelType(
    layers.gemma4_rope,
    layers.gemma4_mlps,
    _sizes(2304, 9216, 30, 8, 4, **_GEMMA, global_head_dim=512, num_kv_shared_layers=0),
    per_layer=("head_dim", "num_key_value_heads"),
).but(rope_parameters={"full_attention": {"rope_type": "proportional"}})
_GLM = ModelType(
    layers.glm_rope, layers.gated_mlp, _sizes(4096, 13696, 40, 32, 2, head_dim=128, partial_rotary_factor=0.5)
)
_GLM4_MOE = ModelType(
    layers.partial_rope,
    layers.deepseek_experts,
    _sizes(4096, 10944, 46, 96, 8, **_routed_experts(128, 8, 1408), first_k_dense_replace=1, partial_rotary_factor=0.5),
    _TO_ROUTED_EXPERTS,
)

#: By `model_type`.
KNOWN_TYPES: Mapping[str, ModelType] = {
    "llama": _LLAMA,
    "mllama_text_model": _like_llama(_sizes(4096, 14336, 40, 32, 8)),
    "llama4_text": ModelType(
        layers.llama4_rope, layers.llama4_experts, _sizes(5120, 8192, 48, 40, 8, **_local_experts(16, 1))
    ).but(head_dim=128, intermediate_size_mlp=16384, interleave_moe_layer_step=1, no_rope_layer_interval=4),
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "ministral3": _MISTRAL.but(head_dim=128, num_hidden_layers=34),
    "mixtral": ModelType(
        layers.whole_rope, layers.mixtral_experts, _MISTRAL.defaults | _local_experts(8, 2), _TO_LOCAL_EXPERTS
    ),
    "qwen2": _QWEN2,
    "qwen2_moe": ModelType(
        layers.whole_rope, layers.qwen2_experts, _sizes(2048, 5632, 24, 16, 16, **_qwen_experts(60, 4, 1408))
    ).but(shared_expert_intermediate_size=5632),
    "qwen2_vl_text": _QWEN2_VL,
    "qwen2_5_vl_text": _QWEN2_VL,
    "qwen3": _QWEN2.but(head_dim=128),
    "qwen3_moe": ModelType(
        layers.whole_rope,
        layers.qwen3_experts,
        _sizes(2048, 6144, 24, 32, 4, **_qwen_experts(128, 8, 768)),
        _TO_EXPERTS,
    ),
    "qwen3_vl_text": _with_mrope(_QWEN2.but(head_dim=128)),
    "qwen3_vl_moe_text": ModelType(
        layers.whole_rope,
        layers.qwen3_experts,
        _sizes(2048, 5632, 24, 16, 16, **_qwen_experts(60, 4, 1408)),
        _TO_EXPERTS,
        has_mrope=True,
    ),
    "qwen3_next": ModelType(
        layers.qwen3_next_rope, layers.qwen2_experts, _sizes(2048, 5632, 48, 16, 2, **_qwen_experts(512, 10, 512))
    ).but(**_QWEN3_NEXT, **_DELTA_NET, shared_expert_intermediate_size=512),
    "qwen3_5_text": ModelType(
        layers.qwen3_next_rope, layers.gated_mlp, _sizes(4096, 12288, 32, 16, 4, **_QWEN3_NEXT), has_mrope=True
    ),
    "qwen3_5_moe_text": ModelType(
        layers.qwen3_next_rope,
        layers.qwen_sparse_layer,
        _sizes(2048, None, 40, 16, 2, **_qwen_experts(256, 8, 512)),
        has_mrope=True,
    ).but(**_QWEN3_NEXT, shared_expert_intermediate_size=512),
    "gemma": ModelType(
        layers.whole_rope,
        layers.gemma_mlp,
        _sizes(3072, 24576, 28, 16, 16, head_dim=256, hidden_act="gelu_pytorch_tanh"),
    ),
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA2,
    "gemma3n_text": ModelType(
        layers.whole_rope, layers.gemma3n_mlps, _sizes(2048, 16384, 35, 8, 2, **_GEMMA, hidden_size_per_layer_input=256)
    ),
    "gemma4_text": _GEMMA4._replace(feed_forwards=layers.gemma4_mlps_and_experts).but(
        hidden_size_per_layer_input=256, num_experts=None, moe_intermediate_size=None
    ),
    "gemma4_unified_text": _GEMMA4,
    "phi": ModelType(
        layers.partial_rope,
        layers.plain_mlp,
        _sizes(2048, 8192, 24, 32, None, hidden_act="gelu_new", partial_rotary_factor=0.5),
    ),
    "phi3": _PHI3,
    "phi4_multimodal": _PHI3.but(num_key_value_heads=8),
    "phimoe": ModelType(
        layers.whole_rope, layers.mixtral_experts, _sizes(4096, 6400, 32, 32, 8, **_local_experts(16, 2))
    ),
    "deepseek_v2": ModelType(
        layers.deepseek_v2_rope,
        layers.deepseek_experts,
        _sizes(4096, 11008, 32, 32, None, **_routed_experts(64, None, 1407, shared=2)),
        {"num_experts": "n_routed_experts"},
    ).but(qk_rope_head_dim=64, first_k_dense_replace=0),
    "deepseek_v3": ModelType(
        layers.deepseek_v3_rope,
        layers.deepseek_experts,
        _sizes(7168, 18432, 61, 128, 128, **_routed_experts(256, 8, 2048)),
        _TO_ROUTED_EXPERTS,
    ).but(qk_rope_head_dim=64, rope_interleave=True, first_k_dense_replace=3),
    "glm": _GLM,
    "glm4": _GLM,
    "glm4_moe": _GLM4_MOE,
    "glm4_moe_lite": ModelType(
        layers.deepseek_v3_rope,
        layers.glm4_lite_experts,
        _sizes(2048, 10240, 47, 20, 20, **_routed_experts(64, 4, 1536)),
        _TO_ROUTED_EXPERTS | {"head_dim": "qk_rope_head_dim"},
    ).but(qk_rope_head_dim=64, rope_interleave=True),
    "glm4v_text": _with_mrope(_GLM.but(head_dim=None, partial_rotary_factor=1)),
    "glm4v_moe_text": _with_mrope(_GLM4_MOE),
    "gpt_oss": ModelType(
        layers.whole_rope,
        layers.gpt_oss_experts,
        _sizes(2880, 2880, 36, 64, 8, **_local_experts(128, 4), head_dim=64),
        _TO_LOCAL_EXPERTS,
    ),
    "minimax_m2": ModelType(
        layers.minimax_rope,
        layers.mixtral_experts,
        _sizes(3072, 1536, 62, 48, 8, **_local_experts(256, 8), head_dim=128),
        _TO_LOCAL_EXPERTS,
    ),
    "granite": _LLAMA,
    "olmo2": _LLAMA,
    "olmo3": _LLAMA,
    "smollm3": ModelType(
        layers.smollm3_rope, layers.gated_mlp, _sizes(2048, 11008, 36, 16, 4, no_rope_layer_interval=4)
    ),
}

#: Multimodal types that always have the same type of text model, whatever their `text_config` calls itself.
FIXED_TEXT_TYPES = {
    "mllama": "mllama_text_model",
    **{name.removesuffix("_text"): name for name in KNOWN_TYPES if name.endswith("_text")},
}
#: Those of them whose older configs have no `text_config`, and hold its keys themselves.
FLAT_TYPES = ("qwen2_vl", "qwen2_5_vl")
#: The text model of other multimodal types, where their `text_config` names none.
DEFAULT_TEXT_TYPES = {"llava": "llama", "llava_next": "llama", "mistral3": "mistral", "paligemma": "gemma"}
