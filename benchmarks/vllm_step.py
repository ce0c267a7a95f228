"""vLLM's decode step and time to the first token, stock and with the plug-in, on dummy weights.

Usage: python -m benchmarks.vllm_step --cache CACHE [--json FILE] [--logs FOLDER] [MODEL...]

The cache must hold the models' built-in specs. Engines start side by side, as many as fit in the GPU's memory, and then
take turns. Each figure is the median over the rounds. An FP8 model's engine fails unless vLLM gave its dense products
to DeepGEMM.

Dummy weights are the same in every layer. To let more engines fit, a mixture's layers take turns with a few copies of
their experts, which changes no value. Far more is read between two turns of a copy than the L2 cache holds.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.common import scratch
from benchmarks.vllm_engines import Engine, EngineFailure
from benchmarks.vllm_timer import CONTEXT, EXPERT_COPIES, NEW_TOKENS, TIMED_STEPS, WARM_STEPS

_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "hidden_act": "silu",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "tie_word_embeddings": False,
}
_QWEN3 = {**_LLAMA, "vocab_size": 151936, "max_position_embeddings": 40960, "rms_norm_eps": 1e-6, "rope_theta": 1e6}
MODELS: dict[str, dict[str, Any]] = {
    "llama-3-8b": _LLAMA,
    "llama-3.2-1b": {
        **_LLAMA,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    "qwen3-8b": {
        **_QWEN3,
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
    },
    # These two have 48 layers when whole.
    "qwen3-30b-a3b": {
        **_QWEN3,
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "qwen3-next": {
        **_QWEN3,
        "architectures": ["Qwen3NextForCausalLM"],
        "model_type": "qwen3_next",
        "hidden_size": 2048,
        "intermediate_size": 5120,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e7,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 3,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "norm_topk_prob": True,
    },
}
_FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "weight_block_size": [128, 128],
    "modules_to_not_convert": ["lm_head", *(f"model.layers.{layer}.mlp.gate" for layer in range(48))],
}
MODELS |= {f"{name}-fp8": {**MODELS[name], "quantization_config": _FP8} for name in ("qwen3-8b", "qwen3-30b-a3b")}
SIDES = ("stock", "plugin")
#: An engine's activations, graphs and CUDA context.
_OTHER_BYTES = 2.5e9


def _token_bytes(config: dict[str, Any]) -> int:
    """One token's keys and values, in all layers."""
    return int(4 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"])


def _cache_bytes(config: dict[str, Any], batch: int) -> int:
    """At this context, a DeltaNet's states take less room than attention's keys and values would."""
    return _token_bytes(config) * (batch + 1) * (CONTEXT + NEW_TOKENS + 32)


def _weight_bytes(config: dict[str, Any], experts: float, embeddings: int) -> float:
    """Of the layers' products, with so many experts in all of a mixture's layers together, and so many embeddings."""
    layers = config["num_hidden_layers"]
    rows = layers * 2 * (config["num_attention_heads"] + config["num_key_value_heads"]) * config["head_dim"]
    if "num_experts" in config:
        rows += 3 * experts * config["moe_intermediate_size"]
    else:
        rows += layers * 3 * config["intermediate_size"]
    column_bytes = (1 if "quantization_config" in config else 2) * rows + 2 * embeddings * config["vocab_size"]
    return float(column_bytes * config["hidden_size"])


def _engine_bytes(config: dict[str, Any], batch: int, expert_copies: int) -> float:
    experts = min(config["num_hidden_layers"], expert_copies) * config.get("num_experts", 0)
    weights = _weight_bytes(config, experts, 1 if config["tie_word_embeddings"] else 2)
    return weights + _cache_bytes(config, batch) + _OTHER_BYTES


def step_bytes(config: dict[str, Any], batch: int, experts_read: float = 0) -> float:
    """What a timed step must read: its products' weights, the LM head, and each sequence's keys and values.

    It is for models whose every layer has attention. `experts_read` is how many experts a layer's tokens choose.
    """
    context = CONTEXT + WARM_STEPS + TIMED_STEPS // 2
    return _weight_bytes(config, config["num_hidden_layers"] * experts_read, 1) + batch * context * _token_bytes(config)


def waves(models: Sequence[str], batch: int, gigabytes: float, expert_copies: int) -> list[list[str]]:
    """The models in order, in groups whose engines fit in memory together."""
    groups: list[list[str]] = []
    pairs = {model: 2 * _engine_bytes(MODELS[model], batch, expert_copies) for model in models}
    for model in models:
        if groups and sum(pairs[each] for each in [*groups[-1], model]) < gigabytes * 1e9:
            groups[-1].append(model)
        else:
            groups.append([model])
    return groups


def _start(model: str, side: str, arguments: argparse.Namespace) -> Engine:
    folder, batch = scratch(), max(arguments.batches)
    (folder / "config.json").write_text(json.dumps(MODELS[model]))
    options = {
        "model": str(folder),
        "load_format": "dummy",
        "max_model_len": 2 * CONTEXT,
        "max_num_seqs": batch,
        "max_num_batched_tokens": 8 * CONTEXT,
        "kv_cache_memory_bytes": _cache_bytes(MODELS[model], batch),
        # With the cache's size given, this is only the share that must be free as the engine starts.
        "gpu_memory_utilization": 0.02,
        "compilation_config": {"cudagraph_capture_sizes": arguments.batches},
        # The default compiles its kernels with nvcc as the engine starts. Decode steps use neither.
        "additional_config": {"gdn_prefill_backend": "triton"},
    }
    cache = arguments.cache if side == "plugin" else None
    variables = {EXPERT_COPIES: str(arguments.expert_copies)} if "num_experts" in MODELS[model] else {}
    return Engine("benchmarks.vllm_timer", scratch() / side, cache, options, **variables)


class Race:
    """One model's two engines. One that fails drops out, and the other goes on."""

    def __init__(self, model: str, arguments: argparse.Namespace) -> None:
        self.model, self.engines = model, {side: _start(model, side, arguments) for side in SIDES}
        self.results: dict[str, dict[str, Any]] = {side: {} for side in SIDES}

    def ask(self, method: str, *arguments: Any, reverse: bool = False) -> dict[str, Any]:
        answers = {}
        for side in SIDES[::-1] if reverse else SIDES:
            try:
                if "failure" not in self.results[side]:
                    answers[side] = self.engines[side].call(method, *arguments)
            except EngineFailure as failure:
                self.results[side]["failure"] = str(failure)
                print(f"{self.model}, {side}: {failure}")
        return answers

    def note_fp8_backends(self) -> None:
        for side, backends in self.ask("fp8_backends").items():
            self.results[side]["FP8 backends"] = backends
            print(f"{self.model} FP8 backends, {side}: {', '.join(backends)}")

    def compare(self, figure: str, rounds: Sequence[dict[str, float]]) -> None:
        times = {side: [each[side] for each in rounds if side in each] for side in SIDES}
        medians = {side: statistics.median(each) for side, each in times.items() if each}
        for side, median in medians.items():
            self.results[side][figure] = {"median": median, "rounds": times[side]}
        ratio = f"  {medians['stock'] / medians['plugin']:.3f}x" if len(medians) == 2 and medians["plugin"] else ""
        print(f"{self.model} {figure}: " + "  ".join(f"{side} {ms:.3f}" for side, ms in medians.items()) + ratio)

    def time(self, batches: Sequence[int], rounds: int) -> None:
        for batch in batches:
            steps = [self.ask("step_ms", batch, reverse=turn % 2 == 1) for turn in range(rounds)]
            self.compare(f"step ms at batch {batch}", steps)
            config = MODELS[self.model]
            experts = dict.fromkeys(SIDES, config.get("num_experts_per_tok", 0))
            if "num_experts" in config and batch > 1:
                self.compare(f"experts that a layer read at batch {batch}", [experts := self.ask("experts_read")])
            if "layer_types" not in config:
                least = {side: step_bytes(config, batch, read) / 1e9 for side, read in experts.items()}
                self.compare(f"GB that a step must read at batch {batch}", [least])
        firsts = [self.ask("first_token_ms", 10**6 + turn, reverse=turn % 2 == 1) for turn in range(3 + 6 * rounds)]
        self.compare("first token ms", firsts[3:])
        for side, counts in self.ask("counters").items():
            self.results[side]["counters"] = counts
            print(f"{self.model} counters, {side}: {counts}")

    def profile(self, batches: Sequence[int]) -> None:
        """It comes last, since the profiler slows every later launch of its process."""
        for batch in batches:
            profiles = self.ask("profile", batch, MODELS[self.model]["num_hidden_layers"])
            self.compare(f"GPU ms at batch {batch}", [{side: each["gpu"] / 1e3 for side, each in profiles.items()}])
            for side, profile in profiles.items():
                self.results[side][f"profile at batch {batch}"] = profile


def _show_profiles(model: str, results: dict[str, dict[str, Any]]) -> None:
    for side in SIDES:
        for title, profile in results[side].items():
            if title.startswith("profile"):
                print(f"\n{model}, {side}, {title}\n  calls  us each  us added to the union")
                for each in profile["kernels"][:12]:
                    print(f"{each['calls']:7.1f} {each['duration']:8.1f} {each['exposed']:8.1f}  {each['name'][:70]}")
                print("  start      end  of the launches around one layer")
                for start, end, name in profile["order"]:
                    print(f"{start:7.1f} {end:8.1f}  {name[:70]}")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}; by default, all")
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--json", type=Path, help="every figure and profile, written anew after each measurement")
    parser.add_argument("--logs", type=Path, help="a folder for each engine's log")
    parser.add_argument("--batches", type=lambda text: sorted(map(int, text.split(","))), default=[1, 8, 64])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gigabytes", type=float, default=78, help="the GPU memory that the engines may take together")
    parser.add_argument("--expert-copies", type=int, default=4, help="how many layers have experts of their own")
    parser.add_argument("--profiles", action="store_true", help="also print the profiles")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(MODELS):
        parser.error(f"there is no model {', '.join(sorted(unknown))}; there are {', '.join(MODELS)}")
    return arguments


