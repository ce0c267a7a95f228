"""examples/llama.py, with the spec that `suggest --model` gives."""

import copy
import sys

import huggingface_hub
import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

import kernelforge
from examples import llama
from tests.helpers import build, cli


@pytest.fixture(autouse=True)
def _restore_transformers(monkeypatch):
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", llama.stock_rotation)


def build_for(model_folder, cache, target):
    spec = cache.with_suffix(".yaml")
    spec.write_text(cli("suggest", "--model", model_folder, "--dtype", "float32", "--max-tokens", 128).stdout)
    build(cache, spec, target=target)


@pytest.mark.slow
def test_smollm2_gives_the_same_greedy_tokens_with_no_misses(cache, capsys, monkeypatch):
    folder = huggingface_hub.snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"]
    )
    build_for(folder, cache, "cpu")
    monkeypatch.setattr(sys, "argv", ["llama.py", folder, "Why is the sky blue?", "--device=cpu", f"--cache={cache}"])
    llama.main()
    assert capsys.readouterr().out.endswith("The same 32 tokens as the stock model, with 0 misses.\n")

    # With nothing built, each call is a miss, which shows that the model makes them: 30 layers for each token.
    monkeypatch.setattr(sys, "argv", sys.argv[:-1])
    with pytest.warns(kernelforge.FallbackWarning):
        llama.main()
    assert capsys.readouterr().out.endswith(f"with {2 * 30 * 32} misses.\n")


@pytest.mark.slow
def test_a_batch_with_scaled_rope_and_biases_matches_eager_and_compiled(device, target, cache, tmp_path):
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8}
    config = transformers.LlamaConfig(
        **{"vocab_size": 50, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "mlp_bias": True},
        **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 32},
        rope_parameters={"rope_type": "llama3", "rope_theta": 500.0, **scaling},
    )
    config.save_pretrained(tmp_path)
    build_for(tmp_path, cache, target)
    torch.manual_seed(0)
    stock = transformers.LlamaModel(config).eval().requires_grad_(False)
    for parameter in stock.parameters():
        parameter.normal_(std=0.3)
    patched = copy.deepcopy(stock.to(device))
    llama.patch(patched, kernelforge.load(cache))

    torch.compiler.reset()
    compiled = torch.compile(patched, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (torch.randint(50, (3, 30), device=device), torch.randint(50, (5, 7), device=device)):
        wanted = stock(tokens, use_cache=False).last_hidden_state
        for model in (patched, compiled):
            torch.testing.assert_close(model(tokens, use_cache=False).last_hidden_state, wanted, atol=1e-4, rtol=1e-4)
    if device == "cpu":
        with pytest.raises(IndexError):
            patched(torch.randint(50, (1, 33)))
