"""Run a Llama model of `transformers` with its RoPE and its gated activation served by kernelforge.

    hf download HuggingFaceTB/SmolLM2-135M-Instruct --local-dir smol --include '*.json' --include '*.safetensors'
    kernelforge suggest --model smol --dtype float32 --max-tokens 2048 > smol.yaml
    kernelforge build smol.yaml
    python examples/llama.py smol "What is a GPU kernel?"

In your own program, call `patch(model, kernelforge.load())` once the model is on its device.
"""

import argparse
import sys
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.llama import modeling_llama

import kernelforge

stock_rotation = modeling_llama.apply_rotary_pos_emb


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
    after = answer()
    print(tokenizer.decode(after, skip_special_tokens=True))
    if not torch.equal(before, after):
        sys.exit(f"The stock model answers otherwise: {tokenizer.decode(before, skip_special_tokens=True)}")
    print(f"The same {len(after)} tokens as the stock model, with {sum(kernels.misses().values())} misses.")


if __name__ == "__main__":
    main()
