"""Putting a release's kernels into one worker of vLLM, and saying what was taken."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import torch
import vllm

from kernelforge.errors import KernelForgeError
from kernelforge.integrations.vllm import hooks
from kernelforge.integrations.vllm.features import against_engine
from kernelforge.integrations.vllm.plan import Plan
from kernelforge.runtime.kernels import Kernels, load
from kernelforge.store import trust

_OPS = (
    "rms_norm",
    "fused_add_rms_norm",
    "linear",
    "gated_linear",
    "rope_and_cache",
    "paged_attention",
    "topk_softmax",
    "fused_moe",
    "linear_fp8",
    "gated_linear_fp8",
    "fused_moe_fp8",
)
_OFF = "kernelforge is off, and vLLM runs as usual: %s"


def _make_plan(kernels: Kernels, worker: Any, logger: logging.Logger) -> Plan:
    hooks.check()
    config = worker.vllm_config
    plan = Plan(kernels, config.scheduler_config.max_num_seqs, config.scheduler_config.max_num_batched_tokens)
    # These import vLLM's insides, which a version that does not fit may lack.
    from vllm import envs

    from kernelforge.integrations.vllm.attention import take_attention
    from kernelforge.integrations.vllm.experts import take_experts
    from kernelforge.integrations.vllm.products import take_heads
    from kernelforge.integrations.vllm.step import take_step

    if reason := against_engine(config, batch_invariant=envs.VLLM_BATCH_INVARIANT):
        plan.note_left("every layer", reason)
        return plan
    kernels.preload(worker.device)
    with torch.inference_mode():
        take_attention(plan, worker)
        take_experts(plan, worker, logger)
        take_step(plan, worker)
        take_heads(plan, worker)
    plan.note_left("prompts", "a batch with more than one token of any sequence runs vLLM's own graph")
    return plan


def start(worker: Any, logger: logging.Logger) -> Mapping[str, int]:
    """Returns the counters, which go on counting. Whatever goes wrong here, the worker stays as vLLM made it.

    But whoever asks for a signature wants to hear of a release that fails it, so then a failed load stops the worker.
    """
    # The shards of one model have the same shapes, and so the same things to say.
    is_first = getattr(worker, "rank", 0) == 0
    warning, info = (logging.WARNING, logging.INFO) if is_first else (logging.DEBUG, logging.DEBUG)
    signed = load() if trust.VARIABLE in os.environ else None
    try:
        kernels = signed or load()
        if not set(_OPS) & set(dir(kernels)):
            logger.log(info, _OFF, f"release {kernels.release} has none of {', '.join(_OPS)}")
            return {}
        plan = _make_plan(kernels, worker, logger)
    except KernelForgeError as error:
        logger.warning(_OFF, error)
        return {}
    except Exception as error:
        logger.log(warning, _OFF, f"its hooks do not fit vLLM {vllm.__version__}: {type(error).__name__}: {error}")
        logger.debug("where the hooks did not fit", exc_info=True)
        return {}
    plan.apply()
    for line in [f"release {kernels.release}", *plan.lines()]:
        logger.log(info, "kernelforge: %s", line)
    return plan.counts
