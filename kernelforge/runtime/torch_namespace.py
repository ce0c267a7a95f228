"""Hearing of each look-up in `torch.ops.kernelforge`, whether torch is imported already or only later.

That is how a saved graph finds its ops. Defining them all at `load` would take longer than the rest of it.
"""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_OPS_MODULE = "torch._ops"


def before_lookups(define: Callable[[str], None]) -> None:
    """Have `define` called with each name that the namespace is asked for and lacks. This never imports torch."""
    if sys.modules.get(_OPS_MODULE):
        # This waits for any other thread that is still importing it.
        _attach(importlib.import_module(_OPS_MODULE), define)
    elif not any(isinstance(finder, _ImportWatcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, _ImportWatcher(define))


def _attach(ops_module: ModuleType, define: Callable[[str], None]) -> None:
    namespace = ops_module.ops.kernelforge

    def look_up(name: str) -> Any:
        define(name)
        return type(namespace).__getattr__(namespace, name)

    # The namespace is a module, so Python asks its own `__getattr__` before that of its class.
    vars(namespace)["__getattr__"] = look_up


class _ImportWatcher:
    """A finder that leaves the finding to the others, and only wraps the loader of torch's ops."""

    def __init__(self, define: Callable[[str], None]) -> None:
        self._define = define

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _OPS_MODULE:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                spec.loader = _AttachingLoader(spec.loader, self._define)  # type: ignore[assignment]
                return spec
        return None


class _AttachingLoader:
    def __init__(self, loader: Any, define: Callable[[str], None]) -> None:
        self._loader, self._define = loader, define

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _attach(module, self._define)
