"""Prints what the plug-in makes of the installed vLLM, with no engine: whether it registers, and reads each model."""

import json
import sys
import tempfile

import torch

from tests.vllm_plugin.no_gpu import pretend_libraries


def make_model(config):
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    with set_default_torch_dtype(torch.bfloat16):
        model = initialize_model(config)
    for layer in model.modules():
        if isinstance(layer, Attention):
            layer.kv_cache = torch.empty(2, layer.num_kv_heads, 16, 2 * layer.head_size)
    return model


@torch.inference_mode()
def describe(config, model):
    from kernelforge.integrations.vllm import attention, features, products, step, structure
    from kernelforge.integrations.vllm.plan import LeftToVllm

    try:
        decoder = structure.read_decoder(step.find_backbone(model), torch.bfloat16)
        step.check(config, decoder)
    except LeftToVllm as reason:
        return str(reason)
    mixer = next(block.mixer for block in decoder.blocks if isinstance(block.mixer, structure.SelfAttention))
    reasons = [
        features.against_engine(config, batch_invariant=False),
        features.against_step(config, breakable_graphs=False),
        attention.reason_to_leave(config, mixer.attention),
        products.reason_to_leave(model.lm_head),
    ]
    return next(filter(None, reasons), f"{len(decoder.blocks)} blocks, q_norm: {mixer.q_norm is not None}")


def reasons_to_leave_experts(config):
    from kernelforge.integrations.vllm.experts import reason_to_leave

    compilation = config.compilation_config
    return [reason_to_leave(compilation.static_forward_context[name]) for name in compilation.static_all_moe_layers]


def make_configs(folders):
    from vllm import EngineArgs, distributed
    from vllm.config import set_current_vllm_config

    configs = [EngineArgs(model=folder, skip_tokenizer_init=True).create_engine_config() for folder in folders]
    # Only a mixture's config makes every group.
    mixture = next(config for config in configs if config.model_config.is_moe)
    with tempfile.TemporaryDirectory() as scratch, set_current_vllm_config(mixture):
        distributed.init_distributed_environment(1, 0, f"file://{scratch}/group", 0, "gloo")
        distributed.initialize_model_parallel()
    return configs


def main(folders):
    pretend_libraries()
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    from kernelforge.integrations.vllm import hooks

    found = {"registered before": hasattr(WorkerWrapperBase, "kernelforge_counters")}
    configs = make_configs(folders)
    found["registered"] = hasattr(WorkerWrapperBase, "kernelforge_counters")
    hooks.check()
    found["models"] = [describe(config, make_model(config)) for config in configs]
    found["experts"] = [reason for config in configs for reason in reasons_to_leave_experts(config)]
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1:])
