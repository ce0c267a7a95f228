"""The plug-in's switch, refusals and log, and the benchmark's arithmetic. None of these needs vLLM."""

import logging
import os
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch

import kernelforge
from benchmarks import vllm_step
from benchmarks.vllm_engines import ENTRY_POINT
from benchmarks.vllm_timer import Launch, summarise
from kernelforge.integrations.vllm import SWITCH, features, plan, register
from kernelforge.runtime.interception.command import environment
from tests.helpers import ROOT, build, cli, python, write_spec


def test_a_step_must_read_the_weights_but_for_the_embedding_and_the_unchosen_experts():
    """By their model cards, Llama-3-8B has 8.03 billion weights, and Qwen3-30B-A3B uses 3.3 billion for a token."""
    llama, mixture = vllm_step.MODELS["llama-3-8b"], vllm_step.MODELS["qwen3-30b-a3b"] | {"num_hidden_layers": 48}
    assert vllm_step.step_bytes(llama, 0) / 2 + 128256 * 4096 == pytest.approx(8.03e9, rel=1e-3)
    assert vllm_step.step_bytes(mixture, 0, 8) / 2 + 151936 * 2048 == pytest.approx(3.3e9, rel=2e-2)
    assert vllm_step.step_bytes(llama, 2) - vllm_step.step_bytes(llama, 0) == 2 * 1064 * 128 * 1024


def test_the_package_declares_the_entry_point():
    declared = f'[project.entry-points."vllm.general_plugins"]\nkernelforge = "{ENTRY_POINT}"\n'
    assert declared in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize("switch", [None, "0"])
def test_switched_off_it_imports_nothing_more(switch):
    code = f"""
        import pkgutil, sys
        pkgutil.resolve_name({ENTRY_POINT!r})()
        print([name for name in sys.modules if name in ("torch", "vllm") or ".integrations.vllm." in name])
    """
    assert python(code, KERNELFORGE_VLLM=switch) == "[]\n"


def test_run_switches_it_on_unless_the_user_says_no_and_record_does_not(monkeypatch, tmp_path):
    monkeypatch.delenv(SWITCH, raising=False)
    assert environment("raise", None, None)[SWITCH] == environment("fallback", tmp_path, tmp_path)[SWITCH] == "1"
    assert SWITCH not in environment(None, None, tmp_path)
    monkeypatch.setenv(SWITCH, "0")
    assert environment("raise", None, None)[SWITCH] == "0"


@pytest.fixture
def wrapper_class(monkeypatch):
    """Of a vLLM that has the first hook, and nothing else."""

    class WorkerWrapperBase:
        worker = SimpleNamespace(rank=0)

        def initialize_from_config(self, configs):
            configs.append("initialised")

    for name in ("vllm", "vllm.v1", "vllm.v1.worker", "vllm.v1.worker.worker_base"):
        monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
        module.__version__, module.WorkerWrapperBase = "9.9", WorkerWrapperBase
    monkeypatch.setenv(SWITCH, "1")
    yield WorkerWrapperBase
    sys.modules.pop("kernelforge.integrations.vllm.startup", None)


@pytest.fixture(scope="module")
def norms(tmp_path_factory):
    folder = tmp_path_factory.mktemp("norms")
    build(folder, write_spec(folder, "norm", "op: rms_norm, dtypes: float32, shapes: {rows: 2..5, cols: 8}"))
    return folder


def start(wrapper_class, caplog):
    """Returns the one record that was logged."""
    wrapper, configs = wrapper_class(), []
    with caplog.at_level(logging.INFO, "vllm.kernelforge"):
        register()
        register()
        wrapper.initialize_from_config(configs)
    assert (configs, wrapper.kernelforge_counters()) == (["initialised"], {})
    (record,) = caplog.records
    return record


