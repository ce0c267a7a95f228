import itertools
import json
import subprocess
from pathlib import Path

import pytest

import kernelforge
from kernelforge import BuildError, CacheError
from kernelforge.compiler import toolchain
from kernelforge.compiler.build import Builder
from kernelforge.frontend.loader import known_ops
from kernelforge.spec import find_specs
from kernelforge.store.cache import Cache
from kernelforge.targets import TARGETS
from tests.helpers import OPS, add_entry, build, cli, cli_json, entry_for, flip, python, serves, write_spec

GLA = "op: gla_decode, dtypes: float16, shapes: {batch: 1..2, heads: 2, dim_k: 16, dim_v: 16}"


def libraries(cache):
    return {library.filename: Cache(cache).read_library(library) for library in Cache(cache).current().libraries}


@pytest.mark.slow
def test_a_build_with_nothing_to_do_imports_neither_tilelang_nor_torch(cache, tmp_path):
    spec = write_spec(tmp_path, "model", add_entry(), GLA)
    first = build(cache, spec)
    before = {path: path.stat().st_mtime_ns for path in cache.rglob("*")}
    program = """
        import sys
        sys.modules.update(tilelang=None, torch=None, tvm_ffi=None)
        from kernelforge.compiler import toolchain
        toolchain.package_folder = lambda module: None  # Blocked modules cannot be found either.
        from kernelforge.cli import main
        main(["build", sys.argv[1], "--target", "cpu", "--cache", sys.argv[2], "--json"])
    """
    second = json.loads(python(program, spec, cache))
    assert (first["compiled"], first["reused"]) == (2, 0)
    assert (second["compiled"], second["reused"], second["release"]) == (0, 2, first["release"])
    assert {path: path.stat().st_mtime_ns for path in cache.rglob("*")} == before


def test_a_spec_replaces_what_it_gave_and_keeps_what_others_gave(cache, tmp_path):
    build(cache, write_spec(tmp_path, "one", add_entry([8, 16]), GLA), write_spec(tmp_path, "two", add_entry(24)))
    result = build(cache, write_spec(tmp_path, "one", add_entry([16, 32])))
    assert [(item["op"], item["dims"].get("cols")) for item in result["dropped"]] == [
        ("add", [8, 8]),
        ("gla_decode", None),
    ]
    assert [serves(cache, cols) for cols in (8, 16, 24, 32)] == [False, True, True, True]
    assert result["compiled"] == 0
    text = cli("build", write_spec(tmp_path, "one", add_entry(32)), "--target", "cpu", "--cache", cache).stdout
    assert "dropped from spec one on cpu: add float32 rows=1..8 cols=16" in text


@pytest.mark.slow
@pytest.mark.cold
@pytest.mark.parametrize("chip", ["cpu", "sm_90a"])
def test_order_folder_and_jobs_do_not_change_the_bytes(tmp_path, chip):
    one, two = write_spec(tmp_path, "one", add_entry(dtype="float16"), GLA), write_spec(tmp_path, "two", add_entry(16))
    cold, incremental = tmp_path / "cold", tmp_path / 'it\'s "é" $HOME' / "incremental"
    release = build(cold, one, two, target=chip)["release"]
    build(incremental, two, target=chip)
    assert build(incremental, one, "-j", 1, target=chip)["release"] == release
    assert libraries(cold) == libraries(incremental)
    wheels = [
        cli_json("export", each / "dist", "--wheel", "k", "--cache", each)["path"] for each in (cold, incremental)
    ]
    assert len({Path(wheel).read_bytes() for wheel in wheels}) == 1


def test_the_built_in_specs_have_current_records(cache):
    planned = Builder(Cache(cache)).plan([(spec, TARGETS["sm_90a"]) for spec in find_specs([])])
    buckets = [(item, bucket) for served in planned.values() for item in served for bucket in item.buckets]
    found = {
        (item.spec.startswith(("llama", "qwen")), each.choice.tuned_on, each.choice.stale) for item, each in buckets
    }
    h100 = "NVIDIA H100 80GB HBM3"
    # Llama-3-8B's activation has a shape of the spec `gated`.
    assert found == {(False, h100, False), (True, h100, False), (True, "NVIDIA H200", False)}


