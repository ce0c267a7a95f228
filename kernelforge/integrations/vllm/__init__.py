"""The vLLM plug-in. Every vLLM process imports this module, so the rest is imported only once it is switched on."""

import functools
import logging
import os
from typing import Any

SWITCH = "KERNELFORGE_VLLM"

# vLLM gives a handler only to its own loggers.
logger = logging.getLogger("vllm.kernelforge")


def register() -> None:
    """The entry point in `vllm.general_plugins`. It has each worker call `start` once it has its KV cache.

    By then vLLM has compiled its own graph, and has captured no CUDA graph that it will keep.
    """
    if os.environ.get(SWITCH) != "1":
        return
    try:
        from vllm.v1.worker.worker_base import WorkerWrapperBase

        initialize = WorkerWrapperBase.initialize_from_config
    except (ImportError, AttributeError) as error:
        logger.warning("kernelforge is off, and vLLM runs as usual: its hooks do not fit this vLLM: %s", error)
        # vLLM's other processes would each repeat the warning.
        os.environ[SWITCH] = "0"
        return
    if hasattr(WorkerWrapperBase, "kernelforge_counters"):
        return

    @functools.wraps(initialize)
    def initialize_and_start(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        from kernelforge.integrations.vllm.startup import start

        result = initialize(wrapper, *args, **kwargs)
        wrapper._kernelforge_counts = start(wrapper.worker, logger)
        return result

    WorkerWrapperBase.initialize_from_config = initialize_and_start
    WorkerWrapperBase.kernelforge_counters = lambda wrapper: dict(vars(wrapper).get("_kernelforge_counts", {}))