def test_a_vllm_without_the_first_hook_gets_one_warning_in_all_its_processes(wrapper_class, caplog):
    del wrapper_class.initialize_from_config
    register()
    register()
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert os.environ[SWITCH] == "0"


def test_a_vllm_without_the_later_hooks_gets_one_warning(wrapper_class, caplog, monkeypatch, norms):
    monkeypatch.setenv("KERNELFORGE_CACHE", str(norms))
    record = start(wrapper_class, caplog)
    assert record.levelname == "WARNING"
    assert "its hooks do not fit vLLM 9.9" in record.message


def test_a_release_with_none_of_the_ops_leaves_vllm_alone(wrapper_class, caplog, monkeypatch, seeded):
    monkeypatch.setenv("KERNELFORGE_CACHE", str(seeded))
    record = start(wrapper_class, caplog)
    assert record.levelname == "INFO"
    assert "has none of rms_norm" in record.message


def test_a_release_that_is_not_trusted_stops_the_worker(wrapper_class, caplog, monkeypatch, seeded, tmp_path):
    cli("keygen", tmp_path / "team")
    monkeypatch.setenv("KERNELFORGE_TRUST", str(tmp_path / "team.pub"))
    monkeypatch.setenv("KERNELFORGE_CACHE", str(seeded))
    with pytest.raises(kernelforge.CacheError, match="it has no signature"):
        start(wrapper_class, caplog)
    cli("push", seeded, "--sign", tmp_path / "team.key")
    assert "has none of rms_norm" in start(wrapper_class, caplog).message


def test_an_absent_cache_is_a_warning(wrapper_class, caplog):
    record = start(wrapper_class, caplog)
    assert record.levelname == "WARNING"
    assert "kernelforge build" in record.message


def test_a_plan_finds_the_batches_that_the_release_serves(norms):
    made = plan.Plan(kernelforge.load(norms), 8)
    assert made.served("rms_norm", lambda rows: [torch.empty(rows, 8), torch.empty(8)]) == {2, 3, 4, 5}
    assert not made.served("rms_norm", lambda rows: [torch.empty(rows, 9), torch.empty(9)])
    assert not made.served("linear", lambda rows: [torch.empty(rows, 8), torch.empty(8, 8)])


def test_a_release_from_before_an_op_gained_a_keyword_does_not_serve_a_call_with_it(norms):
    made = plan.Plan(kernelforge.load(norms), 8)
    assert made.served("rms_norm", lambda rows: [torch.empty(rows, 8), torch.empty(8)], offset=1.0)
    assert not made.served("rms_norm", lambda rows: [torch.empty(rows, 8), torch.empty(8)], newer=1.0)


def test_products_end_at_their_limit_whatever_the_release_has():
    made = plan.Plan(SimpleNamespace(linear=None, supports=lambda op, x: len(x) != 3), 8)
    served = made.served("linear", lambda rows: [torch.empty(rows)], most=4)
    for _ in range(2):
        made.note(plan.Need("product", "linear", "n=1", served, most=4), reached=frozenset({1, 2, 3}))
    assert made.lines() == [
        "product (x2): linear took batches of 1..2; left 3 to vLLM: the release has no linear for n=1;"
        " left 4 to vLLM: the decode step is vLLM's; left 5..8 to vLLM: linear takes at most 4 rows"
    ]


def test_a_small_weight_is_left_to_cublas_sooner():
    weights = [torch.empty(n, 2048, dtype=torch.bfloat16, device="meta") for n in (3072, 16384)]
    assert list(map(plan.most_product_rows, weights)) == [16, 64]


