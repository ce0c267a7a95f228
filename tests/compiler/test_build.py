import json
import shutil
import subprocess
import sys

import pytest
import torch

import kernelforge
from kernelforge import BuildError, CacheError
from kernelforge.compiler import toolchain
from kernelforge.compiler.build import Builder
from kernelforge.spec import find_specs
from kernelforge.store.cache import Cache
from kernelforge.targets import TARGETS
from tests.helpers import OPS, add_entry, build, cli, entry_for, environment, python, write_spec

GLA = "op: gla_decode, dtypes: float16, shapes: {batch: 1..2, heads: 2, dim_k: 16, dim_v: 16}"


def serves(cache, cols):
    a = torch.randn(3, cols)
    kernels = kernelforge.load(cache)
    return kernels.supports("add", a, a) and torch.equal(kernels.add(a, a), a + a)


def libraries(cache):
    return {library.filename: Cache(cache).read_library(library) for library in Cache(cache).current().libraries}


def start_build(cache, spec):
    command = [sys.executable, "-m", "kernelforge", "build", spec, "--target", "cpu", "--cache", cache]
    return subprocess.Popen(command, env=environment(), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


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


@pytest.mark.parametrize("chip", ["cpu", "sm_90a"])
def test_order_folder_and_jobs_do_not_change_the_bytes(tmp_path, chip):
    one, two = write_spec(tmp_path, "one", add_entry(dtype="float16"), GLA), write_spec(tmp_path, "two", add_entry(16))
    cold, incremental = tmp_path / "cold", tmp_path / 'it\'s "é" $HOME' / "incremental"
    release = build(cold, one, two, target=chip)["release"]
    build(incremental, two, target=chip)
    assert build(incremental, one, "-j", 1, target=chip)["release"] == release
    assert libraries(cold) == libraries(incremental)


def test_the_built_in_specs_have_current_h100_records(cache):
    planned = Builder(Cache(cache)).plan([(spec, TARGETS["sm_90a"]) for spec in find_specs([])])
    choices = [bucket.choice for served in planned.values() for item in served for bucket in item.buckets]
    assert {(choice.tuned_on, choice.stale) for choice in choices} == {("NVIDIA H100 80GB HBM3", False)}


def test_a_built_in_variant_of_each_op_compiles_for_each_gpu_and_needs_few_libraries(cache, tmp_path):
    chips = ["sm_80", "sm_89", "sm_90a", "sm_100a", "sm_120a"]
    targets = [word for chip in chips for word in ("--target", chip)]
    keys = {request.variant.op: request.variant.highest for spec in find_specs([]) for request in spec.requests}
    gemm = "op: grouped_gemm, dtypes: bfloat16, options: {layout: tt}, shapes: {rows: 999, groups: 2, n: 8, k: 8}"
    cli("build", write_spec(tmp_path, "model", *map(entry_for, keys.values()), gemm), *targets, "--cache", cache)
    built = [(library.op, library.target) for library in Cache(cache).current().libraries]
    assert built == [(op, chip) for op in OPS for chip in sorted(chips)]
    for path in (cache / "libraries").iterdir():
        dynamic = subprocess.run(["readelf", "-d", path], capture_output=True, text=True, check=True).stdout
        needed = {line.split("[")[1].split(".")[0] for line in dynamic.splitlines() if "NEEDED" in line}
        assert needed <= {"libc", "libdl", "libpthread", "libtvm_ffi"}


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
def test_a_failed_build_names_the_kernel_and_leaves_the_release(sample_ops, cache, tmp_path, strategy, chip, messages):
    release = build(cache, write_spec(tmp_path, "good", add_entry()))["release"]
    spec = write_spec(
        tmp_path, "bad", f"op: twice, dtypes: float32, strategies: {strategy}, shapes: {{rows: 1, cols: 64}}"
    )
    stderr = cli("build", spec, "--target", chip, "--cache", cache, status=1).stderr
    assert all(message in stderr for message in messages), stderr
    assert kernelforge.load(cache).release == release


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage", [truncate, flip, lambda path: path.unlink()], ids=["truncated", "flipped", "deleted"]
)
@pytest.mark.parametrize("folder", ["libraries", "releases"])
def test_a_damaged_file_is_named_and_then_repaired(cache, tmp_path, folder, damage):
    spec = write_spec(tmp_path, "model", add_entry())
    release = build(cache, spec)["release"]
    (path,) = (cache / folder).iterdir()
    damage(path)
    damage(next((cache / "objects").iterdir()))
    with pytest.raises(CacheError, match=f"{path.name} is damaged"):
        kernelforge.load(cache)
    assert build(cache, spec)["release"] == release
    assert serves(cache, 8)


def test_any_build_repairs_the_library_of_another_spec(cache, tmp_path):
    build(cache, write_spec(tmp_path, "one", add_entry()))
    flip(next((cache / "libraries").iterdir()))
    build(cache, write_spec(tmp_path, "two", GLA))
    assert serves(cache, 8)


def test_a_newer_format_is_refused_by_name_and_left_alone(cache, tmp_path):
    spec = write_spec(tmp_path, "model", add_entry())
    build(cache, spec)
    (cache / "format.json").write_text('{"format": 2}')
    with pytest.raises(CacheError, match="has format 2, and this kernelforge reads up to format 1"):
        kernelforge.load(cache)
    assert "has format 2" in cli("build", spec, "--target", "cpu", "--cache", cache, status=1).stderr
    assert (cache / "format.json").read_text() == '{"format": 2}'


def test_eight_racing_builders_all_end_up_served(cache, tmp_path):
    # With the kernel compiled already, the builders reach the publishing step together.
    build(cache, write_spec(tmp_path, "first", add_entry(100)))
    builders = [start_build(cache, write_spec(tmp_path, f"spec{cols}", add_entry(cols))) for cols in range(1, 9)]
    for builder in builders:
        stderr = builder.communicate(timeout=300)[1]
        assert builder.returncode == 0, stderr
    assert all(serves(cache, cols) for cols in (*range(1, 9), 100))


def test_a_build_killed_while_it_writes_leaves_the_release_whole(cache, tmp_path):
    build(cache, write_spec(tmp_path, "old", add_entry(8)))
    spec = write_spec(tmp_path, "new", add_entry(16))
    program = """
        import itertools, os, sys
        from kernelforge.cli import main
        syncs = itertools.count()
        os.fsync = lambda _: next(syncs) == int(sys.argv[3]) and os._exit(0)
        main(["build", sys.argv[1], "--target", "cpu", "--cache", sys.argv[2]])
    """
    served_new = []
    # A library, a manifest and a generation are each synced before their rename, and their folder after it.
    for fatal_sync in range(6):
        copy = shutil.copytree(cache, tmp_path / f"copy{fatal_sync}")
        assert "release" not in python(program, spec, copy, fatal_sync)
        assert serves(copy, 8)
        served_new.append(serves(copy, 16))
        build(copy, spec)
        assert serves(copy, 16)
    assert served_new == [False] * 5 + [True]
