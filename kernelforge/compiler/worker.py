"""Imported by worker processes alone: it sets their environment, and then imports TileLang."""

import os
import tempfile

# Lowering must give the same code with or without a GPU.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# TileLang logs to stdout, which is kept for results.
os.dup2(2, 1)

# Importing TileLang makes folders for a JIT cache that nothing here uses.
with tempfile.TemporaryDirectory() as _unused:
    os.environ["TILELANG_CACHE_DIR"] = _unused
    from kernelforge.compiler.lower import lower

__all__ = ["lower"]