def plain_engine():
    def mode(name):
        return lambda: SimpleNamespace(name=name)

    impl = SimpleNamespace(attn_type="decoder", kv_cache_dtype="auto", logits_soft_cap=0, sinks=None, alibi_slopes=None)
    return SimpleNamespace(
        layer=SimpleNamespace(impl=impl, kv_sharing_target_layer_name=None, head_size=64, head_size_v=64),
        lora_config=None,
        speculative_config=None,
        parallel_config=SimpleNamespace(
            decode_context_parallel_size=1,
            prefill_context_parallel_size=1,
            pipeline_parallel_size=1,
            use_ubatching=False,
        ),
        offload_config=SimpleNamespace(
            uva=SimpleNamespace(cpu_offload_gb=0), prefetch=SimpleNamespace(offload_group_size=0)
        ),
        model_config=SimpleNamespace(
            runner_type="generate",
            is_diffusion=False,
            is_mm_prefix_lm=False,
            rswa_window=None,
            is_multimodal_model=False,
            enable_prompt_embeds=False,
        ),
        compilation_config=SimpleNamespace(
            cudagraph_mode=SimpleNamespace(mixed_mode=mode("PIECEWISE"), decode_mode=mode("FULL")),
            mode=SimpleNamespace(name="VLLM_COMPILE"),
        ),
    )


def reason_for(config):
    return (
        features.against_engine(config, batch_invariant=False)
        or features.against_attention(config, config.layer)
        or features.against_step(config, breakable_graphs=False)
    )


@pytest.mark.parametrize(
    ("path", "value", "named"),
    [
        ("lora_config", object(), "LoRA"),
        ("speculative_config", object(), "draft tokens"),
        ("parallel_config.decode_context_parallel_size", 2, "context parallelism"),
        ("parallel_config.pipeline_parallel_size", 2, "pipeline"),
        ("offload_config.uva.cpu_offload_gb", 1, "offloaded"),
        ("model_config.runner_type", "pooling", "token by token"),
        ("model_config.is_mm_prefix_lm", True, "mask"),
        ("compilation_config.cudagraph_mode.mixed_mode", lambda: SimpleNamespace(name="FULL"), "=FULL"),
        ("compilation_config.cudagraph_mode.decode_mode", lambda: SimpleNamespace(name="PIECEWISE"), "=PIECEWISE"),
        ("layer.impl.attn_type", "encoder_only", "causal"),
        ("layer.impl.kv_cache_dtype", "fp8", "quantised"),
        ("layer.impl.logits_soft_cap", 50.0, "soft cap"),
        ("layer.impl.sinks", torch.zeros(8), "sinks"),
        ("layer.impl.alibi_slopes", torch.zeros(8), "ALiBi"),
        ("layer.kv_sharing_target_layer_name", "layers.0", "shares"),
    ],
)
def test_each_feature_that_is_not_computed_is_named(path, value, named):
    owner = config = plain_engine()
    assert reason_for(config) is None
    *owners, name = path.split(".")
    for each in owners:
        owner = getattr(owner, each)
    setattr(owner, name, value)
    assert named in reason_for(config)


def test_gpu_time_counts_overlapping_kernels_once():
    launches = [Launch(0, 10, "a"), Launch(2, 4, "b"), Launch(8, 13, "b"), Launch(20, 21, "a")]
    profile = summarise(launches, steps=2, layers=1)
    assert profile["gpu"] == 7
    assert profile["kernels"][1] == {"name": "b", "calls": 1, "duration": 3.5, "exposed": 1.5}


def test_the_benchmark_starts_together_only_the_engines_that_fit():
    dense, mixtures = ["llama-3-8b", "llama-3.2-1b", "qwen3-8b"], ["qwen3-30b-a3b", "qwen3-next"]
    assert vllm_step.waves(dense, 64, 78, 4) == [dense[:2], dense[2:]]
    assert vllm_step.waves(mixtures, 64, 78, 4) == [mixtures]
    assert vllm_step.waves(mixtures, 64, 78, 8) == [mixtures[:1], mixtures[1:]]
    assert vllm_step.waves(["qwen3-8b-fp8", "qwen3-30b-a3b-fp8"], 64, 78, 4) == [["qwen3-8b-fp8", "qwen3-30b-a3b-fp8"]]
