"""What a plugin's `kernel.py` imports, beside TileLang."""

from typing import TYPE_CHECKING, Any

from kernelforge.ops.dsl import PrimFunc, assume_aligned, assume_multiples, size, strided, wide

# What a kernel imports is part of its key. Only type checkers need the class, so an upgrade leaves records current.
if TYPE_CHECKING:
    from kernelforge.frontend.declaration import Kernel
if not TYPE_CHECKING:
    Kernel = Any

__all__ = ["Kernel", "PrimFunc", "assume_aligned", "assume_multiples", "size", "strided", "wide"]
