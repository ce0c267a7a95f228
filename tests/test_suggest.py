"""suggest, from miss logs and from models."""

import json
import warnings

import hypothesis
import pytest
import torch
import transformers
from hypothesis import strategies

import kernelforge
from kernelforge import MissedKey
from kernelforge.keys import Span, Variant
from kernelforge.ops import known_ops
from kernelforge.spec import read_spec
from kernelforge.spec.from_model import KNOWN_TYPES
from kernelforge.spec.suggestion import Suggestion
from tests.helpers import OPS, assert_serves, call, cli, cli_json, inputs_at, key_of, resized


def read_back(text, folder):
    (folder / "suggested.yaml").write_text(text)
    return read_spec(folder / "suggested.yaml")


def line(op="add", dtype="float16", options=None, target="sm_90a", **dims):
    return MissedKey(op, dtype, tuple((options or {}).items()), tuple(dims.items()), target).to_line().decode()


def write_log(path, *lines):
    path.write_text("".join(f"{each}\n" for each in lines))
    return path


def test_serve_with_fallback_suggest_build_and_serve_with_no_misses(device, cache, tmp_path):
    def serve(kernels):
        for op in {known_ops()[op].package: op for op in OPS}.values():
            for size in (3, 1, 9):
                key = resized(key_of(op), **{known_ops()[op].signature.first_ranged: size})
                assert_serves(kernels, key, inputs_at(key, device))
        # Keys with a size of 0, and a table in another dtype.
        positions, query, _, table = inputs_at(key := key_of("rotary_embedding"), device)
        call(kernels.rotary_embedding, key, [positions, query, None, table.float()])
        call(kernels.rotary_embedding, key, [positions, query.repeat(1, 2), None, table])
        key = resized(key_of("grouped_gemm"), rows=0)._replace(options=(("layout", "tn"),))
        assert_serves(kernels, key, inputs_at(key, device))
        return kernels.misses()

    with warnings.catch_warnings(record=True):
        warnings.simplefilter("always")
        assert len(serve(kernelforge.load(cache, on_miss="fallback", miss_log=tmp_path / "log"))) == 18
    spec = read_back(cli("suggest", tmp_path / "log").stdout, tmp_path)
    assert len(spec.requests) == 7
    cli("check", spec.path, "--covered", "--cache", cache, status=1)
    cli("build", spec.path, "--cache", cache)
    cli("check", spec.path, "--covered", "--cache", cache)
    assert serve(kernelforge.load(cache, miss_log=tmp_path / "second")) == {}
    assert not (tmp_path / "second").exists()


def test_logs_merge_into_a_few_ranges(tmp_path):
    widths = [line(dtype=dtype, rows=r, cols=c) for dtype in ("float16", "bfloat16") for r, c in ((5, 96), (300, 40))]
    batches = [line("rope", options={"is_neox": "false"}, seq_len=9, head_dim=8, batch=n, heads=2) for n in range(1, 6)]
    other = line(rows=7, cols=96, target="sm_80")
    assert cli("suggest", write_log(tmp_path / "a", *widths, *batches), write_log(tmp_path / "b", other)).stdout == (
        "# For 10 missed keys.\n"
        "version: 1\n"
        "targets: [sm_80, sm_90a]\n"
        "kernels:\n"
        "  - op: add\n"
        "    dtypes: [bfloat16, float16]\n"
        "    shapes:\n"
        "      - {rows: 1..512, cols: [40, 96]}\n"
        "  - op: rope\n"
        "    dtypes: [float16]\n"
        "    options: {is_neox: false}\n"
        "    shapes:\n"
        "      - {seq_len: 1..16, head_dim: 8, batch: 1..8, heads: 2}\n"
    )


