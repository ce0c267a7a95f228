"""Imported by the compiler's workers alone: it sets their environment, and then imports TileLang."""

import os
import tempfile

# Lowering must give the same code with or without a GPU.
os.environ["CUDA_VISIBLE_DEVICES"] = ""

# Importing TileLang makes folders for a JIT cache that nothing here uses.
with tempfile.TemporaryDirectory() as _unused:
    os.environ["TILELANG_CACHE_DIR"] = _unused
    from kernelforge.compiler import tasks
    from kernelforge.compiler.lower import lower
    from kernelforge.compiler.lower_saved import lower_saved

__all__ = ["lower", "lower_saved", "tasks"]
