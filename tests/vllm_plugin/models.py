"""Small models with seeded weights, and how far an engine's log-probabilities are from a float32 run of them."""

import functools
import json
import random
import re
from pathlib import Path

import torch

SPEC = Path(__file__).with_name("kernels.yaml")
_OPS = ("rms_norm", "fused_add_rms_norm", "linear", "gated_linear", "silu_and_mul", "rope_and_cache", "paged_attention")
COUNTERS = {"decode_batches", *_OPS}
#: Rounding to bfloat16 stays below this, and a wrong layer is far above it.
MOST_MEAN_ERROR = 0.03

_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "hidden_act": "silu",
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "vocab_size": 1024,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
_SCALING = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 128}
CONFIGS = {
    "llama": {**_LLAMA, "rope_scaling": {"rope_type": "llama3", **_SCALING}},
    "qwen3": {
        **_LLAMA,
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "tie_word_embeddings": True,
    },
    "mistral": {**_LLAMA, "architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": 24},
    # It has a Llama's layers, but scales what they add to the residual.
    "granite": {
        **_LLAMA,
        "architectures": ["GraniteForCausalLM"],
        "model_type": "granite",
        "residual_multiplier": 0.5,
        "attention_multiplier": 0.1,
    },
}


@functools.cache
def _in_float32(folder):
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder, local_files_only=True)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        # Activations keep a size near 1, and no norm's weight can stand in for another's.
        noise = torch.randn(weight.shape, generator=generator)
        weight.copy_((1 + 0.2 * noise if weight.dim() == 1 else noise * weight.shape[1] ** -0.5).bfloat16())
    return model


def save(name, folder):
    from safetensors.torch import save_file

    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    weights = {key: weight.bfloat16() for key, weight in _in_float32(folder).named_parameters()}
    save_file(weights, folder / "model.safetensors")
    return folder


def options(folder, *, eager=False, **compilation):
    """Prompts are read in chunks, and batches of 3, 5 and 7 are padded."""
    return {
        "model": str(folder),
        "enforce_eager": eager,
        "max_model_len": 1024,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 128,
        "enable_chunked_prefill": True,
        "enable_prefix_caching": True,
        "kv_cache_memory_bytes": 2**25,
        "gpu_memory_utilization": 0.02,
        "compilation_config": {**({} if eager else {"cudagraph_capture_sizes": [1, 2, 4, 6, 8, 32]}), **compilation},
    }


def generate(engine):
    """Two batches that shrink from 8 sequences to 1. The second's prompts begin as the first's do."""
    seeded = random.Random(0)
    first = [seeded.choices(range(1024), k=length) for length in (1, 5, 16, 31, 64, 100, 201, 530)]
    second = [prompt[: len(prompt) * 3 // 4] + seeded.choices(range(1024), k=7) for prompt in first]
    lengths = [14 + 2 * index for index in range(8)]
    return engine.call("generate", first, lengths) + engine.call("generate", second, lengths[::-1])


def errors(folder, sequences):
    """The absolute error of each log-probability that the engine gave, on the tokens that it chose itself."""
    found = []
    for sequence in sequences:
        logits = _in_float32(folder)(torch.tensor([sequence["prompt"] + sequence["tokens"][:-1]])).logits[0]
        expected = logits[len(sequence["prompt"]) - 1 :].log_softmax(-1)
        for row, given in zip(expected, sequence["logprobs"], strict=True):
            found += [abs(logprob - row[token].item()) for token, logprob in given]
    return torch.tensor(found)


def assert_as_near(folder, sequences, stock_sequences):
    ours, stock = errors(folder, sequences), errors(folder, stock_sequences)
    print(f"error: mean {ours.mean():.5f} (stock {stock.mean():.5f}), most {ours.max():.4f} (stock {stock.max():.4f})")
    # Were stock vLLM far off too, the comparison would say nothing.
    assert stock.mean() < MOST_MEAN_ERROR
    assert ours.mean() <= 1.15 * stock.mean()
    assert ours.max() <= 2 * stock.max()


def plugin_lines(engine):
    return re.findall(r"\] (kernelforge[: ].*)", engine.log())


def files_that_call_kernelforge(compile_cache):
    files = [path for path in compile_cache.rglob("*") if path.is_file()]
    assert any(path.name == "computation_graph.py" for path in files)
    return [path for path in files if re.search(rb"ops\.kernelforge|kernelforge.integrations", path.read_bytes())]
