import json

import pytest

from kernelforge.cli import build as build_command
from kernelforge.compiler.gpu import Gpu, present_gpu
from kernelforge.spec import read_spec
from tests.helpers import ROOT, add_entry, cli, cli_json, python, write_spec


def test_check_and_ops_need_no_compiler_and_no_torch():
    program = """
        import sys
        sys.modules.update(tilelang=None, torch=None)
        from kernelforge.cli import main
        main([sys.argv[1], "--json"])
    """
    specs = json.loads(python(program, "check"))["specs"]
    counts = {spec["name"]: spec["variants"] for spec in specs}
    assert counts == {path.stem: len(read_spec(path).requests) for path in (ROOT / "specs").glob("*.yaml")}
    # 3 dtypes at 3 widths, and 2 dtypes in 4 layouts.
    assert (counts["add"], counts["grouped_gemm"]) == (9, 8)
    assert json.loads(python(program, "ops"))["ops"][0]["strategies"] == ["direct", "explicit_parallel"]
    listing = cli("ops").stdout
    assert "gla_decode(q, k, v, gk, state, *, scale=None) -> o, new_state" in listing
    assert "rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox) -> None" in listing
    assert "rotary_dim (by default head_size)" in listing


@pytest.mark.parametrize("command", ["check", "build", "tune", "bench"])
def test_a_bad_spec_exits_with_2_and_one_line(command, cache, tmp_path):
    spec = write_spec(tmp_path, "model", add_entry().replace("cols", "col"))
    result = cli(command, spec, "--cache", cache, status=2)
    assert result.stderr == f'{spec}:2: add has no dimension "col" (did you mean "cols"?); it has rows, cols\n'
    assert not result.stdout and not cache.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--target", "sm90"], 'did you mean "sm_90a"'), (["-j", "0"], "--jobs"), (["--cache", __file__], "is a file")],
)
def test_bad_usage_exits_with_2(arguments, message):
    assert message in cli("build", *arguments, status=2).stderr


def test_a_cache_that_cannot_be_written_exits_with_1():
    assert "cannot write" in cli("build", "add", "--target", "cpu", "--cache", f"{__file__}/cache", status=1).stderr


@pytest.mark.slow
def test_the_target_is_the_flags_then_the_specs_then_the_gpus_then_cpu(cache, tmp_path, monkeypatch):
    def targets(*arguments):
        return [item["target"] for item in cli_json("build", spec, *arguments, "--cache", cache)["specs"]]

    spec = write_spec(tmp_path, "model", add_entry())
    monkeypatch.setattr(build_command, "present_gpu", lambda: None)
    assert "building for cpu; name a GPU's target with --target" in cli("build", spec, "--cache", cache).stderr
    monkeypatch.setattr(build_command, "present_gpu", lambda: Gpu("NVIDIA H200", (9, 0)))
    assert targets() == ["sm_90a"]
    spec.write_text("targets: cpu\n" + spec.read_text())
    assert targets() == ["cpu"]
    assert targets("--target", "sm_90a") == ["sm_90a"]


@pytest.mark.slow
def test_build_says_which_records_it_used(cache, tmp_path):
    spec = write_spec(tmp_path, "model", add_entry([4096, 8], "1..16", "float16"))
    result = cli("build", spec, "--target", "sm_90a", "--gpu", "H800", "--cache", cache)
    assert "1 bucket: untuned default, 1 bucket: tuned on NVIDIA H100 80GB HBM3" in result.stdout
    assert 'no tuning records for "H800"' in result.stderr


def test_ls_marks_untuned_variants_and_prints_names_as_they_are(cache, tmp_path):
    assert "holds no release" in cli("ls", "--cache", cache).stdout
    spec = write_spec(tmp_path, "model", add_entry())
    spec.write_text('name: "[/bold] :smile: */ \\e[2J"\n' + spec.read_text())
    cli("build", spec, "--target", "cpu", "--cache", cache)
    (row,) = [line for line in cli("ls", "--cache", cache).stdout.splitlines() if line.startswith("add")]
    assert r"[/bold] :smile: */ \x1b[2J" in row
    assert "float32 rows=1..8 cols=8" in row
    assert "untuned" in row


@pytest.mark.gpu
def test_the_gpu_is_found_as_torch_finds_it(monkeypatch):
    import torch

    assert present_gpu() == (torch.cuda.get_device_name(0), torch.cuda.get_device_capability(0))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert present_gpu() is None
