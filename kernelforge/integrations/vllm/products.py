"""`linear` in cuBLAS's place, inside vLLM's own layers. Those still do the sharding and the collectives."""

from typing import Any

import torch
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod, VocabParallelEmbedding

from kernelforge.integrations.vllm.plan import Need, Plan, Rows, most_product_rows, words


def reason_to_leave(layer: Any) -> str | None:
    method = layer.quant_method
    if type(method) not in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod):
        return f"its weights are quantised, or otherwise held by {type(method).__name__}"
    return "other code has replaced its product" if "apply" in vars(method) else None


def project(layer: Any, x: torch.Tensor) -> torch.Tensor:
    result: torch.Tensor = layer(x)[0] if layer.return_bias else layer(x)
    return result


def take_product(plan: Plan, kind: str, layer: Any, reached: Rows | None = None) -> None:
    weight, own_bias = layer.weight.data, getattr(layer, "bias", None)
    (n, k), most = weight.shape, most_product_rows(weight)
    served = plan.served("linear", lambda rows: [weight.new_empty((rows, k)), weight, own_bias], most)
    plan.note(Need(kind, "linear", words(weight.dtype, n=n, k=k), served, most), reached)
    owner, dtype, cublas, linear = layer, weight.dtype, layer.quant_method.apply, plan.counted("linear")

    def apply(layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        # vLLM's compiled graph must not depend on the plug-in, or its caches would hold one for the other.
        if torch.compiler.is_compiling():
            return cublas(layer, x, bias)
        if layer is owner and x.dim() == 2 and x.shape[0] in served and x.dtype == dtype and x.is_contiguous():
            return linear(x, layer.weight.data, bias)
        return cublas(layer, x, bias)

    if served:
        plan.replace(layer.quant_method, "apply", apply)


def take_heads(plan: Plan, worker: Any) -> None:
    """vLLM computes the logits outside its graphs, so this serves any model."""
    model_config = worker.vllm_config.model_config
    named = worker.get_model().named_modules(remove_duplicate=False)
    # A head with tied weights may be the embedding itself, so its class does not tell.
    heads = {
        head: None for name, head in named if name.endswith("lm_head") and isinstance(head, VocabParallelEmbedding)
    }
    for head in heads:
        if model_config.head_dtype != model_config.dtype:
            plan.note_left("LM head", f"its dtype is {model_config.head_dtype}")
        elif reason := reason_to_leave(head):
            plan.note_left("LM head", reason)
        else:
            take_product(plan, "LM head", head)
    if not heads:
        plan.note_left("LM head", "this worker has no layer named lm_head")
