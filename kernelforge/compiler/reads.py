"""In a worker: refusing a plugin's kernel that reads a module or a file which its key does not cover.

sources.py finds what a kernel depends on by reading its text. This sees what it really opens, so that what the text
does not show is an error and never a stale kernel.
"""

import functools
import os
import sys
from pathlib import Path
from types import FrameType
from typing import Any

from kernelforge.compiler.sources import CODE_SUFFIXES, TOOLS, find_top, is_standard, sources_of
from kernelforge.errors import BuildError, printable
from kernelforge.frontend.declaration import Op

#: The real path of each file that has been read, with that of the code that read it. A module is read only once in a
#: process, so this is kept from one kernel to the next.
_reads: set[tuple[str, str]] = set()
_real_path = functools.cache(os.path.realpath)


@functools.cache
def watch() -> None:
    """Call this before any of the plugin is imported. It lasts as long as the process."""
    # Python takes cached bytecode for current if its source has the same size and the same time, to the second.
    sys.pycache_prefix, sys.dont_write_bytecode = os.devnull, True
    sys.addaudithook(_note)


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        path = None if arguments[2] & (os.O_WRONLY | os.O_TRUNC) else arguments[0]
    elif event == "import":
        # Only a compiled extension comes with its path.
        path = arguments[1]
    elif event == "ctypes.dlopen":
        path = arguments[0]
    else:
        return
    if not isinstance(path, str | bytes | os.PathLike) or not os.path.isfile(path):
        return
    frame: FrameType | None = sys._getframe().f_back
    while frame and (frame.f_code.co_filename.startswith("<") or is_standard(_real_path(frame.f_code.co_filename))):
        frame = frame.f_back
    if frame:
        _reads.add((os.path.realpath(os.fsdecode(path)), _real_path(frame.f_code.co_filename)))


@functools.cache
def _exempt_folders() -> tuple[str, ...]:
    specs = filter(None, map(find_top, (*TOOLS, "kernelforge")))
    folders = [os.path.realpath(folder) for spec in specs for folder in spec.submodule_search_locations or ()]
    return tuple(folder + os.sep for folder in (*folders, "/proc", "/sys"))


def check(op: Op) -> None:
    """Call this once a kernel has been lowered."""
    sources = sources_of(op)
    for path, reader in sorted(_reads):
        is_code = path.endswith(CODE_SUFFIXES)
        # A library's own settings and caches are not the kernel's concern.
        is_kernels = reader in sources.parsed or (is_code and reader in sources.files)
        if not is_kernels or path in sources.files or is_standard(path) or path.startswith(_exempt_folders()):
            continue
        # Metadata says only which version is installed, and a file that is gone was a temporary one.
        if Path(path).parent.suffix in (".dist-info", ".egg-info") or not os.path.exists(path):
            continue
        if path.endswith((".py", ".pyc", ".so")):
            advice = "install it or put it on PYTHONPATH, and name it in an import statement of kernel.py"
        else:
            advice = "give its path as one string in that module, either absolute or relative to the module's folder"
        raise BuildError(
            f"{printable(Path(reader).name)} reads {printable(path)}, which the build could not foresee, so a change"
            f" to that file would leave this kernel stale; {advice}"
        )
