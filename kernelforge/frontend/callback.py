"""The callback by which a program may rewrite the CUDA that TileLang generates. A build does not have it."""

import threading
from typing import Any

import tilelang
from tilelang import tvm

_NAME = "tilelang_callback_cuda_postproc"
_lock = threading.Lock()


def registered() -> Any:
    """What `tilelang.register_cuda_postproc` was last given, if anything."""
    return tvm.get_global_func(_NAME, allow_missing=True)


def rewriting(function: Any, pass_configs: dict[str, Any], arch: str) -> dict[str, tuple[str, str]]:
    """For `SavedProgram.rewritten`. Where there is a callback, this lowers the function to see what that does."""
    if not registered():
        return {}
    target, seen = tvm.target.Target({"kind": "cuda", "arch": arch}), {}
    with _lock, tvm.transform.PassContext(opt_level=3, config=pass_configs), target:
        callback = registered()

        def watch(code: str, target: Any) -> Any:
            seen[threading.get_ident()] = str(code)
            return callback(code, target)

        tilelang.register_cuda_postproc(watch)
        try:
            after = str(tilelang.lower(function, target=target).kernel_source)
        finally:
            tilelang.register_cuda_postproc(callback)
    before = seen[threading.get_ident()]
    return {} if before == after else {arch: (before, after)}
