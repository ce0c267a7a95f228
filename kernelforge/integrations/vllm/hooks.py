"""Whether the installed vLLM is one whose insides the plug-in knows."""

import dataclasses
import inspect
import pkgutil

_FLASH = "vllm.v1.attention.backends.flash_attn"
_LAYERS = "vllm.model_executor.layers"

#: The functions that the plug-in replaces, or computes in place of, with exactly their parameters.
_FUNCTIONS = {
    f"{_FLASH}:FlashAttentionImpl.__init__": (
        "self num_heads head_size scale num_kv_heads alibi_slopes sliding_window kv_cache_dtype logits_soft_cap"
        " attn_type kv_sharing_target_layer_name sinks"
    ),
    f"{_FLASH}:FlashAttentionImpl.forward": (
        "self layer query key value kv_cache attn_metadata output output_scale output_block_scale"
    ),
    f"{_FLASH}:FlashAttentionImpl.do_kv_cache_update": "self layer key value kv_cache slot_mapping",
    f"{_FLASH}:FlashAttentionMetadataBuilder.build": "self common_prefix_len common_attn_metadata fast_build",
    f"{_LAYERS}.linear:UnquantizedLinearMethod.apply": "self layer x bias",
    f"{_LAYERS}.vocab_parallel_embedding:UnquantizedEmbeddingMethod.apply": "self layer x bias",
    f"{_LAYERS}.layernorm:RMSNorm.forward_native": "self x residual",
    f"{_LAYERS}.rotary_embedding.base:RotaryEmbedding.forward_native": "self positions query key",
}

_NEEDED_FIELDS = {
    f"{_FLASH}:FlashAttentionMetadata": "num_actual_tokens max_query_len seq_lens block_table causal",
    "vllm.v1.attention.backend:CommonAttentionMetadata": "num_actual_tokens max_query_len seq_lens causal",
    "vllm.forward_context:ForwardContext": "attn_metadata slot_mapping cudagraph_runtime_mode",
}

#: Any other field of FlashAttention's metadata could change what attention computes.
_KNOWN_METADATA = (
    "num_actual_tokens max_query_len query_start_loc max_seq_len seq_lens block_table slot_mapping use_cascade"
    " common_prefix_len cu_prefix_query_lens prefix_kv_lens suffix_kv_lens max_dcp_context_kv_len dcp_context_kv_lens"
    " num_decode_reqs num_prefill_reqs num_decode_tokens num_prefill_tokens scheduler_metadata"
    " prefix_scheduler_metadata max_num_splits causal sliding_window mm_prefix_range_tensor"
    " mm_prefix_query_range_tensor rswa_prefix_lens rswa_window rswa_window_tensor"
)


class Misfit(Exception):
    pass


def _fields(path: str) -> set[str]:
    return {field.name for field in dataclasses.fields(pkgutil.resolve_name(path))}


def check() -> None:
    """Raises Misfit, or the error of looking up something that is gone."""
    for path, expected in _FUNCTIONS.items():
        if (found := list(inspect.signature(pkgutil.resolve_name(path)).parameters)) != expected.split():
            raise Misfit(f"{path} takes ({', '.join(found)}), not ({', '.join(expected.split())})")
    for path, needed in _NEEDED_FIELDS.items():
        if missing := set(needed.split()) - _fields(path):
            raise Misfit(f"{path} has no {', '.join(sorted(missing))}")
    if unknown := _fields(f"{_FLASH}:FlashAttentionMetadata") - set(_KNOWN_METADATA.split()):
        raise Misfit(f"FlashAttentionMetadata has {', '.join(sorted(unknown))}, which kernelforge does not know")
