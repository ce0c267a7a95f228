"""suggest, from miss logs and from models."""

import json
import random
import warnings

import hypothesis
import pytest
from click.testing import CliRunner
from hypothesis import strategies

import kernelforge
from kernelforge import MissedKey
from kernelforge.cli import main
from kernelforge.frontend.loader import known_ops
from kernelforge.integrations.huggingface.model_types import KNOWN_TYPES
from kernelforge.keys import Span, Variant
from kernelforge.runtime.misses.log import MOST_BYTES
from kernelforge.spec import nodes, read_spec, trimming
from kernelforge.spec import text as spec_text
from kernelforge.spec.suggestion import Suggestion
from tests.helpers import OPS, assert_serves, call, cli, cli_json, inputs_at, key_of


def read_back(text, folder):
    (folder / "suggested.yaml").write_text(text)
    return read_spec(folder / "suggested.yaml")


def line(op="add", dtype="float16", options=None, target="sm_90a", **dims):
    return MissedKey(op, dtype, tuple((options or {}).items()), tuple(dims.items()), target).to_line().decode()


def write_log(path, *lines):
    path.write_text("".join(f"{each}\n" for each in lines))
    return path


@pytest.mark.slow
def test_serve_with_fallback_suggest_build_and_serve_with_no_misses(device, cache, tmp_path):
    ops, sizes = {known_ops()[op].package: op for op in OPS}.values(), (3, 1, 9)

    def serve(kernels):
        for op in ops:
            for size in sizes:
                key = key_of(op, **{known_ops()[op].signature.first_ranged: size})
                assert_serves(kernels, key, inputs_at(key, device))
        # Keys with a size of 0, and a table in another dtype.
        positions, query, _, table = inputs_at(key := key_of("rotary_embedding"), device)
        call(kernels.rotary_embedding, key, [positions, query, None, table.float()])
        call(kernels.rotary_embedding, key, [positions, query.repeat(1, 2), None, table])
        key = key_of("grouped_gemm", rows=0)._replace(options=(("layout", "tn"),))
        assert_serves(kernels, key, inputs_at(key, device))
        return kernels.misses()

    with warnings.catch_warnings(record=True):
        warnings.simplefilter("always")
        misses = serve(kernelforge.load(cache, on_miss="fallback", miss_log=tmp_path / "log"))
    assert len(misses) == len(ops) * len(sizes) + 3
    spec = read_back(cli("suggest", tmp_path / "log").stdout, tmp_path)
    # An op's sizes become one range. Of the three other calls, the first shares that of a call with a key.
    assert len(spec.requests) == len(ops) + 2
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

    variant_sets = strategies.sets(strategies.builds(Variant, *names, options, dims), min_size=1, max_size=20)

    @hypothesis.given(variant_sets, strategies.text())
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


THREE_KEYS = "".join(f"{line(op, rows=3, cols=8)}\n" for op in ("add", "sub", "mul"))
SAVED = {
    "byte order mark": "\ufeff" + THREE_KEYS,
    "CRLF": THREE_KEYS.replace("\n", "\r\n"),
    "CR": THREE_KEYS.replace("\n", "\r"),
    "no last newline": THREE_KEYS.strip(),
    "blank lines and indents": THREE_KEYS.replace("\n", " \n\n\t"),
    "marked logs joined": "".join(f"\ufeff{each}\r\n" for each in ["", *THREE_KEYS.splitlines()]),
}


@pytest.mark.parametrize("habit", SAVED)
def test_a_log_as_an_editor_saves_it_gives_the_same_spec(tmp_path, habit):
    (tmp_path / "saved").write_bytes(SAVED[habit].encode())
    result, clean = cli("suggest", tmp_path / "saved"), cli("suggest", write_log(tmp_path / "clean", THREE_KEYS))
    assert (result.stdout, result.stderr, result.stdout.count("- op:")) == (clean.stdout, "", 3)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_a_log_in_another_encoding_is_refused_by_its_name(tmp_path, encoding, mark):
    (tmp_path / "log").write_bytes((mark + THREE_KEYS).encode(encoding))
    result = cli("suggest", write_log(tmp_path / "clean", THREE_KEYS), tmp_path / "log", status=2)
    (error,) = result.stderr.splitlines()
    assert (result.stdout, error.startswith(f"{tmp_path}/log: ")) == ("", True)
    assert encoding[:6].upper() in error


