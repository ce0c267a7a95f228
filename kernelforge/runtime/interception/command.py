"""How `record` and `run` reach every Python process of their command: through its environment."""

import json
import os
from pathlib import Path
from typing import Literal

from kernelforge.runtime.interception import boot, intercept, record_all

_VARIABLE = "KERNELFORGE_INTERCEPT"


def environment(
    on_miss: Literal["raise", "fallback"] | None, cache: Path | None, record: Path | None
) -> dict[str, str]:
    """The variables to add to the command's. With no `on_miss`, nothing is served."""
    folder = os.path.dirname(os.path.abspath(boot.__file__))
    order = {"on_miss": on_miss, "cache": cache and str(cache), "record": record and os.path.abspath(record)}
    paths = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
    variables = {_VARIABLE: json.dumps(order), "PYTHONPATH": paths}
    if cache:
        variables["KERNELFORGE_CACHE"] = str(cache)
    if on_miss:
        variables["KERNELFORGE_VLLM"] = os.environ.get("KERNELFORGE_VLLM") or "1"
    return variables


def obey() -> None:
    """In the command's process, once that has imported TileLang."""
    if order := json.loads(os.environ.get(_VARIABLE, "null")):
        if order["on_miss"]:
            intercept(order["cache"], on_miss=order["on_miss"], record=order["record"])
        else:
            record_all(Path(order["record"]))
