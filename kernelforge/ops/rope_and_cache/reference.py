import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernelforge.frontend.loader import known_ops
from kernelforge.ops.norm.reference import normalised
from kernelforge.ops.peers import flashinfer_module, vllm_module
from kernelforge.ops.rope.reference import flashinfer_rotary_embedding, random_table, rotated, suits_flashinfer
from kernelforge.plugin import Key
from kernelforge.plugin.reference import Inputs, Peer, Reference, Workload, normal
from kernelforge.signature import ITEM_BYTES


def _as_heads(tensor: Tensor, positions: Tensor, head_size: int) -> Tensor:
    is_flat = tensor.dim() == positions.dim() + 1
    return tensor.unflatten(-1, (tensor.shape[-1] // head_size, head_size)) if is_flat else tensor


def _updated(
    heads: Tensor, norm: Tensor | None, positions: Tensor, table: Tensor, eps: float, offset: float, is_neox: bool
) -> Tensor:
    """The heads after their norm and their rotation, before they are rounded."""
    result = heads if norm is None else normalised(heads, norm, eps, offset)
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
    offset: float = 0.0,
    is_neox: bool = True,
) -> None:
    query, key, value = (_as_heads(each, positions, key_cache.shape[-1]) for each in (query, key, value))
    query.copy_(_updated(query, q_norm, positions, table, eps, offset, is_neox))
    key.copy_(_updated(key, k_norm, positions, table, eps, offset, is_neox))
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


def _with_norms(key: Key, generator: torch.Generator) -> Workload:
    sets = (_inputs(key, generator, padded=False) for _ in itertools.count())
    return Workload(known_ops()[key.op].bytes_moved(key), sets)


def _without_norms(key: Key, generator: torch.Generator) -> Workload:
    """The lanes past rotary_dim are then neither read from the query, nor written to the query or the key."""
    tokens, q_heads, kv_heads, head_size, _, rotary_dim = (size for _, size in key.dims)
    skipped = 2 * head_size + tokens * (2 * q_heads + kv_heads) * (head_size - rotary_dim)
    bytes_moved, with_norms = _with_norms(key, generator)
    no_norms: Any = None, None
    return Workload(bytes_moved - skipped * ITEM_BYTES[key.dtype], (each[:-2] + no_norms for each in with_norms))


#: Takes query or key as [tokens, heads, head_size], the weight and eps, and returns the norm in a new tensor.
Norm = Callable[[Tensor, Tensor, float], Tensor]


def _composed(norm: Norm, rotate: Callable[..., None], store: Callable[..., None]) -> Callable[..., Any]:
    """The op as an engine runs it, in up to four kernels. `rotate` has the parameters of rotary_embedding.

    Like the other peers, it has no offset, which is 0 in the call that is timed.
    """

    def in_steps(*inputs: Any, eps: float, offset: float, is_neox: bool) -> tuple[Tensor, Tensor]:
        positions, query, key, value, table, key_cache, value_cache, slots, q_norm, k_norm = inputs
        head_size = key_cache.shape[-1]
        query, key, value = (_as_heads(each, positions, head_size) for each in (query, key, value))
        if q_norm is not None:
            query, key = norm(query, q_norm, eps), norm(key, k_norm, eps)
        rotate(positions, query.flatten(1), key.flatten(1), head_size, table, is_neox)
        store(key, value, key_cache, value_cache, slots)
        return query, key

    return in_steps


def _vllm_store() -> Callable[..., None]:
    kernels, one_on = vllm_module("vllm._custom_ops"), functools.cache(lambda device: torch.ones((), device=device))

    def store(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> None:
        scale = one_on(key.device)
        kernels.reshape_and_cache_flash(key, value, key_cache, value_cache, slots, "auto", scale, scale)

    return store


def _vllm() -> Callable[..., Any]:
    kernels = vllm_module("vllm._custom_ops")

    def norm(heads: Tensor, weight: Tensor, eps: float) -> Tensor:
        result = heads.new_empty(heads.shape)
        kernels.rms_norm(result, heads, weight, eps)
        return result

    return _composed(norm, kernels.rotary_embedding, _vllm_store())


def _vllm_with_fused_norms() -> Callable[..., None]:
    kernels, store = vllm_module("vllm._custom_ops"), _vllm_store()

    def in_two_steps(*inputs: Tensor, eps: float, offset: float, is_neox: bool) -> None:
        positions, query, key, value, table, key_cache, value_cache, slots, q_norm, k_norm = inputs
        kv_heads, head_size = key_cache.shape[2:]
        width = query.shape[1] + key.shape[1] + value.shape[1]
        qkv, heads = (
            query.as_strided((len(query), width), (width, 1)),
            (query.shape[1] // head_size, kv_heads, kv_heads),
        )
        kernels.fused_qk_norm_rope(qkv, *heads, head_size, eps, q_norm, k_norm, table, is_neox, positions)
        store(*(_as_heads(each, positions, head_size) for each in (key, value)), key_cache, value_cache, slots)

    return in_two_steps


def _suits_fused_norms(key: Key, inputs: Inputs) -> bool:
    return inputs[-1] is not None and key.dtype != "float32" and key.size("head_size") in (64, 128, 256)


def _flashinfer() -> Callable[..., Any]:
    kernels = flashinfer_module()

    @functools.cache
    def as_one_sequence(slots: Tensor, pages: int, page_size: int) -> list[Tensor]:
        """It stores by sequence and position. In one sequence that has every page in order, a position is a slot."""
        positions = slots.int()
        page_table = [list(range(pages)), [0, pages], [page_size]]
        return [torch.zeros_like(positions), positions, *map(positions.new_tensor, page_table)]

    def store(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> None:
        sequences, positions, *page_table = as_one_sequence(slots, *key_cache.shape[:2])
        kernels.append_paged_kv_cache(key, value, sequences, positions, (key_cache, value_cache), *page_table)

    def norm(heads: Tensor, weight: Tensor, eps: float) -> Tensor:
        result: Tensor = kernels.rmsnorm(heads, weight, eps, out=heads.new_empty(heads.shape))
        return result

    return _composed(norm, flashinfer_rotary_embedding(), store)


def _into_new_tensors(
    positions: Tensor,
    qkv: Tensor,
    table: Tensor,
    caches: Tensor,
    slots: Tensor,
    norms: tuple[Tensor | None, Tensor | None],
    eps: float,
    is_neox: bool,
) -> list[Tensor]:
    """What a compiled model does. `qkv` is [tokens, heads, head_size], and `caches` has a row for each slot."""
    kv_heads, rotary_dim = caches.shape[1], table.shape[1]
    *query_and_key, value = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    results = []
    for heads, norm in zip(query_and_key, norms, strict=True):
        whole = heads if norm is None else normalised(heads, norm, eps)
        part = rotated(whole[..., :rotary_dim], table[positions, None], is_neox)
        results.append(torch.cat([part, whole[..., rotary_dim:]], -1).to(qkv.dtype))
    caches[slots] = torch.cat([results[1], value], -1)
    return results


def _compiled() -> Callable[..., list[Tensor]]:
    """It is given the buffers that the inputs are views of, since it would copy a written one that has several."""
    compiled = torch.compile(_into_new_tensors, dynamic=False, fullgraph=True)

    def on_buffers(*inputs: Any, eps: float, offset: float, is_neox: bool) -> list[Tensor]:
        positions, query, _, _, table, key_cache, _, slots, q_norm, k_norm = inputs
        kv_heads, head_size = key_cache.shape[2:]
        qkv, caches = query._base.view(len(query), -1, head_size), key_cache._base.view(-1, kv_heads, 2 * head_size)
        return compiled(positions, qkv, table, caches, slots, (q_norm, k_norm), eps, is_neox)

    return on_buffers


REFERENCES = {
    "rope_and_cache": Reference(
        rope_and_cache,
        _inputs,
        peers=(
            Peer("torch.compile, not in place", "triton", _compiled),
            Peer("vLLM", "vllm", _vllm),
            Peer("vLLM, fused norms", "vllm", _vllm_with_fused_norms, _suits_fused_norms),
            Peer("FlashInfer", "flashinfer", _flashinfer, suits_flashinfer),
        ),
        workloads={"plain": _without_norms, "normed": _with_norms},
        scalars=lambda key: [{}, {"eps": 0.5, "offset": 1.0}],
    )
}
