"""A decode step of Llama-3-8B's layers with random weights, before and after `patch` of examples/llama.py.

Usage: python -m benchmarks.llama_step

The patch replaces RoPE and the activation. It also joins the gate and up projections, so a third model does only that,
to show what the kernels add.
"""

import copy
import functools
import time
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor

import kernelforge
from benchmarks.common import build, run_kernelforge, scratch
from examples import llama
from kernelforge.tuner.race import medians

BATCHES, CONTEXT, STEPS, ROUNDS = (1, 32), 512, 5, 15
CONFIG = transformers.LlamaConfig(
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
    rope_parameters={"rope_type": "default", "rope_theta": 500000.0},
    vocab_size=8,
    dtype="bfloat16",
)


class FullCache:
    """Keys and values of a fixed length. Each step writes the last position, so a graph can replay it."""

    def __init__(self, batch: int, like: Tensor) -> None:
        shape = CONFIG.num_hidden_layers, 2, batch, CONFIG.num_key_value_heads, CONTEXT, CONFIG.head_dim
        self.layers = [tuple(layer) for layer in like.new_empty(shape).normal_()]

    def update(self, key: Tensor, value: Tensor, layer: int, *_: object, **__: object) -> tuple[Tensor, ...]:
        for held, new in zip(self.layers[layer], (key, value), strict=True):
            held[:, :, -1:] = new
        return self.layers[layer]

    def widened(self) -> "FullCache":
        wide = copy.copy(self)
        wide.layers = [tuple(held.float() for held in layer) for layer in self.layers]
        return wide


def step(model: Any, x: Tensor, positions: Tensor, cache: FullCache) -> Tensor:
    rotation = model.rotary_emb(x, positions)
    for layer in model.layers:
        # The cache's keyword has changed between versions of transformers, but not its place.
        x = layer(x, None, positions, cache, position_embeddings=rotation)
    return x


def first_layer(model: Any) -> torch.nn.Module:
    return copy.deepcopy(torch.nn.ModuleDict({"rotary_emb": model.rotary_emb, "layers": model.layers[:1]}))


def captured(call: Callable[[], Tensor]) -> Callable[[], Tensor]:
    graph = torch.cuda.CUDAGraph()
    call()
    with torch.cuda.graph(graph):
        result = call()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def microseconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(STEPS):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / STEPS


def torch_silu_and_mul(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def models(device: str) -> dict[str, Any]:
    CONFIG.save_pretrained(folder := scratch())
    kernels = kernelforge.load(build(run_kernelforge("suggest", "--model", folder)))
    with torch.device(device):
        stock = transformers.AutoModel.from_config(CONFIG).eval()
    joined, patched = copy.deepcopy(stock), copy.deepcopy(stock)
    in_torch: Any = SimpleNamespace(silu_and_mul=torch_silu_and_mul)
    for layer in joined.layers:
        layer.mlp = llama.GatedMLP(layer.mlp, in_torch)
    llama.patch(patched, kernels)
    return {"stock": stock, "joined projections": joined, "kernelforge": patched}


@torch.no_grad()
def main() -> None:
    rivals = models("cuda")
    print(f"{CONFIG.num_hidden_layers} layers in bfloat16 on {torch.cuda.get_device_name()}, µs a layer")
    for batch in BATCHES:
        x = torch.randn(batch, 1, CONFIG.hidden_size, dtype=torch.bfloat16, device="cuda")
        positions, cache = torch.full((batch, 1), CONTEXT - 1, device="cuda"), FullCache(batch, x)
        eager = {name: functools.partial(step, model, x, positions, cache) for name, model in rivals.items()}
        exact = step(first_layer(rivals["stock"]).float(), x.float(), positions, cache.widened())
        for name, model in rivals.items():
            call = functools.partial(step, first_layer(model), x, positions, cache)
            errors = (f"{(each() - exact).norm() / exact.norm():.2e}" for each in (call, captured(call)))
            print(f"batch {batch:2} {name}: a layer's error against float32, eager and graph:", *errors)
        replays = {name: captured(call) for name, call in eager.items()}
        modes: dict[str, Mapping[str, Callable[[], object]]] = {"eager": eager, "graph": replays}
        for mode, calls in modes.items():
            times = medians({name: functools.partial(microseconds, call) for name, call in calls.items()}, ROUNDS)
            for name, each in times.items():
                per_layer = each / CONFIG.num_hidden_layers
                print(f"batch {batch:2} {mode} {name:20}{per_layer:7.1f}  {times['stock'] / each:.3f}x")


if __name__ == "__main__":
    main()