@pytest.mark.slow
def test_each_op_and_each_family_on_each_gpu_compiles_and_needs_few_libraries(cache, tmp_path):
    """Every op is built for sm_90a, and the ops of a family share out the other GPUs. `make cross` does all pairs."""
    others = [name for name in TARGETS if name not in ("sm_90a", "cpu")]
    keys = {request.variant.op: request.variant.highest for spec in find_specs([]) for request in spec.requests}
    wanted = {(op, "sm_90a") for op in OPS}
    for package in {op.package for op in known_ops().values()}:
        wanted.update(
            zip(itertools.cycle(op for op in OPS if known_ops()[op].package == package), others, strict=False)
        )
    gemm = "op: grouped_gemm, dtypes: bfloat16, options: {layout: tt}, shapes: {rows: 999, groups: 2, n: 8, k: 8}"
    for chip in ("sm_90a", *others):
        spec = write_spec(tmp_path, chip, *(entry_for(keys[op]) for op, each in wanted if each == chip), gemm)
        spec.write_text(f"targets: {chip}\n{spec.read_text()}")
    cli("build", tmp_path, "--cache", cache)
    assert {(library.op, library.target) for library in Cache(cache).current().libraries} == wanted
    for path in (cache / "libraries").iterdir():
        dynamic = subprocess.run(["readelf", "-d", path], capture_output=True, text=True, check=True).stdout
        needed = {line.split("[")[1].split(".")[0] for line in dynamic.splitlines() if "NEEDED" in line}
        assert needed <= {"libc", "libdl", "libpthread", "libtvm_ffi"}


@pytest.mark.slow
def test_cpu_needs_no_nvcc_and_keeps_other_targets(cache, tmp_path, monkeypatch):
    def missing():
        raise BuildError("no nvcc here")

    spec = write_spec(tmp_path, "model", add_entry())
    build(cache, spec, target="sm_90a")
    monkeypatch.setattr(toolchain, "nvcc", missing)
    build(cache, spec)
    assert serves(cache, 8)
    assert [library.target for library in Cache(cache).current().libraries] == ["cpu", "sm_90a"]
    assert "no nvcc here" in cli("build", spec, "--target", "sm_90a", "--cache", cache, status=1).stderr


@pytest.mark.parametrize(
    ("strategy", "chip", "messages"),
    [
        ("bad_source", "cpu", ["twice float32 cols=64 bad_source for cpu", "error"]),
        ("bad_symbol", "cpu", ["twice_float32_bad_symbol", "undefined reference to `no_such_function"]),
        ("greedy", "sm_90a", ["greedy for sm_90a", "262,144 bytes of shared memory, and a block has 232,448"]),
    ],
)
def test_a_failed_build_names_the_kernel_and_leaves_the_release(cache, tmp_path, strategy, chip, messages):
    release = build(cache, write_spec(tmp_path, "good", add_entry()))["release"]
    spec = write_spec(
        tmp_path,
        "bad",
        f"op: twice, dtypes: float32, strategies: {strategy}, shapes: {{rows: 1, cols: 64}}",
        plugin="samples",
    )
    stderr = cli("build", spec, "--target", chip, "--cache", cache, status=1).stderr
    assert all(message in stderr for message in messages), stderr
    assert kernelforge.load(cache).release == release


def test_any_build_repairs_the_library_of_another_spec(cache, tmp_path):
    build(cache, write_spec(tmp_path, "one", add_entry()))
    flip(next((cache / "libraries").iterdir()))
    build(cache, write_spec(tmp_path, "two", GLA))
    assert serves(cache, 8)


def test_a_newer_format_is_refused_by_name_and_left_alone(cache, tmp_path):
    spec = write_spec(tmp_path, "model", add_entry())
    build(cache, spec)
    (cache / "format.json").write_text('{"format": 3}')
    with pytest.raises(CacheError, match="has format 3, and this kernelforge reads up to format 2"):
        kernelforge.load(cache)
    assert "has format 3" in cli("build", spec, "--target", "cpu", "--cache", cache, status=1).stderr
    assert (cache / "format.json").read_text() == '{"format": 3}'
