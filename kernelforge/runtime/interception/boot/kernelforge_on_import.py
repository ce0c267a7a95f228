"""Running a function as soon as TileLang has been imported, without importing it."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], object]


class _Loader:
    """It stands in for a module's own loader until that module runs."""

    def __init__(self, loader: Any, action: Action) -> None:
        self._loader, self._action = loader, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._action(module)


class _Finder:
    def __init__(self, name: str, action: Action) -> None:
        self._name, self._action, self._is_searching = name, action, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """It stays in place, since a program may look a module up without importing it."""
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self._action)  # type: ignore[assignment]
        return spec


def _import_without_folders(module: Any) -> None:
    """TileLang 0.1.12 makes the folders of its cache as it is imported, and fails where it cannot."""
    if create := getattr(module.KernelCache, "_create_dirs", None):
        module.KernelCache._create_dirs = staticmethod(_ignoring_failure(create))


def _ignoring_failure(create: Callable[..., None]) -> Callable[..., None]:
    def attempt(*arguments: object) -> None:
        with contextlib.suppress(OSError):
            create(*arguments)

    return attempt


def after_tilelang(action: Action) -> None:
    """If it is already there, this runs at once. Otherwise the actions run in the order of these calls."""
    if module := sys.modules.get("tilelang"):
        action(module)
    else:
        sys.meta_path[:0] = _Finder("tilelang", action), _Finder("tilelang.cache.kernel_cache", _import_without_folders)
