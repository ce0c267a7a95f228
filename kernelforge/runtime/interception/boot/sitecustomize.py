"""Python runs this as it starts, in each process under `kernelforge record` or `kernelforge run`.

Most of those never use TileLang, so kernelforge is imported only with it.
"""

import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _run(spec: importlib.machinery.ModuleSpec | None) -> None:
    if spec and spec.loader:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start(_: ModuleType) -> None:
    # The command's Python may have no kernelforge of its own. It then gets the one that started it.
    if importlib.util.find_spec("kernelforge") is None:
        root = os.path.normpath(os.path.join(_FOLDER, *[os.pardir] * 4))
        _run(importlib.machinery.PathFinder.find_spec("kernelforge", [root]))
    from kernelforge.runtime.interception.command import obey

    obey()


def _main() -> None:
    importlib.import_module("kernelforge_on_import").after_tilelang(_start)
    # The command's own comes next, as if this one were not there.
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _FOLDER]
    _run(importlib.machinery.PathFinder.find_spec("sitecustomize"))


if __name__ == "sitecustomize":
    _main()
