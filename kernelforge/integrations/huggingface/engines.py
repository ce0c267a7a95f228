"""The parts of a model that an engine asks kernelforge for.

Each function takes the model as `transformers` builds it, and its text config with the type's defaults filled in. It
returns the model as the engine calls it, and a text for each part that the engine keeps.
"""

from collections.abc import Mapping
from typing import NamedTuple

from kernelforge.errors import quote
from kernelforge.frontend.language_model import SILU, Attention, Model, Norm, Product
from kernelforge.integrations.huggingface.config import ModelConfig
from kernelforge.integrations.huggingface.layers import rope_parameters, whole_heads
from kernelforge.spec.sizes import round_up


class VllmType(NamedTuple):
    """How vLLM builds a type of model."""

    #: vLLM picks its code by this name, and not by the type.
    architecture: str
    #: The default of `vocab_size`.
    vocabulary: int
    #: How its layers differ from Llama's, if they do in more than sizes, biases and norms over each head.
    unlike_llama: str | None = None
    #: What its attention has, unless it is a plain softmax over cached keys and values.
    other_attention: str | None = None
    #: The default of `attn_logit_softcapping`, if its attention follows that key.
    soft_cap: float | None = None
    #: Whether the logits come from a layer named `lm_head`, by which the plug-in finds their product.
    has_lm_head: bool = True
    #: Whether the heads always divide the hidden size.
    ignores_head_dim: bool = False


_EXPERTS, _GEMMA, _LATENT = "experts", "Gemma's norms and activation", "latent keys and values (MLA)"

#: By `model_type`.
VLLM_TYPES: Mapping[str, VllmType] = {
    "llama": VllmType("LlamaForCausalLM", 32000),
    "mistral": VllmType("MistralForCausalLM", 32000),
    "ministral3": VllmType("Ministral3ForCausalLM", 131072),
    "mixtral": VllmType("MixtralForCausalLM", 32000, _EXPERTS),
    "qwen2": VllmType("Qwen2ForCausalLM", 151936, ignores_head_dim=True),
    "qwen2_moe": VllmType("Qwen2MoeForCausalLM", 151936, _EXPERTS, ignores_head_dim=True),
    "qwen3": VllmType("Qwen3ForCausalLM", 151936),
    "qwen3_moe": VllmType("Qwen3MoeForCausalLM", 151936, _EXPERTS),
    "gemma": VllmType("GemmaForCausalLM", 256000, _GEMMA, has_lm_head=False),
    "gemma2": VllmType("Gemma2ForCausalLM", 256000, _GEMMA, soft_cap=50.0, has_lm_head=False),
    "gemma3_text": VllmType("Gemma3ForCausalLM", 262208, _GEMMA),
    "phi3": VllmType("Phi3ForCausalLM", 32064),
    "phimoe": VllmType("PhiMoEForCausalLM", 32064, _EXPERTS),
    "deepseek_v2": VllmType("DeepseekV2ForCausalLM", 102400, _EXPERTS, _LATENT),
    "deepseek_v3": VllmType("DeepseekV3ForCausalLM", 129280, _EXPERTS, _LATENT),
    "glm": VllmType("GlmForCausalLM", 151552, "an output projection that returns its bias"),
    "glm4": VllmType("Glm4ForCausalLM", 151552, "four norms in a layer"),
    "glm4_moe": VllmType("Glm4MoeForCausalLM", 151552, _EXPERTS),
    "gpt_oss": VllmType("GptOssForCausalLM", 201088, _EXPERTS, "sinks"),
    "granite": VllmType("GraniteForCausalLM", 32000, "scaled residuals"),
    "minimax_m2": VllmType("MiniMaxM2ForCausalLM", 200064, _EXPERTS),
}
#: Multimodal types in which an image's tokens attend to each other in both directions.
_MASKED_WRAPPERS = ("gemma3", "paligemma")
#: Multimodal types whose text model vLLM builds as it does one that stands alone.
_WRAPPERS = ("llava", "llava_next", "mistral3", *_MASKED_WRAPPERS)
#: vLLM rounds the vocabulary up to a multiple of this, and then shares it out.
_VOCABULARY_MULTIPLE = 64


def _vocabulary(config: ModelConfig, default: int) -> int:
    return config.size("vocab_size") if "vocab_size" in config.values else default


def _why_unknown_in_vllm(name: str, whole: ModelConfig, text: ModelConfig) -> str | None:
    outer = whole.text("model_type") or name
    for each, is_known in ((name, name in VLLM_TYPES), (outer, outer in (name, *_WRAPPERS))):
        if not is_known:
            return f"the layers that vLLM builds for {quote(each)} are not known"
    kind, architectures = VLLM_TYPES[name], whole.get("architectures") or []
    if not isinstance(architectures, list):
        raise whole.wrong("architectures", "a list of names")
    if outer == name and architectures and architectures[0] != kind.architecture:
        return f"vLLM builds a {quote(str(architectures[0]))}, and only the layers of {kind.architecture} are known"
    if text.get("per_layer_config"):
        return "vLLM does not follow its per_layer_config"
    if text.get("is_causal") is False:
        return "it is not causal, so it has no decode step"
    head_size = text.size("hidden_size") // text.size("num_attention_heads")
    if kind.ignores_head_dim and text.get("head_dim") not in (None, head_size):
        return "the config sets head_dim, which transformers follows and vLLM ignores"
    return None


