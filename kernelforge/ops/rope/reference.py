import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernelforge.ops.peers import flashinfer_module, vllm_module
from kernelforge.plugin import Key
from kernelforge.plugin.reference import Inputs, Peer, Reference, compiled_peer, normal


def rotated(x: Tensor, rows: Tensor, is_neox: bool) -> Tensor:
    """`rows` are those of a table, and broadcast against x."""
    wide, half = torch.promote_types(x.dtype, torch.float32), x.shape[-1] // 2
    cos, sin = rows[..., :half].to(wide), rows[..., half:].to(wide)
    u, v = (part.to(wide) for part in ((x[..., :half], x[..., half:]) if is_neox else (x[..., ::2], x[..., 1::2])))
    pair = (u * cos - v * sin).to(x.dtype), (v * cos + u * sin).to(x.dtype)
    return torch.cat(pair, -1) if is_neox else torch.stack(pair, -1).flatten(-2)


def rope(x: Tensor, table: Tensor, *, is_neox: bool = True, out: Tensor | None = None) -> Tensor:
    y = rotated(x, table[: len(x)] if x.dim() == 2 else table[: x.shape[1], None], is_neox)
    return y if out is None else out.copy_(y)


def _rotary_part(tensor: Tensor, positions: Tensor, head_size: int, table: Tensor) -> Tensor:
    is_flat = tensor.dim() == positions.dim() + 1
    heads = tensor.unflatten(-1, (tensor.shape[-1] // head_size, head_size)) if is_flat else tensor
    return heads[..., : table.shape[1]]


def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> None:
    if not len(cos_sin_cache):
        return
    inside = positions.clamp(0, len(cos_sin_cache) - 1)
    rows, is_live = cos_sin_cache[inside].unsqueeze(-2), (inside == positions)[..., None, None]
    for tensor in (query,) if key is None else (query, key):
        part = _rotary_part(tensor, positions, head_size, cos_sin_cache)
        part.copy_(rotated(part, rows, is_neox).where(is_live, part))


def _into_new_tensors(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> list[Tensor]:
    """What a compiled model does. It needs no copy back, which makes it the faster peer."""
    rows = cos_sin_cache[positions, None]
    return [rotated(_rotary_part(each, positions, head_size, cos_sin_cache), rows, is_neox) for each in (query, key)]


def random_table(key: Key, rows: int, rotary_dim: int, generator: torch.Generator) -> Tensor:
    """Angles at random, since those of a real table are too near 0 in its last columns to show a wrong one."""
    angles = torch.rand(rows, rotary_dim // 2, generator=generator, device=generator.device) * (2 * torch.pi)
    dtype = getattr(torch, dict(key.options).get("table_dtype", key.dtype))
    return torch.cat([angles.cos(), angles.sin()], 1).to(dtype)


def _rope_inputs(key: Key, generator: torch.Generator) -> Inputs:
    seq_len, head_dim, batch, heads = (size for _, size in key.dims)
    shape = (seq_len, head_dim) if batch == heads == 1 else (batch, seq_len, heads, head_dim)
    return normal(shape, key.dtype, generator), random_table(key, seq_len, head_dim, generator)


def _rotary_embedding_inputs(key: Key, generator: torch.Generator) -> Inputs:
    """query and key are slices of the output of a fused QKV projection."""
    tokens, q_heads, kv_heads, head_size, rotary_dim = (size for _, size in key.dims)
    widths = [heads * head_size for heads in (q_heads, kv_heads, kv_heads)]
    q, k, _ = normal((tokens, sum(widths)), key.dtype, generator).split(widths, 1)
    rows = 2 * tokens + 1
    positions = torch.randperm(rows, generator=generator, device=generator.device)[:tokens]
    position_dtype = getattr(torch, dict(key.options).get("position_dtype", "int64"))
    return positions.to(position_dtype), q, k, random_table(key, rows, rotary_dim, generator)


def _positions_in_order(shape: torch.Size, device: torch.device) -> Tensor:
    """Those of the tokens of rope's x."""
    batch, seq_len = (1, shape[0]) if len(shape) == 2 else shape[:2]
    return torch.arange(seq_len, device=device).repeat(batch)


def _vllm_rotary_embedding() -> Callable[..., None]:
    rotate: Callable[..., None] = vllm_module("vllm._custom_ops").rotary_embedding
    return rotate


def _vllm_rope() -> Callable[..., None]:
    rotate, positions_of = _vllm_rotary_embedding(), functools.cache(_positions_in_order)

    def in_place(x: Tensor, table: Tensor, *, is_neox: bool) -> None:
        positions = positions_of(x.shape, x.device)
        rotate(positions, x.view(len(positions), -1), None, x.shape[-1], table, is_neox)

    return in_place


def flashinfer_rotary_embedding(name: str = "apply_rope_with_cos_sin_cache_inplace") -> Callable[..., Any]:
    """It takes only float32 tables. Each is converted at its first call, which is not timed."""
    rotate, in_float32 = getattr(flashinfer_module(), name), functools.cache(Tensor.float)
    return lambda positions, query, key, head_size, table, is_neox: rotate(
        positions, query, key, head_size, in_float32(table), is_neox
    )


def _flashinfer_rope() -> Callable[..., Any]:
    rotate = flashinfer_rotary_embedding("apply_rope_with_cos_sin_cache")
    positions_of = functools.cache(_positions_in_order)

    def in_two_parts(x: Tensor, table: Tensor, *, is_neox: bool) -> Any:
        """It needs a key, so the last head is passed as one."""
        positions, head_size = positions_of(x.shape, x.device), x.shape[-1]
        tokens = x.view(len(positions), -1)
        return rotate(positions, tokens[:, :-head_size], tokens[:, -head_size:], head_size, table, is_neox)

    return in_two_parts


def suits_flashinfer(key: Key, inputs: Inputs) -> bool:
    if key.op == "rope":
        head_size = rotary_dim = key.size("head_dim")
    else:
        head_size, rotary_dim = key.size("head_size"), key.size("rotary_dim")
    has_key = key.op != "rope" or key.size("heads") > 1
    return has_key and key.dtype != "float32" and head_size in (64, 128, 256, 512) and rotary_dim % 32 == 0


REFERENCES = {
    "rope": Reference(
        rope,
        _rope_inputs,
        peers=(
            compiled_peer(rope),
            Peer("vLLM, in place", "vllm", _vllm_rope),
            Peer("FlashInfer", "flashinfer", _flashinfer_rope, suits_flashinfer),
        ),
    ),
    "rotary_embedding": Reference(
        rotary_embedding,
        _rotary_embedding_inputs,
        peers=(
            compiled_peer(rotary_embedding),
            compiled_peer(_into_new_tensors, "torch.compile, not in place"),
            Peer("vLLM", "vllm", _vllm_rotary_embedding),
            Peer("FlashInfer", "flashinfer", flashinfer_rotary_embedding, suits_flashinfer),
        ),
    ),
}
