"""Changes one thing at a time in a real Qwen3-Next, and prints why the plug-in leaves it, by words that must say so."""

import json
import operator
import sys
from types import SimpleNamespace
from unittest import mock

import torch

from tests.vllm_plugin.describe import describe, make_configs, make_model
from tests.vllm_plugin.no_gpu import pretend_libraries

_RUNNER = "mlp.experts"
_ROUTED, _PARALLEL = f"{_RUNNER}.routed_experts", f"{_RUNNER}.moe_config.moe_parallel_config"


class Other(torch.nn.Module):
    pass


#: A path from the first DeltaNet's block, and a value for it.
_CHANGES = {
    "EPLB": (f"{_PARALLEL}.enable_eplb", True),
    "expert parallelism": (f"{_PARALLEL}.use_ep", True),
    "data parallelism": (f"{_PARALLEL}.dp_size", 2),
    "sequence parallelism": (f"{_PARALLEL}.sp_size", 2),
    "router is a Other": (f"{_RUNNER}.router", Other()),
    "scores by sigmoid": (f"{_RUNNER}.router.scoring_func", "sigmoid"),
    "replaced their routing": (f"{_RUNNER}.router._compute_routing", print),
    "a scaling factor": (f"{_RUNNER}.routed_scaling_factor", 2.5),
    "router has a scaling": (f"{_ROUTED}.routed_scaling_factor", 2.5),
    "transformed": (f"{_RUNNER}.routed_output_transform", print),
    "biases": (f"{_RUNNER}.moe_config.has_bias", True),
    "activation is GELU": (f"{_ROUTED}.activation", SimpleNamespace(name="GELU")),
    "clamped": (f"{_ROUTED}.swiglu_limit", 7.0),
    "multiply their inputs": (f"{_ROUTED}.apply_router_weight_on_input", True),
    "quantised": (f"{_ROUTED}.quant_method", Other()),
    "backend is CUTLASS": (f"{_ROUTED}.quant_method.unquantized_backend", SimpleNamespace(name="CUTLASS")),
    "shared expert has no gate": ("mlp.shared_expert.expert_gate", None),
    "hooked its RMSNormGated": ("linear_attn.norm._forward_hooks", {0: print}),
    "not interleaved": ("linear_attn.gqa_interleaved_layout", False),
    "convolution's activation": ("linear_attn.activation", "gelu"),
    "norm's gate is sigmoid": ("linear_attn.norm.activation", "sigmoid"),
    "after its gate": ("linear_attn.norm.norm_before_gate", False),
    "mamba_cache_mode is all": ("linear_attn.cache_config.mamba_cache_mode", "all"),
}


def main(folder):
    pretend_libraries()
    (config,) = make_configs([folder])
    model = make_model(config)
    first, second = model.model.layers[:2]
    found = {}
    for named, (path, value) in _CHANGES.items():
        owner_path, name = path.rsplit(".", 1)
        owner = operator.attrgetter(owner_path)(first)
        with mock.patch.dict(owner._modules if name in getattr(owner, "_modules", ()) else vars(owner), {name: value}):
            found[named] = describe(config, model)

    project = second.self_attn._project_qkv_gate

    def gated_by_its_query(qkv, positions):
        q, k, v, _ = project(qkv, positions)
        return q, k, v, qkv[:, : 2 * q.shape[1]].unflatten(1, (-1, 2, second.self_attn.head_dim))[:, :, 0].flatten(1)

    with mock.patch.object(second.self_attn, "_project_qkv_gate", gated_by_its_query):
        found["gives aten.sigmoid.default other inputs"] = describe(config, model)
    found["unchanged"] = describe(config, model)
    assert second.self_attn.use_fused_qk_norm_rope_gate
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
