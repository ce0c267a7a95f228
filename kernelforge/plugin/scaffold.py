"""Copying the template as a new op. This is for `kernelforge new`, and is no part of the op API."""

import os
import shutil
from pathlib import Path

from kernelforge.errors import CacheError, printable, quote
from kernelforge.frontend.validation import is_op_name
from kernelforge.store import files

_TEMPLATE = Path(__file__).with_name("template")
_PLACEHOLDER = b"my_op"


def write_plugin(folder: Path) -> Path:
    """Write an op that is named for its folder, and return its spec. Raises ValueError for a folder that cannot be."""
    name = folder.name
    if not is_op_name(name):
        raise ValueError(f"{quote(name)} cannot name an op; use letters, digits and underscores, and no reserved word")
    spec = folder.with_name(f"{name}.yaml")
    for path in (folder, spec):
        if os.path.lexists(path):
            raise ValueError(f"{printable(str(path))} exists, and was left as it is")
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise CacheError(f"cannot write {printable(str(folder))}: {error.strerror}") from None
    try:
        for filename in ("op.py", "kernel.py", "reference.py"):
            files.write(folder / filename, _filled(filename, name))
        files.write(spec, _filled("spec.yaml", name))
    except CacheError:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return spec


def _filled(filename: str, name: str) -> bytes:
    return (_TEMPLATE / filename).read_bytes().replace(_PLACEHOLDER, name.encode())