def test_damage_costs_only_its_own_lines_which_keep_their_numbers(tmp_path):
    lines = [b"\xff\xfe\0", b"x" * 200_000, line("lost", rows=1).encode(), THREE_KEYS.encode()]
    (log := tmp_path / "log").write_bytes(b"\n".join(lines))
    document = cli_json("suggest", log)
    assert len(document["variants"]) == 3
    assert document["left_out"][0] == f"{log}:1 and 1 more: it is not a missed key in UTF-8"
    assert document["left_out"][1].startswith(f"{log}:3: ")


def full_log(path, line_at):
    """As large as the runtime lets a log grow, with one key of `sub` at its end. Returns the count of the others."""
    count = MOST_BYTES // (len(line_at(99_999)) + 1) - 1
    write_log(path, *map(line_at, range(1, count + 1)), line("sub", rows=1, cols=8))
    return count


@pytest.mark.slow
def test_a_full_log_of_distinct_widths_gives_a_spec_within_the_limits_and_counts_the_rest(tmp_path):
    count = full_log(tmp_path / "log", lambda n: line("silu_and_mul", rows=1, cols=n))
    result = cli("suggest", tmp_path / "log")
    ops = [request.variant.op for request in read_back(result.stdout, tmp_path).requests]
    assert (ops.count("silu_and_mul"), ops.count("sub")) == (19_999, 1)
    note = f"silu_and_mul float16 rows=1 cols=20000 and {count - 20_000:,} more: over the limit of 20,000 variants"
    assert (result.stdout.count(note), result.stderr.count(note)) == (1, 1)


def test_ranges_with_too_many_tuning_points_are_left_out_and_counted(tmp_path):
    sizes = [(2 * n, batch) for n in range(1, 601) for batch in (1, 2, 3, 2**40)]
    log = write_log(tmp_path / "log", *(line("rope", seq_len=2**40, head_dim=n, batch=b, heads=1) for n, b in sizes))
    result = cli("suggest", log)
    assert len(read_back(result.stdout, tmp_path).requests) == 1_000_000 // (41 * 41) == 594
    assert " and 5 more: over the limit of 1,000,000 tuning points a spec" in result.stderr


@pytest.mark.parametrize(("reader", "limit", "size"), [(nodes, "VALUES", 1000), (spec_text, "BYTES", 8000)])
def test_a_spec_whose_text_is_too_long_is_cut(tmp_path, monkeypatch, reader, limit, size):
    """With lower limits, since a spec at the real ones takes seconds to read."""
    for module in (trimming, reader):
        monkeypatch.setattr(module, f"MAX_{limit}", size)
    lines = (line("grouped_gemm", rows=1, groups=n, n=n, k=n) for n in range(1, 301))
    result = cli("suggest", write_log(tmp_path / "log", *lines))
    kept = len(read_back(result.stdout, tmp_path).requests)
    assert kept > 90
    assert f" and {300 - kept - 1} more: over the limit of {size:,} {limit.lower()} a spec" in result.stderr


def test_a_call_without_a_key_joins_a_call_that_has_one_and_the_same_other_sizes(tmp_path):
    heads = [(4, 0), (4, 2), (4, 3), (6, 0)]
    lines = (line("rotary_embedding", tokens=1, q_heads=q, kv_heads=kv, head_size=8, rotary_dim=8) for q, kv in heads)
    variants = cli_json("suggest", write_log(tmp_path / "log", *lines))["variants"]
    assert [(each["dims"]["q_heads"][0], each["dims"]["kv_heads"][0]) for each in variants] == [(4, 2), (4, 3), (6, 1)]


def test_the_reasons_for_a_full_log_of_unusable_lines_fit_in_a_spec(tmp_path):
    count = full_log(tmp_path / "log", lambda n: line(f"op{n}", rows=1))
    result = cli("suggest", tmp_path / "log")
    assert len(read_back(result.stdout, tmp_path).requests) == 1
    assert f"other lines, for {count - 50:,} more reasons" in result.stderr


SMALL = {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 2, "intermediate_size": 80}
LLAMA = {"model_type": "llama", "torch_dtype": "float16", "hidden_act": "silu", **SMALL}
MOE = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}


