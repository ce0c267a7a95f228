"""`paged_attention` in FlashAttention's place, for batches of one token a sequence.

vLLM keeps attention outside its compiled pieces, so this serves any model, in a CUDA graph or not.
"""

from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backends import flash_attn

from kernelforge.integrations.vllm import hooks
from kernelforge.integrations.vllm.features import against_attention
from kernelforge.integrations.vllm.plan import Need, Plan, Rows, words


def decode_rows(metadata: Any) -> int:
    """The size of a batch whose row i is the one new token of sequence i, padding included. For any other, 0."""
    if metadata is None or metadata.max_query_len != 1 or metadata.causal is not True:
        return 0
    rows: int = metadata.num_actual_tokens
    return rows if metadata.seq_lens.shape[0] == rows and not getattr(metadata, "use_cascade", False) else 0


def keys_and_values(kv_cache: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """vLLM's cache is [pages, kv_heads, page_size, 2 * head_size], with the keys first in the last axis."""
    return kv_cache.transpose(1, 2).chunk(2, dim=-1)


def shape_of(layer: Any) -> str:
    sizes = {"q_heads": layer.num_heads, "kv_heads": layer.num_kv_heads, "head_size": layer.head_size}
    return words(layer.dtype, **sizes, page_size=layer.kv_cache.shape[2])


def reason_to_leave(config: Any, layer: Any) -> str | None:
    if type(layer) is not Attention:
        return f"it is a {type(layer).__name__}"
    if layer.attn_backend is not flash_attn.FlashAttentionBackend:
        return f"its backend is {layer.attn_backend.__name__}, and only FLASH_ATTN's layout is known"
    if type(layer.impl) is not flash_attn.FlashAttentionImpl or "forward" in vars(layer.impl):
        return "other code has replaced its forward"
    if reason := against_attention(config, layer):
        return reason
    cache = layer.kv_cache
    if cache.dim() != 4 or (cache.shape[1], cache.shape[3]) != (layer.num_kv_heads, 2 * layer.head_size):
        return f"its KV cache has the unknown shape {list(cache.shape)}"
    return None


def _served(plan: Plan, config: Any, layer: Any) -> Rows:
    caches = keys_and_values(layer.kv_cache)
    pages = -(-config.model_config.max_model_len // caches[0].shape[1])

    def served_among(heads: int, step: int = 1) -> Rows:
        def arguments(rows: int) -> list[torch.Tensor]:
            joined = caches[0].new_empty((rows, heads, layer.head_size), dtype=layer.dtype)
            table, lengths = (joined.new_empty(shape, dtype=torch.int32) for shape in ((rows, pages), (rows,)))
            return [joined[:, : step * layer.num_heads : step], *caches, table, lengths]

        return plan.served("paged_attention", arguments)

    # Inductor makes a query of its own. Otherwise it is a slice of the QKV product, which may have gates between heads.
    others = 2 * layer.num_kv_heads
    as_slice = served_among(layer.num_heads + others) & served_among(2 * layer.num_heads + others, step=2)
    return served_among(layer.num_heads) & as_slice


def _take_layer(plan: Plan, impl: Any, served: Rows) -> None:
    flash, paged_attention = impl.forward, plan.counted("paged_attention")
    # FlashAttention counts the tokens before the new one, and has -1 for all of them.
    scale, window = impl.scale, impl.sliding_window[0] + 1

    def forward(
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> Any:
        rows = decode_rows(attn_metadata)
        if rows not in served or output_scale is not None or output_block_scale is not None:
            return flash(layer, query, key, value, kv_cache, attn_metadata, output, output_scale, output_block_scale)
        # A piecewise graph pads the tensors, and not the metadata.
        query, out = (query, output) if query.shape[0] == rows else (query[:rows], output[:rows])
        table, lengths = attn_metadata.block_table, attn_metadata.seq_lens
        paged_attention(query, *keys_and_values(kv_cache), table[:rows], lengths, scale=scale, window=window, out=out)
        return output

    plan.replace(impl, "forward", forward)


def _skip_schedule(plan: Plan, builder: Any, served: Rows, *, counts_batches: bool) -> None:
    """FlashAttention-3 plans its work before each step, in three launches. A batch that it never sees needs none."""
    build, counts = builder.build, plan.counts

    def build_without_schedule(common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        is_ours = not common_prefix_len and decode_rows(common_attn_metadata) in served
        if is_ours and counts_batches:
            counts["decode_batches"] += 1
        # The first build finds the model's window for all later schedules, and only if it makes a schedule itself.
        skips = is_ours and builder.aot_sliding_window is not None
        return build(common_prefix_len, common_attn_metadata, fast_build or skips)

    plan.replace(builder, "build", build_without_schedule)


def take_attention(plan: Plan, worker: Any) -> None:
    config = worker.vllm_config
    layers = config.compilation_config.static_forward_context
    groups = [group for groups in worker.model_runner.attn_groups for group in groups]
    # The step says what became of those.
    groups = [group for group in groups if hooks.class_path(layers[group.layer_names[0]]) != hooks.DELTA_NET]
    # vLLM may copy one group's metadata for another, so a schedule is spared only where no layer at all needs it.
    served_in_all = plan.batches
    for layer in (layers[name] for group in groups for name in group.layer_names):
        served: Rows = frozenset()
        if reason := reason_to_leave(config, layer):
            plan.note_left("attention", reason)
        else:
            served = _served(plan, config, layer)
            plan.note(Need("attention", "paged_attention", shape_of(layer), served))
        if served:
            _take_layer(plan, layer.impl, served)
        served_in_all &= served
    if served_in_all:
        for index, builder in enumerate(builder for group in groups for builder in group.metadata_builders):
            if not hasattr(builder, "aot_sliding_window"):
                raise AttributeError(f"{type(builder).__name__} has no aot_sliding_window")
            _skip_schedule(plan, builder, served_in_all, counts_batches=index == 0)
