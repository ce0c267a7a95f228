"""How `record` and `run` reach every Python process of their command: through its environment."""

import json
import os
from pathlib import Path
from typing import Literal

from kernelforge.errors import CacheError, printable
from kernelforge.runtime.interception import boot, intercept, record_all
from kernelforge.store import trust

_VARIABLE = "KERNELFORGE_INTERCEPT"


def environment(
    on_miss: Literal["raise", "fallback"] | None,
    cache: Path | None,
    record: Path | None,
    trusted: trust.Trust | None = None,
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
    if trusted:
        variables[trust.VARIABLE] = os.pathsep.join(dict.fromkeys(_for_command(key.path) for key in trusted.keys))
    return variables


def _for_command(key_file: str) -> str:
    """Each process reads the file for itself, and may have another working directory."""
    path = str(Path(key_file).expanduser().absolute())
    if os.pathsep in path or not os.path.isfile(path):
        raise CacheError(
            f"the key file {printable(path)} cannot be passed on to the command: "
            f'it must be a plain file, with no "{os.pathsep}" in its path'
        )
    return path


def obey() -> None:
    """In the command's process, once that has imported TileLang."""
    if order := json.loads(os.environ.get(_VARIABLE, "null")):
        if order["on_miss"]:
            intercept(order["cache"], on_miss=order["on_miss"], record=order["record"])
        else:
            record_all(Path(order["record"]))
