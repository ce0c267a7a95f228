import torch
from torch import Tensor

from kernelforge.ops.norm.reference import normalised
from kernelforge.ops.rope.reference import random_table, rotated
from kernelforge.plugin import Key
from kernelforge.plugin.reference import Inputs, Reference, normal


def _as_heads(tensor: Tensor, positions: Tensor, head_size: int) -> Tensor:
    is_flat = tensor.dim() == positions.dim() + 1
    return tensor.unflatten(-1, (tensor.shape[-1] // head_size, head_size)) if is_flat else tensor


def _updated(heads: Tensor, norm: Tensor | None, positions: Tensor, table: Tensor, eps: float, is_neox: bool) -> Tensor:
    """The heads after their norm and their rotation, before they are rounded."""
    result = heads if norm is None else normalised(heads, norm, eps)
    if not len(table):
        return result
    inside = positions.long().clamp(0, len(table) - 1)
    part, rest = result[..., : table.shape[1]], result[..., table.shape[1] :]
    part = rotated(part, table[inside].unsqueeze(-2), is_neox).where((inside == positions)[..., None, None], part)
    return torch.cat([part, rest], -1)


def _store(cache: Tensor, heads: Tensor, slots: Tensor) -> None:
    pages, page_size = cache.shape[:2]
    if not cache.numel() or not slots.numel():
        return
    slots, heads = slots.flatten(), heads.reshape(-1, *cache.shape[2:])
    inside = slots.long().clamp(0, pages * page_size - 1)
    live, page, offset = inside == slots, inside // page_size, inside % page_size
    # Selecting the live tokens would make the host wait. Instead, padding repeats the write of one live token, if any.
    tokens = torch.arange(len(slots), device=slots.device).where(live, live.byte().argmax())
    cache[page[tokens], offset[tokens]] = heads.where(live[:, None, None], cache[page, offset])[tokens]


def rope_and_cache(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    table: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    *,
    eps: float = 1e-6,
    is_neox: bool = True,
) -> None:
    query, key, value = (_as_heads(each, positions, key_cache.shape[-1]) for each in (query, key, value))
    query.copy_(_updated(query, q_norm, positions, table, eps, is_neox))
    key.copy_(_updated(key, k_norm, positions, table, eps, is_neox))
    _store(key_cache, key, slots)
    _store(value_cache, value, slots)


def _inputs(key: Key, generator: torch.Generator, *, padded: bool = True) -> Inputs:
    """Slices of a fused QKV projection, and caches that are the halves of one buffer. Servers pad at a batch's end."""
    tokens, q_heads, kv_heads, head_size, page_size, rotary_dim = (size for _, size in key.dims)

    def distinct(below: int, option: str) -> Tensor:
        numbers = torch.randperm(below, generator=generator, device=generator.device)[:tokens]
        return numbers.to(getattr(torch, dict(key.options).get(option, "int64")))

    widths = [heads * head_size for heads in (q_heads, kv_heads, kv_heads)]
    qkv = normal((tokens, sum(widths)), key.dtype, generator, std=2).split(widths, 1)
    rows, pages = 2 * tokens + 1, tokens // page_size + 2
    caches = normal((pages, page_size, kv_heads, 2 * head_size), key.dtype, generator).chunk(2, -1)
    positions, slots = distinct(rows, "position_dtype"), distinct(pages * page_size, "slot_dtype")
    if padded and tokens > 1:
        slots[-1] = -1
    norms = [normal((head_size,), key.dtype, generator, std=0.25).add_(1) for _ in range(2)]
    return positions, *qkv, random_table(key, rows, rotary_dim, generator), *caches, slots, *norms


REFERENCES = {"rope_and_cache": Reference(rope_and_cache, _inputs, scalars=lambda key: [{}, {"eps": 0.5}])}
