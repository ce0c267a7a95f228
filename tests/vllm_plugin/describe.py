"""Prints what the plug-in makes of the installed vLLM, with no engine: whether it registers, and reads each model."""

import json
import sys
import tempfile

import torch

from tests.vllm_plugin.no_gpu import pretend_libraries


def describe(config):
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    from kernelforge.integrations.vllm import attention, features, products, step, structure
    from kernelforge.integrations.vllm.plan import LeftToVllm

    with set_default_torch_dtype(torch.bfloat16):
        model = initialize_model(config)
    try:
        decoder = structure.read_decoder(step.find_backbone(model), torch.bfloat16)
    except LeftToVllm as reason:
        return str(reason)
    for block in decoder.blocks:
        layer = block.attention
        layer.kv_cache = torch.empty(2, layer.num_kv_heads, 16, 2 * layer.head_size)
    step.check(config, decoder)
    reasons = [
        features.against_engine(config, batch_invariant=False),
        features.against_step(config, breakable_graphs=False),
        attention.reason_to_leave(config, layer),
        products.reason_to_leave(model.lm_head),
    ]
    return next(filter(None, reasons), f"{len(decoder.blocks)} blocks, q_norm: {block.q_norm is not None}")


def main(folders):
    pretend_libraries()
    from vllm import EngineArgs, distributed
    from vllm.config import set_current_vllm_config
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    from kernelforge.integrations.vllm import hooks

    found = {"registered before": hasattr(WorkerWrapperBase, "kernelforge_counters")}
    configs = [EngineArgs(model=folder, skip_tokenizer_init=True).create_engine_config() for folder in folders]
    found["registered"] = hasattr(WorkerWrapperBase, "kernelforge_counters")
    hooks.check()
    with tempfile.TemporaryDirectory() as scratch:
        with set_current_vllm_config(configs[0]):
            distributed.init_distributed_environment(1, 0, f"file://{scratch}/group", 0, "gloo")
            distributed.initialize_model_parallel()
        found["models"] = [describe(config) for config in configs]
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1:])