def test_a_printed_spec_reads_back_as_exactly_its_variants(tmp_path):
    spans = strategies.sampled_from([Span(1, 4), Span(2, 2), Span(3, 9)])
    options = strategies.sampled_from([(), (("broadcast", "row"),)])
    dims = strategies.tuples(spans, spans).map(lambda pair: tuple(zip(("rows", "cols"), pair, strict=True)))
    names = strategies.sampled_from(["add", "mul"]), strategies.sampled_from(["float16", "float32"])

    @hypothesis.given(strategies.sets(strategies.builds(Variant, *names, options, dims), min_size=1), strategies.text())
    def check(variants, text):
        spec = read_back(Suggestion((text,), tuple(variants), (), (text,)).to_yaml(), tmp_path)
        assert {request.variant for request in spec.requests} == variants

    check()


UNUSABLE = {
    "it is not a missed key": ['{"op": "add", "dty', "[]", '{"op": [], "dims": 1}', "[" * 5000],
    'has no op "x\\n- y"': [line("x\n- y", rows=1)],
    "not a valid key of add": [
        line(rows=1),
        line(rows="1}", cols=1),
        line(rows=-1, cols=1),
        line(rows=2**41, cols=1),
        line(dtype="int8", rows=1, cols=1),
        line(options={"broadcast": "x"}, rows=1, cols=1),
    ],
    "no spec can give grouped_gemm k=0": [line("grouped_gemm", rows=1, groups=1, n=1, k=0)],
    'has no target "sm_75"': [line(rows=1, cols=1, target="sm_75")],
}


@pytest.mark.parametrize("why", UNUSABLE)
def test_lines_that_no_spec_can_serve_are_left_out_and_named(tmp_path, why):
    log = write_log(tmp_path / "log", "", line(rows=3, cols=8), *UNUSABLE[why])
    result = cli("suggest", log)
    assert [str(each.variant) for each in read_back(result.stdout, tmp_path).requests] == ["float16 rows=1..4 cols=8"]
    (notice,) = result.stderr.splitlines()
    assert notice.startswith(f"note: left out {log}:3")
    assert why in notice


def test_an_empty_log_needs_nothing_and_another_file_is_refused(tmp_path):
    assert "nothing to build" in cli("suggest", write_log(tmp_path / "log")).stderr
    assert "this is not a miss log" in cli("suggest", write_log(tmp_path / "log", "{", "}"), status=2).stderr
    assert "No such file" in cli("suggest", tmp_path / "absent", status=2).stderr
    assert "either miss logs or --model" in cli("suggest", status=2).stderr
    assert "--tp goes with --model" in cli("suggest", tmp_path / "log", "--tp", 1, status=2).stderr


SMALL = {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 2, "intermediate_size": 80}
EXPERTS = {"moe_intermediate_size": 24, "num_experts": 5, "num_experts_per_tok": 3}
EXTRAS = {
    "mixtral": {"num_local_experts": 3},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 56},
    "qwen3_moe": EXPERTS | {"head_dim": 16, "mlp_only_layers": [0]},
}


@pytest.mark.parametrize("kind", KNOWN_TYPES)
def test_a_models_spec_has_the_shapes_of_its_weights_in_transformers(kind, tmp_path):
    config = transformers.AutoConfig.for_model(
        kind, num_hidden_layers=2, dtype="bfloat16", **SMALL, **EXTRAS.get(kind, {})
    )
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    size, wanted = model.layers[0].self_attn.head_dim, {"add rows=1..10 cols=48"}
    wanted.add(f"rotary_embedding tokens=1..10 q_heads=6 kv_heads=2 head_size={size} rotary_dim={size}")
    for name, weight in model.named_parameters():
        if weight.dim() == 3:
            rows = f"rows=1..{10 * config.num_experts_per_tok}"
            wanted.add("grouped_gemm {} groups={} n={} k={}".format(rows, *weight.shape))
        if "down_proj" in name:
            wanted.add(f"silu_and_mul {rows if weight.dim() == 3 else 'rows=1..10'} cols={weight.shape[-1]}")
    result = cli("suggest", "--model", tmp_path, "--max-tokens", 10)
    variants = [request.variant for request in read_back(result.stdout, tmp_path).requests]
    assert {f"{variant.op} {variant}".replace(" bfloat16", "") for variant in variants} == wanted
    assert [text[:34] for text in result.stderr.splitlines()] == ["note: left out attention, norms, e"]