def _run_wave(races: Sequence[Race], arguments: argparse.Namespace, results: dict[str, Any]) -> None:
    def save() -> None:
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1))

    began = time.monotonic()
    # An engine that is still starting would disturb another's timing.
    for race in races:
        race.ask("counters")
        if "quantization_config" in MODELS[race.model]:
            race.note_fp8_backends()
        for line in race.engines["plugin"].log().splitlines():
            if "kernelforge:" in line or "kernelforge is off" in line:
                print(f"{race.model} {line[line.index('kernelforge') :]}")
    print(f"started in {time.monotonic() - began:.0f} s")
    for race in races:
        race.time(arguments.batches, arguments.rounds)
        save()
    for race in races:
        race.profile(arguments.batches)
        save()


def main() -> None:
    arguments, results = _parse(), {}
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    models = arguments.models or list(MODELS)
    for wave in waves(models, max(arguments.batches), arguments.gigabytes, arguments.expert_copies):
        races = [Race(model, arguments) for model in wave]
        results.update({race.model: race.results for race in races})
        try:
            _run_wave(races, arguments, results)
        finally:
            for race in races:
                for side, engine in race.engines.items():
                    engine.close()
                    if arguments.logs:
                        arguments.logs.mkdir(parents=True, exist_ok=True)
                        (arguments.logs / f"{race.model}-{side}.log").write_text(engine.log())
    if arguments.profiles:
        for model, sides in results.items():
            _show_profiles(model, sides)
    if any("failure" in side for sides in results.values() for side in sides.values()):
        sys.exit("an engine failed: see above")


if __name__ == "__main__":
    main()
