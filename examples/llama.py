"""Run a Llama model of `transformers` with its RoPE, gated activation, norms and products served by kernelforge.

    hf download HuggingFaceTB/SmolLM2-135M-Instruct --local-dir smol --include '*.json' --include '*.safetensors'
    kernelforge suggest --model smol --engine transformers --dtype float32 --max-tokens 2048 > smol.yaml
    kernelforge build smol.yaml
    python examples/llama.py smol "What is a GPU kernel?"

In your own program, call `patch(model, kernelforge.load())` once the model is on its device. That replaces RoPE and
the activation, for which a spec needs no `--engine`. `patch_norms` and `patch_products` may follow it.
"""

import argparse
import sys
import types
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.llama import modeling_llama

import kernelforge

stock_rotation = modeling_llama.apply_rotary_pos_emb
#: The products are built for the few rows of a decode step. Those of a long prompt stay with torch.
MOST_ROWS = 64


class GatedMLP(nn.Module):
    """The gate and up projections become one product, whose two halves `silu_and_mul` takes."""

    def __init__(self, stock: Any, kernels: kernelforge.Kernels) -> None:
        super().__init__()
        gate, up = stock.gate_proj, stock.up_proj
        self.kernels, self.down_proj = kernels, stock.down_proj
        self.weight = nn.Parameter(torch.cat([gate.weight, up.weight]))
        self.bias = None if gate.bias is None else nn.Parameter(torch.cat([gate.bias, up.bias]))

    def forward(self, x: Tensor) -> Any:
        return self.down_proj(self.kernels.silu_and_mul(nn.functional.linear(x, self.weight, self.bias)))


