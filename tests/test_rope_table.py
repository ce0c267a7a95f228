"""Tables and rotations against transformers, whose angles are float32."""

import copy

import pytest
import torch

import kernelforge
from kernelforge import ArgumentError

ORIGINAL, LENGTH = "original_max_position_embeddings", "max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 8192}
YARN = {"rope_type": "yarn", "factor": 16.0, ORIGINAL: 4096}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1 + pair / 50 for pair in range(32)],
    "long_factor": [1 + pair * 1.5 for pair in range(32)],
    ORIGINAL: 64,
    LENGTH: 2048,
}
SCALINGS = {
    "default": {"rope_type": "default"},
    "linear": {"type": "linear", "factor": 4.0},
    "llama3": LLAMA3 | {"rope_theta": 500000.0},
    "yarn": YARN,
    "yarn without a factor": YARN | {"factor": None, LENGTH: 32768},
    "yarn without an original length": {"type": "yarn", "factor": 4.0, LENGTH: 32768},
    "yarn with mscale": YARN | {"factor": 40.0, "mscale": 1.0, "mscale_all_dim": 0.707},
    "yarn untruncated": YARN | {"truncate": False, "beta_fast": 24.0, "beta_slow": 2.0, "rope_theta": 150000.0},
    "yarn with an attention factor": YARN | {"attention_factor": 0.9, ORIGINAL: 64},
    "longrope": LONGROPE,
    "longrope with a factor": LONGROPE | {"factor": 4.0},
    "longrope with an attention factor": LONGROPE | {"attention_factor": 1.5},
}


def llama_embedding(scaling):
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    parameters = {"rope_theta": 10000.0, **copy.deepcopy(scaling)}
    length = parameters.pop(LENGTH, int((parameters.get("factor") or 1) * parameters.get(ORIGINAL, 4096)))
    return LlamaRotaryEmbedding(LlamaConfig(head_dim=64, max_position_embeddings=length, rope_parameters=parameters))


@pytest.mark.parametrize("positions", [64, 65])
@pytest.mark.parametrize("name", SCALINGS)
def test_frequencies_and_attention_factor_are_those_of_transformers(name, positions):
    embedding = llama_embedding(SCALINGS[name])
    wanted = [each[0, :, :32] for each in embedding(torch.zeros(1), torch.arange(positions)[None])]
    table = kernelforge.rope_table(positions, 64, scaling=SCALINGS[name], dtype=torch.float64)
    torch.testing.assert_close(table.float(), torch.cat(wanted, 1), atol=2e-5, rtol=0)
    torch.testing.assert_close(torch.atan2(table[1, 32:], table[1, :32]).float(), embedding.inv_freq, atol=0, rtol=1e-6)
    assert table[0, 0] == pytest.approx(embedding.attention_scaling, rel=1e-12)


def assert_both_ops_give(kernels, query, key, table, is_neox, wanted):
    """Every tensor is [1, positions, heads, 64]."""
    torch.testing.assert_close(kernels.rope(query, table, is_neox=is_neox), wanted[0], atol=1e-4, rtol=0)
    positions = torch.arange(len(table), device=table.device)
    for rows in positions.split(37):
        got = query[0, rows].flatten(1), key[0, rows].flatten(1)
        kernels.rotary_embedding(rows, *got, 64, table, is_neox)
        torch.testing.assert_close(got, tuple(each[0, rows].flatten(1) for each in wanted), atol=1e-4, rtol=0)


def query_and_key(device):
    generator = torch.Generator(device).manual_seed(0)
    return [torch.randn(1, 100, heads, 64, device=device, generator=generator) for heads in (5, 2)]


@pytest.mark.parametrize("name", ["default", "llama3", "yarn", "longrope"])
def test_neox_rotations_are_those_of_llama(kernels, device, name):
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    query, key = query_and_key(device)
    cos, sin = llama_embedding(SCALINGS[name]).to(device)(query, torch.arange(100, device=device)[None])
    table = kernelforge.rope_table(100, 64, scaling=SCALINGS[name], device=device)
    assert_both_ops_give(kernels, query, key, table, True, apply_rotary_pos_emb(query, key, cos, sin, unsqueeze_dim=2))


