"""A plain decoder's decode step, run in place of vLLM's compiled graph.

vLLM captures it in its full CUDA graphs, so being Python costs nothing there. No compiler puts a kernel of its own
between ours, which would break their PDL chain. And the compiled graph, which still serves prompts, is vLLM's own.
"""

from typing import Any, NamedTuple

import torch
from vllm import envs
from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.attention.attention import Attention, unified_attention_with_output

from kernelforge.integrations.vllm import attention, products
from kernelforge.integrations.vllm.features import against_step
from kernelforge.integrations.vllm.plan import LeftToVllm, Plan, Rows, most_product_rows, words
from kernelforge.integrations.vllm.structure import Block, Decoder, read_decoder

_KIND = "norms, products and RoPE"


def _project(layer: Any, x: torch.Tensor) -> torch.Tensor:
    result: torch.Tensor = layer(x)[0] if layer.return_bias else layer(x)
    return result


def _heads(layer: Any, qkv: torch.Tensor) -> tuple[torch.Tensor, ...]:
    by_head = qkv.view(qkv.shape[0], -1, layer.head_size)
    return by_head.split_with_sizes([layer.num_heads, layer.num_kv_heads, layer.num_kv_heads], dim=1)


def _rope_arguments(block: Block, positions: torch.Tensor, qkv: torch.Tensor, slots: torch.Tensor) -> list[Any]:
    caches = attention.keys_and_values(block.attention.kv_cache)
    norms = [None if norm is None else norm.weight for norm in (block.q_norm, block.k_norm)]
    return [positions, *_heads(block.attention, qkv), block.rope.cos_sin_cache, *caches, slots, *norms]


def _rope_keywords(block: Block) -> dict[str, Any]:
    eps = {} if block.q_norm is None else {"eps": block.q_norm.variance_epsilon}
    return {"is_neox": bool(block.rope.is_neox_style), **eps}


