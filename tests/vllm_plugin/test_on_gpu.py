"""The plug-in in real engines. With no TileLang, KERNELFORGE_VLLM_TEST_CACHE names a build of kernels.yaml."""

import importlib.util
import os
from pathlib import Path

import pytest

from benchmarks.vllm_engines import Engine
from tests.vllm_plugin import models

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs vLLM")]

#: A model and a mode. vLLM has two model runners, and uses the first for what the second lacks.
CASES = [
    ("llama", "compiled"),
    ("llama", "eager"),
    ("qwen3", "compiled"),
    ("qwen3", "eager"),
    ("mistral", "first-runner"),
]
_MODULE = "tests.vllm_plugin.generator"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    if prebuilt := os.environ.get("KERNELFORGE_VLLM_TEST_CACHE"):
        return Path(prebuilt)
    from kernelforge.tuner.device import find_device
    from tests.helpers import build

    cache = tmp_path_factory.mktemp("release")
    build(cache, models.SPEC, target=find_device(None).target.name)
    return cache


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("engines")


@pytest.fixture(scope="module")
def engines(release, folder):
    """By model, mode and side. They all start at once."""
    started = {}
    try:
        for name, mode in CASES:
            if not (folder / name).exists():
                models.save(name, folder / name)
            options = models.options(folder / name, eager=mode == "eager")
            variables = {"VLLM_USE_V2_MODEL_RUNNER": "0"} if mode == "first-runner" else {}
            for side, cache in (("on", release), ("off", None)):
                own = folder / f"{name}-{mode}-{side}"
                started[name, mode, side] = Engine(_MODULE, own, cache, options, **variables)
        yield started
    finally:
        for engine in started.values():
            engine.close()


@pytest.mark.parametrize(("name", "mode"), CASES)
def test_log_probabilities_are_as_near_to_float32_as_stock_vllms(engines, folder, name, mode):
    engine = engines[name, mode, "on"]
    before, sequences, after = engine.call("counters"), models.generate(engine), engine.call("counters")
    print(*models.plugin_lines(engine), before, after, sep="\n")
    models.assert_as_near(folder / name, sequences, models.generate(engines[name, mode, "off"]))
    assert any(sequence["cached"] for sequence in sequences)
    assert after.keys() == models.COUNTERS
    grown = {counter for counter in after if after[counter] > before.get(counter, 0)}
    # Graphs replay the launches that were counted as they were captured. The LM head is outside them.
    assert grown == (models.COUNTERS if mode == "eager" else {"decode_batches", "linear"})


def test_off_after_on_with_one_compile_cache_is_stock(engines, folder):
    engines["llama", "compiled", "on"].call("counters")
    shared = folder / "llama-compiled-on" / "vllm-cache"
    engine = Engine(_MODULE, folder / "after", None, models.options(folder / "llama"), VLLM_CACHE_ROOT=str(shared))
    try:
        sequences = models.generate(engine)
    finally:
        engine.close()
    assert "Directly load AOT compilation" in engine.log()
    assert models.plugin_lines(engine) == []
    assert models.files_that_call_kernelforge(shared) == []
    assert models.errors(folder / "llama", sequences).mean() < models.MOST_MEAN_ERROR
