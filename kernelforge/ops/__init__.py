"""The built-in ops. Each folder here that has an `op.py` is a family, found without being listed anywhere."""

import functools
import importlib
from pathlib import Path

from kernelforge.ops.declaration import Op


@functools.cache
def known_ops() -> dict[str, Op]:
    """Every op by name."""
    families = sorted(path.parent.name for path in Path(__file__).parent.glob("*/op.py"))
    return {op.name: op for family in families for op in importlib.import_module(f"{__name__}.{family}.op").OPS}
