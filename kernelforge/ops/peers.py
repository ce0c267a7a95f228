"""The libraries that `bench` times beside the ops. They are imported so that they reach nothing off this machine."""

import importlib
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

Call = Callable[..., Any]

#: By default vLLM sends usage statistics, and finds its own address by probing an outside one.
_VLLM_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # Its log would otherwise be mixed into the results of `bench --json`.
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
}
#: By default FlashInfer downloads the binaries that it lacks.
_FLASHINFER_VARIABLES = {"FLASHINFER_NO_DOWNLOAD": "1"}


def vllm_module(name: str) -> ModuleType:
    """A module of vLLM by its full name, such as "vllm._custom_ops"."""
    # vLLM imports FlashInfer where that is installed.
    return _imported(name, _VLLM_VARIABLES | _FLASHINFER_VARIABLES)


def flashinfer_module(name: str = "flashinfer") -> ModuleType:
    return _imported(name, _FLASHINFER_VARIABLES)


def _imported(name: str, variables: dict[str, str]) -> ModuleType:
    for variable, value in variables.items():
        os.environ.setdefault(variable, value)
    return importlib.import_module(name)


def prepared(prepare: Callable[..., Call]) -> Call:
    """`prepare` takes the op's arguments, and returns the call to time. It runs once for each set of inputs."""
    by_input: dict[int, Call] = {}

    def call(*inputs: Any, **settings: Any) -> Any:
        if (address := inputs[0].data_ptr()) not in by_input:
            by_input[address] = prepare(*inputs, **settings)
        return by_input[address]()

    return call