class Rotary(nn.Module):
    """Where the stock module hands every layer cosines and sines, this hands it itself and the tokens' positions."""

    table: Tensor
    rows: Tensor

    def __init__(self, config: Any, kernels: kernelforge.Kernels, device: torch.device) -> None:
        super().__init__()
        self.kernels, self.head_size, length = kernels, config.head_dim, config.max_position_embeddings
        scaling = {"max_position_embeddings": length, **config.rope_parameters}
        if scaling["rope_type"] in ("dynamic", "longrope"):
            raise ValueError(f"{scaling['rope_type']} RoPE changes with the length of the text, and a table does not")
        table = kernelforge.rope_table(length, self.head_size, scaling=scaling, device=device)
        self.register_buffer("table", table, persistent=False)
        self.register_buffer("rows", torch.arange(length, device=device), persistent=False)

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple["Rotary", Tensor]:
        # The lookup fails for a position past the table, which the kernel would leave unrotated.
        return self, self.rows[position_ids.expand(x.shape[:2])].flatten()

    def rotate(self, query: Tensor, key: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """They are [batch, heads, length, head_size], as transposed views of the projections' outputs."""
        by_token = [each.transpose(1, 2).view(len(positions), -1, self.head_size) for each in (query, key)]
        self.kernels.rotary_embedding(positions, by_token[0], by_token[1], self.head_size, self.table, True)
        return query, key


def rotation(query: Tensor, key: Tensor, cos: Tensor | Rotary, sin: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Every Llama in the process calls this, so those that are not patched get the stock rotation."""
    if isinstance(cos, Rotary):
        return cos.rotate(query, key, sin)
    return stock_rotation(query, key, cos, sin, *args, **kwargs)


def patch(model: Any, kernels: kernelforge.Kernels) -> None:
    """Change a Llama model in place, for inference."""
    config, body = model.config, model.base_model
    if (config.model_type, config.hidden_act) != ("llama", "silu"):
        raise ValueError(f"this patches a llama with silu, not a {config.model_type} with {config.hidden_act}")
    body.rotary_emb = Rotary(config, kernels, model.device)
    for layer in body.layers:
        layer.mlp = GatedMLP(layer.mlp, kernels)
    model.requires_grad_(False)
    modeling_llama.apply_rotary_pos_emb = rotation


class Norm(nn.Module):
    def __init__(self, stock: Any, kernels: kernelforge.Kernels) -> None:
        super().__init__()
        self.kernels, self.weight, self.eps = kernels, stock.weight, stock.variance_epsilon

    def forward(self, x: Tensor) -> Any:
        return self.kernels.rms_norm(x, self.weight, eps=self.eps)

    def after_adding(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The norm of their sum, in the place of x, and the sum."""
        # The kernel writes the sum over the residual, which may be the caller's embeddings or a kept hidden state.
        total = residual.clone()
        self.kernels.fused_add_rms_norm(x, total, self.weight, eps=self.eps)
        return x, total


def layer_forward(layer: Any, hidden_states: Tensor, **for_attention: Any) -> Any:
    """The stock layer's steps, with the first residual connection inside the second norm."""
    attended, _ = layer.self_attn(hidden_states=layer.input_layernorm(hidden_states), **for_attention)
    normed, residual = layer.post_attention_layernorm.after_adding(attended, hidden_states)
    return residual + layer.mlp(normed)


def patch_norms(model: Any, kernels: kernelforge.Kernels) -> None:
    """Call this after `patch`."""
    body = model.base_model
    body.norm = Norm(body.norm, kernels)
    for layer in body.layers:
        layer.input_layernorm = Norm(layer.input_layernorm, kernels)
        layer.post_attention_layernorm = Norm(layer.post_attention_layernorm, kernels)
        layer.forward = types.MethodType(layer_forward, layer)


def has_few_rows(x: Tensor) -> bool:
    return x.numel() <= MOST_ROWS * x.shape[-1]


class Linear(nn.Module):
    def __init__(self, stock: nn.Linear, kernels: kernelforge.Kernels) -> None:
        super().__init__()
        self.kernels, self.weight, self.bias = kernels, stock.weight, stock.bias

    def forward(self, x: Tensor) -> Any:
        if has_few_rows(x):
            return self.kernels.linear(x, self.weight, self.bias)
        return nn.functional.linear(x, self.weight, self.bias)


class FusedMLP(nn.Module):
    """`gated_linear` is the joined product and the activation in one kernel."""

    def __init__(self, joined: GatedMLP, kernels: kernelforge.Kernels) -> None:
        super().__init__()
        self.kernels, self.joined = kernels, joined

    def forward(self, x: Tensor) -> Any:
        if has_few_rows(x):
            return self.joined.down_proj(self.kernels.gated_linear(x, self.joined.weight))
        return self.joined(x)


def patch_products(model: Any, kernels: kernelforge.Kernels) -> None:
    """Call this after `patch`. On a GPU, the model must be in float16 or bfloat16."""
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Linear):
                setattr(parent, name, Linear(child, kernels))
    # `gated_linear` takes no bias, so an MLP that has one keeps torch's product.
    if not model.config.mlp_bias:
        for layer in model.base_model.layers:
            layer.mlp = FusedMLP(layer.mlp, kernels)


def main() -> None:
    parser = argparse.ArgumentParser(description="Answer a prompt before and after patching, and compare.")
    parser.add_argument("model", help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("prompt")
    parser.add_argument("--cache", help="the kernelforge cache")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()

    kernels = kernelforge.load(arguments.cache, on_miss="fallback")
    kernels.preload(arguments.device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(arguments.device)
    chat = [{"role": "user", "content": arguments.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(arguments.device)

    def answer() -> Any:
        return model.generate(**prompt, max_new_tokens=32, do_sample=False)[0, prompt["input_ids"].shape[1] :]

    before = answer()
    patch(model, kernels)
    patch_norms(model, kernels)
    # Tokens are compared in float32, which the products take only on a CPU.
    if model.device.type == "cpu":
        patch_products(model, kernels)
    after = answer()
    print(tokenizer.decode(after, skip_special_tokens=True))
    if not torch.equal(before, after):
        sys.exit(f"The stock model answers otherwise: {tokenizer.decode(before, skip_special_tokens=True)}")
    print(f"The same {len(after)} tokens as the stock model, with {sum(kernels.misses().values())} misses.")


if __name__ == "__main__":
    main()
