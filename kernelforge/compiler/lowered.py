"""What lowering gives for one kernel. It travels between processes, so this does not import TileLang."""

from typing import NamedTuple

from kernelforge.compiler.flags import Setting
from kernelforge.frontend.declaration import Kernel
from kernelforge.keys import Json


class Lowered(NamedTuple):
    kernel: Kernel
    source: str
    #: What an object keeps of it: `symbol`, `functions`, `has_workspace` and `glue` for the linker, and `fingerprint`.
    entry: Json
    setting: Setting