def for_config(tmp_path, changes, *flags):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | changes))
    return "suggest", "--model", tmp_path / "config.json", *flags


def test_tensor_parallel_splits_heads_and_widths_and_copies_a_lone_key_head(tmp_path):
    changes = MOE | {"model_type": "minimax_m2", "num_attention_heads": 8, "head_dim": 8, "partial_rotary_factor": 0.5}
    document = cli_json(*for_config(tmp_path, changes, "--tp", 4, "--max-tokens", 5))
    assert [[high for _, high in each["dims"].values()] for each in document["variants"]] == [
        [5, 48],
        [10, 4, 40, 48],
        [10, 4, 48, 20],
        [5, 2, 1, 8, 4],
        [10, 20],
    ]


LEFT_OUT = [
    ({"hidden_act": "relu2\nkernels: 1"}, "silu_and_mul", 'the activation "relu2\\nkernels: 1"'),
    (MOE | {"dtype": "float32"}, "grouped_gemm", "their weights are float32"),
    (MOE | {"quantization_config": {"bits": 4}}, "grouped_gemm", "their weights are quantised"),
    ({"text_config": MOE | {"compression_config": {"bits": 4}}, "model_type": "llava"}, "grouped_gemm", "quantised"),
    ({"kv_lora_rank": 512}, "rotary_embedding", "sets kv_lora_rank, which transformers ignores"),
    ({"rotary_dim": 4}, "rotary_embedding", "sets rotary_dim"),
    ({"rope_interleaved": True}, "rotary_embedding", "sets rope_interleaved"),
    ({"partial_rotary_factor": 0.5}, "rotary_embedding", "sets partial_rotary_factor"),
    ({"rope_parameters": {"full_attention": {"partial_rotary_factor": 0.5}}}, "rotary_embedding", "sets partial"),
    ({"model_type": "deepseek_v3", "partial_rotary_factor": 0.5}, "rotary_embedding", "sets partial"),
    ({"per_layer_config": {"1": {"intermediate_size": 8}}}, "silu_and_mul", 'changes "intermediate_size" in some'),
    ({"model_type": "phi"}, "silu_and_mul", "MLP has no gate"),
    ({"model_type": "gpt_oss"}, "silu_and_mul", "gate and up alternate and are clamped"),
    ({"model_type": "qwen3_next"}, "gated_delta_decode", "depend on how an engine keeps the states"),
    ({"model_type": "gemma4_text"}, "silu_and_mul", 'the table for "proportional" RoPE'),
    ({"vision_config": {"depth": 2}}, "gelu_and_mul", 'the layers that "vision_config" describe'),
    ({"model_type": "bert"}, "silu_and_mul", '"bert" is not a known one'),
    ({"model_type": "gemma3", "rope_theta": 1e4}, "rotary_embedding", '"gemma3" is not a known one'),
    (MOE | {"model_type": "x\nkernels: 1", "rope_theta": 1e4}, "grouped_gemm", '"x\\nkernels: 1" is not a known one'),
    ({"rope_scaling": {"mrope_section": [1, 1, 2]}}, "rotary_embedding", "several positions"),
    ({"n_routed_experts": 8}, "grouped_gemm", 'the layers that "n_routed_experts" describe'),
]


@pytest.mark.parametrize(("changes", "op", "why"), LEFT_OUT)
def test_what_no_op_serves_is_left_out_and_named(tmp_path, changes, op, why):
    result = cli(*for_config(tmp_path, changes))
    assert op not in {request.variant.op for request in read_back(result.stdout, tmp_path).requests}
    assert why in result.stdout
    assert why in result.stderr


@pytest.mark.parametrize("name", ["hf_quant_config.json", "quantize_config.json"])
def test_a_quantisers_file_beside_the_config_leaves_the_experts_products_out(tmp_path, name):
    command = for_config(tmp_path, MOE)
    # As in Hugging Face's cache, where the files of a snapshot are links into another folder.
    (tmp_path / "blobs").mkdir()
    (tmp_path / "config.json").symlink_to((tmp_path / "config.json").rename(tmp_path / "blobs" / "0a"))
    assert "op: grouped_gemm" in cli(*command).stdout
    (tmp_path / name).write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    for path in (tmp_path, tmp_path / "config.json"):
        document = cli_json("suggest", "--model", path)
        assert [each["op"] for each in document["variants"]] == ["add", "rotary_embedding", "silu_and_mul"]
        assert f"their weights are quantised (see {name})" in document["left_out"][-1]


