"""The source digests that kernelforge 0.1 gave to today's kernels.

Its tuning records have no fingerprints, and their digests cover kernelforge's own modules as those then were.
former_sources.json, which tools/refresh_records.py writes, has what it takes to recognise them:

- `helpers`: for each earlier tree, the digest and the imports of each module that a plugin could reach.
- `ops`: for each built-in op, its `former` digests, each with the targets for which it gives the same code as `source`
  does. `samples` has a digest of a few kernels for each target, by which the tool tells that an edit has kept that so.
"""

import functools
import importlib.util
import json
from collections.abc import Callable
from pathlib import Path

from kernelforge.compiler.digest import Code, digest, reachable, read_module
from kernelforge.compiler.objects import kernel_source
from kernelforge.frontend.declaration import Op
from kernelforge.frontend.loader import source_files
from kernelforge.keys import Json
from kernelforge.store.files import checksum

TABLE = Path(__file__).with_suffix(".json")


@functools.cache
def _table() -> Json:
    table: Json = json.loads(TABLE.read_bytes())
    return table


def former_digest(package: str, read: Callable[[str], Code | None], native: list[str]) -> str:
    return digest(sorted([*reachable(f"{package}.kernel", read).values(), *native]))[:16]


def former_sources(op: Op, target: str) -> list[str]:
    if op.plugin:
        return _of_plugin(op, kernel_source(op))
    entry = _table()["ops"].get(op.name)
    if entry is None or entry["source"] != kernel_source(op):
        return []
    return [source for source, targets in entry["former"].items() if target in targets]


@functools.cache
def _of_plugin(op: Op, source: str) -> list[str]:
    """`source` is here so that the answer is not kept past an edit."""

    def read(helpers: Json, module: str) -> Code | None:
        if module.partition(".")[0] != "kernelforge":
            return read_module(module)
        return Code(*helpers[module]) if module in helpers else None

    spec = importlib.util.find_spec(op.package)
    folders = list(spec.submodule_search_locations or ()) if spec else []
    native = [checksum(path.read_bytes()) for path in source_files(Path(folders[0])) if path.suffix != ".py"]
    try:
        return [former_digest(op.package, functools.partial(read, helpers), native) for helpers in _table()["helpers"]]
    except (SyntaxError, ValueError, ImportError):
        # No record was made of source that cannot be imported. Lowering it will say what is wrong.
        return []
