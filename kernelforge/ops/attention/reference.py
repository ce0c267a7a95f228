import functools
import itertools
import math
import random
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelforge.ops.attention.op import TYPICAL_LENGTH
from kernelforge.ops.peers import Call, flashinfer_module, prepared, vllm_module
from kernelforge.plugin import Key
from kernelforge.plugin.reference import Inputs, Peer, Reference, Workload, normal

#: The standard deviation of the logarithm of a length. Of 64 sequences, the longest has about 5 times the mean.
_SPREAD = 0.8
#: A large batch of mixed lengths has shorter ones, as it must to fit a server's cache.
_MOST_MIXED_TOKENS = 1 << 18


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    scale: float | None = None,
    window: int = 0,
    out: Tensor | None = None,
) -> Tensor:
    pages, page_size, kv_heads, head_size = key_cache.shape
    wide = torch.promote_types(query.dtype, torch.float32)
    o = query.new_empty(query.shape) if out is None else out
    for sequence, length in enumerate(seq_lens.tolist() if o.numel() else ()):
        end = min(max(length, 0), block_table.shape[1] * page_size)
        tokens = torch.arange(max(end - window, 0) if window > 0 else 0, end, device=query.device)
        page = block_table[sequence, tokens // page_size]
        exists = (page >= 0) & (page < pages)
        places = page[exists], tokens[exists] % page_size
        heads = query[sequence].to(wide).unflatten(0, (kv_heads, -1))
        scores = torch.einsum("hgd,thd->hgt", heads, key_cache[places].to(wide))
        weights = (scores * (head_size**-0.5 if scale is None else scale)).softmax(-1)
        o[sequence] = torch.einsum("hgt,thd->hgd", weights, value_cache[places].to(wide)).flatten(0, 1)
    return o


def inputs_of(key: Key, lengths: Sequence[int], generator: torch.Generator) -> Inputs:
    """Pages in no order, with each key beside its value, as vLLM keeps them. A row of the table is padded with 0."""
    batch, q_heads, kv_heads, head_size, page_size = (size for _, size in key.dims)
    counts = torch.tensor([math.ceil(length / page_size) for length in lengths], dtype=torch.int64)
    pages, width = int(counts.sum()) + 2, math.ceil(max(lengths, default=0) / page_size) + 1
    options, device = dict(key.options), generator.device
    table = torch.zeros(batch, width, dtype=getattr(torch, options.get("table_dtype", "int32")), device=device)
    order = torch.randperm(pages, generator=generator, device=device, dtype=table.dtype)
    table.masked_scatter_((torch.arange(width) < counts[:, None]).to(device), order)
    cache = normal((pages, page_size, kv_heads, 2, head_size), key.dtype, generator)
    seq_lens = torch.tensor(lengths, dtype=getattr(torch, options.get("length_dtype", "int32")), device=device)
    return normal((batch, q_heads, head_size), key.dtype, generator, std=2), *cache.unbind(3), table, seq_lens


def _inputs(key: Key, generator: torch.Generator) -> Inputs:
    """A long sequence, and then short ones. Servers pad the end of a batch with empty ones."""
    batch, chance = key.size("batch"), random.Random(0)
    lengths = [chance.randint(1, 70) if sequence else 613 for sequence in range(batch)]
    if batch > 2:
        lengths[-1] = 0
    return inputs_of(key, lengths, generator)


def _workload(key: Key, lengths: Sequence[int], generator: torch.Generator) -> Workload:
    batch, q_heads, kv_heads, head_size, _ = (size for _, size in key.dims)
    elements = 2 * head_size * (sum(lengths) * kv_heads + batch * q_heads)
    sets = (inputs_of(key, lengths, generator) for _ in itertools.count())
    return Workload(elements * getattr(torch, key.dtype).itemsize, sets)


def _mixed(key: Key, generator: torch.Generator) -> Workload:
    batch, bell = key.size("batch"), statistics.NormalDist(0, _SPREAD)
    shares = [math.exp(bell.inv_cdf((rank + 0.5) / batch)) for rank in random.Random(0).sample(range(batch), batch)]
    tokens_a_share = min(batch * TYPICAL_LENGTH, _MOST_MIXED_TOKENS) / sum(shares)
    return _workload(key, [math.ceil(share * tokens_a_share) for share in shares], generator)


def _even(length: int, key: Key, generator: torch.Generator) -> Workload:
    return _workload(key, [length] * key.size("batch"), generator)


def flash_attention_3() -> Callable[..., Tensor]:
    """Like FlashInfer, it plans its work once for all the layers of a step, so that is done outside the timing."""
    library = vllm_module("vllm.vllm_flash_attn")

    def plan(query: Tensor, keys: Tensor, values: Tensor, table: Tensor, seq_lens: Tensor, **_settings: Any) -> Call:
        (batch, q_heads, head_size), (_, page_size, kv_heads, _) = query.shape, keys.shape
        starts, longest = torch.arange(batch + 1, dtype=torch.int32, device=query.device), int(seq_lens.max())
        sizes = batch, 1, longest, q_heads, kv_heads, head_size
        schedule = library.get_scheduler_metadata(
            *sizes, seq_lens, query.dtype, cu_seqlens_q=starts, page_size=page_size, causal=True
        )
        settings = {"seqused_k": seq_lens, "block_table": table, "scheduler_metadata": schedule, "causal": True}
        return lambda: library.flash_attn_varlen_func(query, keys, values, 1, starts, longest, fa_version=3, **settings)

    return prepared(plan)


def flashinfer() -> Callable[..., Tensor]:
    library = flashinfer_module()
    workspace = torch.zeros(128 << 20, dtype=torch.uint8, device="cuda")

    def plan(query: Tensor, keys: Tensor, values: Tensor, table: Tensor, seq_lens: Tensor, **_settings: Any) -> Call:
        (_, q_heads, head_size), (_, page_size, kv_heads, _) = query.shape, keys.shape
        counts = (seq_lens + page_size - 1) // page_size
        starts = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
        pages = table[torch.arange(table.shape[1], device=table.device) < counts[:, None]]
        decoder = library.BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", use_tensor_cores=True, backend="fa2")
        sizes = q_heads, kv_heads, head_size, page_size
        decoder.plan(starts, pages, (seq_lens - 1) % page_size + 1, *sizes, q_data_type=query.dtype)
        return lambda: decoder.run(query, (keys, values), enable_pdl=True)

    return prepared(plan)


REFERENCES = {
    "paged_attention": Reference(
        paged_attention,
        _inputs,
        peers=(Peer("FlashAttention-3", "vllm", flash_attention_3), Peer("FlashInfer", "flashinfer", flashinfer)),
        workloads={
            "mixed": _mixed,
            "short": functools.partial(_even, 1024),
            "long": functools.partial(_even, 16384),
        },
        synchronises=True,
        scalars=lambda key: [{}, {"scale": 0.05, "window": 37}],
    )
}