@pytest.mark.parametrize("changes", [{"hidden_size": None, "n_embd": 48}, {"residual_in_fp32": True}])
def test_an_unknown_type_whose_config_makes_nothing_certain_gets_nothing(tmp_path, changes):
    result = cli(*for_config(tmp_path, changes | {"model_type": "other", "torch_dtype": None}))
    assert result.stdout == '# Left out:\n# - the whole model: "other" is not a known type\n'
    assert "nothing to build" in result.stderr


def test_a_multimodal_model_runs_in_the_outer_configs_dtype_if_it_has_one(tmp_path):
    changes = {"model_type": "llava", "text_config": {"dtype": "float32"}}
    for outer, wanted in (("float16", "float16"), (None, "float32")):
        variants = cli_json(*for_config(tmp_path, changes | {"torch_dtype": outer}))["variants"]
        assert {each["dtype"] for each in variants} == {wanted}


def test_a_config_that_names_code_of_its_own_gets_a_note(tmp_path):
    assert "code of its own" in cli(*for_config(tmp_path, {"auto_map": {"AutoModel": "own.Model"}})).stdout
    assert "code of its own" not in cli(*for_config(tmp_path, {})).stdout


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_config_as_an_editor_saves_it_gives_the_same_spec(tmp_path, encoding):
    clean = cli(*(command := for_config(tmp_path, {}))).stdout
    (tmp_path / "config.json").write_text(json.dumps(LLAMA, indent=2), encoding=encoding, newline="\r\n")
    assert cli(*command).stdout == clean


def test_any_value_of_any_key_gives_a_valid_spec_or_one_line_of_error(tmp_path):
    others = ["rope_parameters", "rope_scaling", "layer_types", "per_layer_config", "text_config", "rotary_dim"]
    others += ["moe_layers", "no_rope_layers", "mlp_layer_types", "activation_sparsity_pattern", "model_type", "dtype"]
    odd = [None, True, 0, -1, 3, 2**70, 0.5, float("nan"), "", "x", [], [0], [None] * 99, {}, {"0": 1}, {"0": {"a": 1}}]
    choose = random.Random(0).choice
    for name, kind in list(KNOWN_TYPES.items()) * 10:
        changes = {"model_type": name, choose([*kind.defaults, *others]): choose(odd)}
        result = CliRunner().invoke(main, list(map(str, for_config(tmp_path, changes))), catch_exceptions=False)
        if result.exit_code:
            assert (result.exit_code, result.stderr.count("\n")) == (2, 1), changes
        else:
            assert read_back(result.stdout, tmp_path).requests, changes


BAD_CONFIGS = [
    ({"hidden_size": None}, [], 'it has no "hidden_size"'),
    ({"intermediate_size": "80"}, [], 'intermediate_size must be a positive integer, not "80"'),
    ({"num_attention_heads": 0}, [], "num_attention_heads must be a positive integer"),
    ({"num_attention_heads": 96}, [], "head_dim must be a positive integer"),
    ({"model_type": None, "hidden_size": None}, [], 'it has no "model_type"'),
    ({"model_type": ["llama"]}, [], "model_type must be a name"),
    ({"model_type": "llava", "text_config": "llama"}, [], "text_config must be an object"),
    ({"model_type": "gemma2", "head_dim": None}, [], 'it has no "head_dim"'),
    ({"model_type": "deepseek_v2"}, [], 'it has no "num_experts_per_tok"'),
    ({"model_type": "deepseek_v3", "rope_interleave": "false"}, [], "rope_interleave must be true or false"),
    ({"model_type": "qwen3_moe", "mlp_only_layers": "0"}, [], "mlp_only_layers must be a list of layer numbers"),
    ({"model_type": "qwen3_moe", "num_hidden_layers": 2**40}, [], "num_hidden_layers must be at most 4096"),
    ({"model_type": "qwen3_next", "layer_types": ["full_attention"]}, [], "a name for each of 48 layers"),
    ({"per_layer_config": {"last": {}}}, [], "per_layer_config must be an object whose keys are layer numbers"),
    (MOE | {"num_experts_per_tok": 5}, [], "num_experts_per_tok must be at most num_local_experts=4"),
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