class Step:
    def __init__(self, plan: Plan, decoder: Decoder, rows: Rows, gated_rows: list[Rows]) -> None:
        self._decoder, self._rows, self._gated_rows = decoder, rows, gated_rows
        self._rms_norm, self._add_norm = plan.counted("rms_norm"), plan.counted("fused_add_rms_norm")
        self._gated_linear, self._silu_and_mul = plan.counted("gated_linear"), plan.counted("silu_and_mul")
        self._rope_and_cache = plan.counted("rope_and_cache")

    def takes(
        self,
        input_ids: torch.Tensor | None = None,
        positions: torch.Tensor | None = None,
        intermediate_tensors: object = None,
        inputs_embeds: object = None,
        *others: object,
        **named: object,
    ) -> bool:
        """Given the backbone's arguments, whether this is a decode batch that the release covers."""
        if input_ids is None or positions is None or positions.shape != input_ids.shape or input_ids.dim() != 1:
            return False
        if (rows := input_ids.shape[0]) not in self._rows or not is_forward_context_available():
            return False
        if intermediate_tensors is not None or inputs_embeds is not None or others or named:
            return False
        context = get_forward_context()
        if context.cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE or not isinstance(context.attn_metadata, dict):
            return False
        name = self._decoder.blocks[0].attention.layer_name
        slots = context.slot_mapping.get(name)
        return attention.decode_rows(context.attn_metadata[name]) == rows and slots is not None and len(slots) == rows

    def run(self, input_ids: torch.Tensor, positions: torch.Tensor, *_: None, **__: None) -> torch.Tensor:
        embedding, norm, blocks = self._decoder
        slots = get_forward_context().slot_mapping
        residual = embedding(input_ids)
        x: torch.Tensor = self._rms_norm(residual, norm.weight, eps=norm.variance_epsilon)
        for block, gated_rows in zip(blocks, self._gated_rows, strict=True):
            x = self._attend(block, positions, x, slots[block.attention.layer_name])
            self._add_norm(x, residual, block.mlp_norm.weight, eps=block.mlp_norm.variance_epsilon)
            if x.shape[0] in gated_rows:
                x = self._gated_linear(x, block.gate_up.weight.data)
            else:
                x = self._silu_and_mul(_project(block.gate_up, x))
            x = _project(block.down, x)
            self._add_norm(x, residual, block.next_norm.weight, eps=block.next_norm.variance_epsilon)
        return x

    def _attend(self, block: Block, positions: torch.Tensor, x: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        arguments = _rope_arguments(block, positions, _project(block.qkv, x), slots)
        self._rope_and_cache(*arguments, **_rope_keywords(block))
        query, key, value = arguments[1:4]
        output = query.new_empty(query.shape)
        # Through vLLM, so that a KV connector sees the layer, and FlashAttention serves what the release lacks.
        unified_attention_with_output(query, key, value, output, block.attention.layer_name)
        return _project(block.output, output.flatten(1))


def check(config: Any, decoder: Decoder) -> None:
    """Raises LeftToVllm if a layer has a setting that the step does not follow."""
    for block in decoder.blocks:
        if reason := attention.reason_to_leave(config, block.attention):
            raise LeftToVllm(f"attention is left, since {reason}")
        for layer in (block.qkv, block.output, block.gate_up, block.down):
            if reason := products.reason_to_leave(layer):
                raise LeftToVllm(f"a product is left, since {reason}")
            if layer.skip_bias_add or getattr(layer, "gather_output", False):
                raise LeftToVllm("a product returns its bias, or gathers its output")
        for norm in (decoder.first_norm, block.q_norm, block.k_norm, block.mlp_norm, block.next_norm):
            if norm is not None and (not norm.has_weight or norm.variance_size_override is not None):
                raise LeftToVllm("a norm has no weight, or is over part of a row")


class _Need(NamedTuple):
    """One call of the step, and the batch sizes at which the release has a kernel for it."""

    kind: str
    op: str
    shape: str
    served: Rows
    most: int | None = None


def _norm_need(plan: Plan, op: str, norm: Any, dtype: torch.dtype) -> _Need:
    weight, activations = norm.weight.data, 1 if op == "rms_norm" else 2

    def arguments(rows: int) -> list[torch.Tensor]:
        return [*(weight.new_empty((rows, len(weight)), dtype=dtype) for _ in range(activations)), weight]

    kind = "first norm" if op == "rms_norm" else "add and norm"
    return _Need(kind, op, words(dtype, cols=len(weight)), plan.served(op, arguments))


def _rope_need(plan: Plan, block: Block) -> _Need:
    weight = block.qkv.weight.data

    def arguments(rows: int) -> list[Any]:
        positions, slots = (weight.new_empty(rows, dtype=torch.int64) for _ in range(2))
        return _rope_arguments(block, positions, weight.new_empty((rows, len(weight))), slots)

    shape = f"{attention.shape_of(block.attention)} rotary_dim={block.rope.rotary_dim}"
    served = plan.served("rope_and_cache", arguments, **_rope_keywords(block))
    return _Need("RoPE and cache write", "rope_and_cache", shape, served)


def _gate_needs(plan: Plan, layer: Any) -> tuple[_Need, _Need]:
    """Either serves: the product with its activation, or the activation after vLLM's product."""
    weight = layer.weight.data
    n, k = weight.shape[0] // 2, weight.shape[1]
    most, shape = most_product_rows(weight), f"n={n} k={k}"
    fused = plan.served("gated_linear", lambda rows: [weight.new_empty((rows, k)), weight], most)
    if layer.bias is not None:
        fused, shape = frozenset(), f"{shape} with a bias"
    alone = plan.served("silu_and_mul", lambda rows: [weight.new_empty((rows, 2 * n))])
    return (
        _Need("gate and up product", "gated_linear", f"{words(weight.dtype)} {shape}", fused, most),
        _Need("activation", "silu_and_mul", words(weight.dtype, cols=n), alone | fused),
    )


def find_backbone(model: torch.nn.Module) -> torch.nn.Module:
    """vLLM compiles this module once for all batches, so its forward cannot depend on the batch either."""
    if type(model).__module__.startswith("vllm.model_executor.models.transformers"):
        raise LeftToVllm("vLLM runs this model through its Transformers backend")
    compiled = [module for module in model.modules() if isinstance(module, TorchCompileWithNoGuardsWrapper)]
    found: list[torch.nn.Module] = [each for each in compiled if any(isinstance(m, Attention) for m in each.modules())]
    if len(found) != 1:
        raise LeftToVllm(f"the model has {len(found)} modules with attention that vLLM can compile, not one")
    return found[0]


def _divert(plan: Plan, backbone: torch.nn.Module, step: Step) -> None:
    own = type(backbone)

    def call(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and step.takes(*args, **kwargs):
            return step.run(*args, **kwargs)
        return own.__call__(module, *args, **kwargs)

    # Python looks `__call__` up in the class, and another engine in this process may have the same one.
    plan.replace(backbone, "__class__", type(own.__name__, (own,), {"__call__": call, "__module__": own.__module__}))


def take_step(plan: Plan, worker: Any) -> None:
    config = worker.vllm_config
    dtype = config.model_config.dtype
    try:
        if reason := against_step(config, breakable_graphs=envs.VLLM_USE_BREAKABLE_CUDAGRAPH):
            raise LeftToVllm(reason)
        backbone = find_backbone(worker.get_model())
        decoder = read_decoder(backbone, dtype)
        check(config, decoder)
    except LeftToVllm as reason:
        plan.note_left(_KIND, reason)
        return

    needs, gates = [_norm_need(plan, "rms_norm", decoder.first_norm, dtype)], []
    for block in decoder.blocks:
        needs += [_norm_need(plan, "fused_add_rms_norm", norm, dtype) for norm in (block.mlp_norm, block.next_norm)]
        needs.append(_rope_need(plan, block))
        gates.append(_gate_needs(plan, block.gate_up))
    # Uncompiled, vLLM's own norms, RoPE and activation are many small kernels. So the step needs all of ours.
    rows = plan.batches.intersection(*(need.served for need in needs), *(either.served for _, either in gates))

    for need in needs:
        plan.note(need.kind, need.op, need.shape, need.served, rows)
    for fused, either in gates:
        plan.note(fused.kind, fused.op, fused.shape, fused.served, rows, most=fused.most)
        plan.note(either.kind, either.op, either.shape, either.served, rows, besides=fused.served)
    if not rows:
        plan.note_left("other products", "the decode step is vLLM's")
        return
    for block in decoder.blocks:
        for kind, layer in (("QKV product", block.qkv), ("output product", block.output), ("down product", block.down)):
            products.take_product(plan, kind, layer, rows)
    _divert(plan, backbone, Step(plan, decoder, rows, [fused.served for fused, _ in gates]))