def test_rotations_of_neighbours_are_those_of_gpt_j(kernels, device):
    from transformers.models.gptj.modeling_gptj import apply_rotary_pos_emb, create_sinusoidal_positions

    query, key = query_and_key(device)
    sin, cos = create_sinusoidal_positions(100, 64).to(device)[None].chunk(2, -1)
    wanted = [apply_rotary_pos_emb(each, sin, cos) for each in (query, key)]
    assert_both_ops_give(kernels, query, key, kernelforge.rope_table(100, 64, device=device), False, wanted)


def test_yarn_has_the_known_frequencies():
    row = kernelforge.rope_table(2, 128, 10000, YARN, torch.float64)[1]
    frequencies = torch.atan2(row[64:], row[:64])[[0, 16, 32, 48, 63]]
    assert frequencies.tolist() == pytest.approx([1, 0.1, 5.673077e-3, 6.25e-5, 7.217387e-6], rel=1e-6)


def test_a_table_has_its_dtype_and_device_and_leaves_the_scaling_alone(device):
    scaling = copy.deepcopy(LONGROPE)
    table = kernelforge.rope_table(70000, 64, scaling=scaling, dtype=torch.bfloat16, device=device)
    assert (table.shape, table.dtype, table.device.type, scaling) == ((70000, 64), torch.bfloat16, device, LONGROPE)
    wide = kernelforge.rope_table(70000, 64, scaling=scaling, dtype=torch.float64)
    torch.testing.assert_close(table.cpu().double(), wide, atol=1e-9, rtol=2**-8)
    assert kernelforge.rope_table(0, 2).dtype == torch.float32


def test_rope_theta_wins_over_base():
    assert torch.equal(kernelforge.rope_table(9, 8, 7.0, {"rope_theta": 500}), kernelforge.rope_table(9, 8, 500))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scaling": {"rope_type": "dynamic", "factor": 2.0}}, 'no scaling type "dynamic".*; it has default, linear'),
        ({"scaling": {"type": "mrope"}}, 'no scaling type "mrope"'),
        ({"scaling": {"factor": 2.0}}, 'has "factor", so it needs the key "rope_type"'),
        ({"scaling": {"full_attention": YARN}}, 'has "full_attention", so it needs the key "rope_type"'),
        ({"scaling": "yarn"}, "scaling must be a dict or None, not str"),
        ({"scaling": YARN | {"factor": None}}, f'yarn scaling needs the key "{LENGTH}", or "factor"'),
        ({"scaling": {"type": "linear", LENGTH: 8}}, f'linear scaling needs the key "{ORIGINAL}", or "factor"'),
        ({"scaling": {"type": "yarn", "factor": 2}}, f'yarn scaling needs the key "{ORIGINAL}"'),
        ({"scaling": YARN | {"factor": "16"}}, "factor must be a number, not str"),
        ({"scaling": YARN, "base": 1}, "needs a base other than 1"),
        ({"scaling": LLAMA3 | {"low_freq_factor": None}}, 'needs the key "low_freq_factor"'),
        ({"scaling": LLAMA3 | {"low_freq_factor": 5}}, "high_freq_factor, 4.0, is below"),
        ({"scaling": LONGROPE, "rotary_dim": 32}, "short_factor must be a list of rotary_dim / 2 = 16 numbers"),
        ({"scaling": LONGROPE | {"short_factor": [0] * 32}}, "each short_factor must be positive"),
        ({"positions": torch.arange(3)}, "positions must be an integer, not Tensor"),
        ({"positions": -1}, "positions must be at least 0"),
        ({"rotary_dim": 7}, "rotary_dim must be even"),
        ({"base": float("nan")}, "base must be positive and finite"),
        ({"dtype": torch.int32}, "dtype must be a floating-point"),
        ({"device": "gpu"}, "'gpu' is not a device"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ArgumentError, match=f"^rope_table.*{message}"):
        kernelforge.rope_table(**{"positions": 8, "rotary_dim": 64} | arguments)
