"""vLLM engines in processes of their own, so that several start side by side. None reaches outside this machine."""

import contextlib
import json
import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
ENTRY_POINT = "kernelforge.integrations.vllm:register"

#: By default vLLM sends usage statistics, and finds its own address by probing an outside one.
PRIVATE = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_DEEP_GEMM_WARMUP": "skip",
}


class EngineFailure(Exception):
    """Its message ends with the engine's log."""


def announce_plugin(folder: Path) -> None:
    """vLLM finds plug-ins by entry point, and a checkout that is not installed has none."""
    info = folder / "kernelforge_checkout-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: kernelforge-checkout\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[vllm.general_plugins]\nkernelforge = {ENTRY_POINT}\n")


class Engine:
    """Runs `python -m module`, which must call `serve`. With no `cache`, the plug-in is off."""

    def __init__(
        self, module: str, folder: Path, cache: Path | None, options: Mapping[str, Any], **variables: str
    ) -> None:
        folder.mkdir(parents=True)
        announce_plugin(folder)
        self._log = folder / "log"
        paths = [str(folder), str(ROOT), variables.pop("PYTHONPATH", ""), os.environ.get("PYTHONPATH", "")]
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "PYTHONUNBUFFERED": "1",
            "PYTHONFAULTHANDLER": "1",
            "VLLM_CACHE_ROOT": str(folder / "vllm-cache"),
            "KERNELFORGE_VLLM": "1" if cache else "0",
            **({"KERNELFORGE_CACHE": str(cache.absolute())} if cache else {}),
            **variables,
            **PRIVATE,
        }
        reading, writing = os.pipe()
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", module, str(writing), json.dumps(options)],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[writing],
                text=True,
            )
        os.close(writing)
        self._answers = os.fdopen(reading)

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def call(self, method: str, *arguments: Any, seconds: float = 400) -> Any:
        """The first call also waits for the engine to start."""
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([method, arguments]), file=self._process.stdin, flush=True)
        is_ready = select.select([self._answers], [], [], seconds)[0]
        if is_ready and (answer := self._answers.readline()):
            return json.loads(answer)
        # The pipe closes before the traceback is printed.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10 if is_ready else 0)
        self.close()
        problem = "ended" if is_ready else f"took over {seconds} s"
        raise EngineFailure(f"the engine {problem} in {method}:\n" + "\n".join(self.log().splitlines()[-60:]))

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


def serve(make: Callable[[Any], object]) -> None:
    """In an Engine's process: answers its calls with the methods of `make(llm)`."""
    os.environ.update(PRIVATE)
    import vllm
    from vllm.v1.executor import uniproc_executor

    with tempfile.TemporaryDirectory() as folder, os.fdopen(int(sys.argv[1]), "w") as answers:
        # The default process group listens on every interface.
        uniproc_executor.get_distributed_init_method = lambda *_: f"file://{folder}/group"
        uniproc_executor.get_open_port = lambda: 0
        handler = make(vllm.LLM(skip_tokenizer_init=True, **json.loads(sys.argv[2])))
        for line in sys.stdin:
            method, arguments = json.loads(line)
            print(json.dumps(getattr(handler, method)(*arguments)), file=answers, flush=True)


def counters(llm: Any) -> dict[str, int]:
    is_on = os.environ["KERNELFORGE_VLLM"] == "1"
    return dict(llm.collective_rpc("kernelforge_counters")[0]) if is_on else {}