LLAMA = {"model_type": "llama", "torch_dtype": "float16", "hidden_act": "silu", **SMALL}


def for_config(tmp_path, changes, *flags):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | changes))
    return "suggest", "--model", tmp_path / "config.json", *flags


def test_tensor_parallel_splits_heads_and_widths_and_copies_a_lone_key_head(tmp_path):
    changes = {"num_attention_heads": 8, "head_dim": 8, "partial_rotary_factor": 0.5, "num_local_experts": 4}
    document = cli_json(*for_config(tmp_path, changes | {"num_experts_per_tok": 2}, "--tp", 4, "--max-tokens", 5))
    assert [[high for _, high in each["dims"].values()] for each in document["variants"]] == [
        [5, 48],
        [10, 4, 40, 48],
        [10, 4, 48, 20],
        [5, 2, 1, 8, 4],
        [10, 20],
    ]


MOE = {"num_local_experts": 4, "num_experts_per_tok": 2}
LEFT_OUT = [
    ({"hidden_act": "relu2\nkernels: 1"}, "silu_and_mul", 'the activation "relu2\\nkernels: 1"'),
    (MOE | {"dtype": "float32"}, "grouped_gemm", "their weights are float32"),
    (MOE | {"quantization_config": {"bits": 4}}, "grouped_gemm", "their weights are quantised"),
    ({"kv_lora_rank": 512}, "rotary_embedding", "latent attention"),
    ({"rope_scaling": {"mrope_section": [1, 1, 2]}}, "rotary_embedding", "several positions"),
    ({"n_routed_experts": 8, "text_config": LLAMA}, "grouped_gemm", 'the layers that "n_routed_experts" describe'),
]


@pytest.mark.parametrize(("changes", "op", "why"), LEFT_OUT)
def test_what_no_op_serves_is_left_out_and_named(tmp_path, changes, op, why):
    result = cli(*for_config(tmp_path, changes))
    assert op not in {request.variant.op for request in read_back(result.stdout, tmp_path).requests}
    assert why in result.stdout
    assert why in result.stderr


BAD_CONFIGS = [
    ({"hidden_size": None}, [], 'it has no "hidden_size"'),
    ({"intermediate_size": "80"}, [], 'intermediate_size must be a positive integer, not "80"'),
    ({"num_attention_heads": 0}, [], "num_attention_heads must be a positive integer"),
    ({"num_attention_heads": 96}, [], "head_dim must be a positive integer"),
    ({"model_type": "bert"}, [], 'a "bert" model with no RoPE'),
    ({"torch_dtype": None}, [], "it states no dtype; give --dtype"),
    ({"torch_dtype": ["int8"]}, [], "give --dtype"),
    ({"head_dim": 7}, [], "rotary_dim=7 must be a multiple of 2"),
    ({"partial_rotary_factor": 2}, [], "partial_rotary_factor must be"),
    ({}, ["--tp", 4], "--tp 4 does not divide num_attention_heads=6"),
    ({}, ["--tp", 3], "--tp 3 neither divides num_key_value_heads=2"),
    ({}, ["--tp", 6], "--tp 6 does not divide intermediate_size=80"),
    ({}, ["--max-tokens", 2**41], "must be from 1 to 2**40"),
]


@pytest.mark.parametrize(("changes", "flags", "problem"), BAD_CONFIGS)
def test_a_config_that_cannot_be_read_is_named_with_the_cause(tmp_path, changes, flags, problem):
    result = cli(*for_config(tmp_path, changes, *flags), status=2)
    assert (result.stdout, result.stderr.startswith(f"{tmp_path}/config.json: ")) == ("", True)
    assert problem in result.stderr


def test_a_model_must_be_a_json_file_on_this_machine(tmp_path):
    assert "on this machine" in cli("suggest", "--model", "meta-llama/Llama-3.1-8B", status=2).stderr
    for text, problem in (("{", "this is not JSON"), ("[]", "is a JSON object")):
        assert problem in cli("suggest", "--model", write_log(tmp_path / "config.json", text), status=2).stderr
