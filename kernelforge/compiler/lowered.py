"""What lowering gives for one kernel. It travels between processes, so this does not import TileLang."""

from typing import NamedTuple

from kernelforge.compiler.flags import Setting
from kernelforge.frontend.declaration import Kernel
from kernelforge.keys import Json
from kernelforge.targets import Target


class Label(NamedTuple):
    """What messages call a kernel of no op."""

    text: str
    target: Target

    def __str__(self) -> str:
        return f"{self.text} for {self.target.name}"


Subject = Kernel | Label


class Lowered(NamedTuple):
    kernel: Subject
    source: str
    #: What an object keeps of it: `symbol`, `functions`, `has_workspace` and `glue` for the linker, and `fingerprint`.
    entry: Json
    setting: Setting
