"""What a plugin's `op.py` imports. This imports neither torch nor TileLang.

`kernelforge.plugin.dsl` is for its `kernel.py`, and `kernelforge.plugin.reference` for its `reference.py`.
"""

from kernelforge.frontend.declaration import Kernel, Op
from kernelforge.frontend.loader import API_VERSION
from kernelforge.keys import Config, Key
from kernelforge.signature import Dim, Scalar, Tensor
from kernelforge.targets import Target

__all__ = ["API_VERSION", "Config", "Dim", "Kernel", "Key", "Op", "Scalar", "Target", "Tensor"]
