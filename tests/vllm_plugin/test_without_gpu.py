"""The plug-in in real releases of vLLM, with `cpu` kernels and the stand-ins of no_gpu.py."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from benchmarks.vllm_engines import PRIVATE, Engine, announce_plugin
from tests.helpers import build, environment
from tests.vllm_plugin import models

pytestmark = pytest.mark.slow

TESTED, NEWEST = "0.26.0", "0.36.0"


def pip(command, *arguments):
    subprocess.run([sys.executable, "-m", "pip", command, "--quiet", "--no-deps", *map(str, arguments)], check=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    pip("install", "--no-compile", "--target", folder / "needs", "-r", Path(__file__).with_name("requirements.txt"))
    for name in models.CONFIGS:
        models.save(name, folder / name)
    return folder


def installed(folder, version):
    """The PYTHONPATH for a release, without its libraries."""
    if not (folder / version).exists():
        pip("download", "--only-binary=:all:", "--dest", folder, f"vllm=={version}")
        (path,) = folder.glob("*.whl")
        with zipfile.ZipFile(path) as wheel:
            wheel.extractall(folder / version, [name for name in wheel.namelist() if not name.endswith((".so", "-rs"))])
        path.unlink()
    return f"{folder / version}:{folder / 'needs'}"


@pytest.fixture(scope="module")
def release(folder):
    build(folder / "release", models.SPEC)
    return folder / "release"


@pytest.fixture
def start(folder, tmp_path):
    engines = []

    def start(name, cache, *, eager=True, compilation=None, **variables):
        options = models.options(folder / name, eager=eager, custom_ops=["none"], **(compilation or {}))
        options["kernel_config"] = {"ir_op_priority": {"rms_norm": ["native"], "fused_add_rms_norm": ["native"]}}
        variables = {"PYTHONPATH": installed(folder, TESTED), "OMP_NUM_THREADS": "1", **variables}
        engines.append(Engine("tests.vllm_plugin.no_gpu", tmp_path / str(len(engines)), cache, options, **variables))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


def assert_right(folder, engine):
    sequences = models.generate(engine)
    assert models.errors(folder, sequences).mean() < models.MOST_MEAN_ERROR
    return sequences


def test_a_compiled_engine_takes_every_op_and_leaves_a_stock_graph_in_the_cache(folder, release, start, tmp_path):
    shared = tmp_path / "compiled"
    on = start("qwen3", release, eager=False, VLLM_CACHE_ROOT=str(shared))
    sequences = models.generate(on)
    assert on.call("counters").keys() == models.COUNTERS
    assert any(sequence["cached"] for sequence in sequences)
    assert "kernelforge: attention (x3): paged_attention took batches of 1..8" in models.plugin_lines(on)
    assert models.files_that_call_kernelforge(shared) == []

    off = start("qwen3", None, eager=False, VLLM_CACHE_ROOT=str(shared))
    models.assert_as_near(folder / "qwen3", sequences, models.generate(off))
    assert "Directly load AOT compilation" in off.log()
    assert models.plugin_lines(off) == []


def test_a_window_is_followed_and_a_model_that_computes_more_keeps_its_step(folder, release, start):
    windowed, scaled = start("mistral", release), start("granite", release)
    assert_right(folder / "mistral", windowed)
    assert windowed.call("counters").keys() == models.COUNTERS
    assert_right(folder / "granite", scaled)
    assert scaled.call("counters").keys() == {"decode_batches", "paged_attention", "linear"}
    assert any("left to vLLM: the model computes aten.mul" in line for line in models.plugin_lines(scaled))


def test_a_misfit_gets_one_warning_and_graphs_that_serve_prompts_keep_flash_attention(folder, release, start):
    misfit = start("llama", release, NO_GPU_UNKNOWN_OPTION="1")
    one_graph = start("llama", release, eager=False, compilation={"mode": 0, "cudagraph_mode": "FULL"})
    assert_right(folder / "llama", misfit)
    assert misfit.call("counters") == {}
    (warning,) = models.plugin_lines(misfit)
    assert f"its hooks do not fit vLLM {TESTED}" in warning
    assert "temperature" in warning

    assert_right(folder / "llama", one_graph)
    assert one_graph.call("counters").keys() == {"linear"}
    assert any("left to vLLM: cudagraph_mode=FULL" in line for line in models.plugin_lines(one_graph))


@pytest.mark.skipif(sys.version_info < (3, 11), reason="the newest vLLM needs Python 3.11")
def test_it_registers_in_the_newest_release_and_its_hooks_fit(folder, tmp_path):
    announce_plugin(tmp_path)
    variables = environment(**PRIVATE, KERNELFORGE_VLLM=1, VLLM_CACHE_ROOT=tmp_path)
    variables["PYTHONPATH"] += f":{tmp_path}:{installed(folder, NEWEST)}"
    command = [sys.executable, "-m", "tests.vllm_plugin.describe", *(folder / name for name in models.CONFIGS)]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    assert (found["registered before"], found["registered"]) == (False, True)
    llama, qwen3, mistral, granite = found["models"]
    assert (qwen3, mistral) == ("3 blocks, q_norm: True", "3 blocks, q_norm: False")
    assert llama == "vLLM runs this model through its Transformers backend"
    assert granite.startswith("the model computes aten.mul")