def _first(found: Mapping[str, object]) -> str | None:
    return next((text for text, holds in found.items() if holds), None)


def _other_attention(kind: VllmType, whole: ModelConfig, text: ModelConfig) -> str | None:
    return kind.other_attention or _first(
        {
            "a soft cap": kind.soft_cap and text.values.get("attn_logit_softcapping", kind.soft_cap),
            "dual chunks": text.get("dual_chunk_attention_config"),
            "a mask of its own": whole.values.get("is_mm_prefix_lm", whole.get("model_type") in _MASKED_WRAPPERS),
            "a quantised cache": any(
                config.section("quantization_config").get("kv_cache_scheme") for config in (whole, text)
            ),
        }
    )


def _unlike_llama(kind: VllmType, built: Model, whole: ModelConfig, text: ModelConfig) -> str | None:
    rope = rope_parameters(text)
    return kind.unlike_llama or _first(
        {
            "quantised weights": built.quantised_by,
            "inputs other than text": whole.get("model_type") in _WRAPPERS,
            "an activation other than SiLU": any(mlp.activation not in SILU for mlp in built.feed_forwards),
            "LongRoPE, with its two tables": (rope.get("rope_type") or rope.get("type")) in ("longrope", "su"),
            "a RoPE on which transformers and vLLM may differ": not built.rotaries or rope.get("rope_dim"),
            "queries that are scaled by their position": text.get("llama_4_scaling") is not None,
            "norms that depend on the time": text.get("ada_rms_norm_t_cond"),
        }
    )


def _with_norms_and_mlp(model: Model, text: ModelConfig) -> tuple[Model, list[str]]:
    """Those of a Llama, whose layers are all alike."""
    (mlp,) = model.feed_forwards
    model = model._replace(
        norms=(Norm(model.hidden), Norm(model.hidden, adds=True)),
        products=(*model.products, Product(model.hidden, mlp.width)),
    )
    if mlp.activation not in SILU:
        return model, ["the gate and up product: its activation is not SiLU"]
    if text.get("mlp_bias"):
        return model, ["the gate and up product: it has a bias"]
    return model._replace(gated_products=(Product(mlp.width, model.hidden),)), []


def _vllm_lm_head(kind: VllmType, text: ModelConfig, tp: int) -> Product:
    vocabulary = round_up(_vocabulary(text, kind.vocabulary), _VOCABULARY_MULTIPLE)
    if vocabulary % tp:
        raise text.error(f"--tp {tp} does not divide the vocabulary, which vLLM pads to {vocabulary}")
    return Product(vocabulary // tp, text.size("hidden_size"))


def in_vllm(built: Model, name: str, whole: ModelConfig, text: ModelConfig, tp: int) -> tuple[Model, list[str]]:
    """The plug-in takes attention and the LM head by themselves, and the rest only as a whole step like Llama's."""
    model = built._replace(adds_residuals=False, rotaries=(), feed_forwards=(), has_few_points=True)
    if unknown := _why_unknown_in_vllm(name, whole, text):
        return model, [f"the whole model: {unknown}"]
    if model.dtype == "float32":
        return model, ["the whole model: the plug-in takes no layer in float32"]
    kind, kept = VLLM_TYPES[name], []

    if kind.has_lm_head:
        model = model._replace(products=(_vllm_lm_head(kind, text, tp),))
    else:
        kept.append("the LM head: vLLM has no layer for it in this type")
    if other := _other_attention(kind, whole, text):
        return model, [*kept, f"the attention, and so the norms, RoPE and products of each layer: it has {other}"]
    heads = Attention(*whole_heads(text, tp)[:3])
    model = model._replace(attentions=(heads,))
    if other := _unlike_llama(kind, built, whole, text):
        return model, [*kept, f"the norms, RoPE and products of each layer: unlike a Llama, this model has {other}"]

    qkv = Product((heads.q_heads + 2 * heads.kv_heads) * heads.head_size, model.hidden)
    output = Product(model.hidden, heads.q_heads * heads.head_size)
    # Past the rows that the gated product is built for, the step runs vLLM's product and then the activation.
    model = model._replace(
        products=(*model.products, qkv, output), cached_rotaries=built.rotaries, feed_forwards=built.feed_forwards
    )
    model, others = _with_norms_and_mlp(model, text)
    return model, kept + others


def in_transformers(built: Model, name: str, text: ModelConfig, tp: int) -> tuple[Model, list[str]]:
    """A Llama as the example patches it: gate and up are one product, and every other `nn.Linear` is one."""
    if tp != 1:
        raise text.error("--engine transformers is for a model on one GPU, so it takes no --tp")
    if name != "llama":
        return built, [f'the norms and dense products: in transformers, those of "llama" are known, not {quote(name)}']
    if not built.feed_forwards:
        return built, ["the norms and dense products: the layers are not all alike"]
    q_heads, kv_heads, head_size = whole_heads(text, tp)[:3]
    outputs = (q_heads * head_size, kv_heads * head_size, _vocabulary(text, VLLM_TYPES[name].vocabulary))
    products = (*(Product(each, built.hidden) for each in outputs), Product(built.hidden, q_heads * head_size))
    return _with_norms_and_mlp(built._replace(products=products), text)
