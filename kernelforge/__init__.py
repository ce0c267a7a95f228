"""Tuned TileLang kernels, compiled ahead of time. `load` opens a cache that `kernelforge build` made."""

from kernelforge.errors import (
    ArgumentError,
    BuildError,
    CacheError,
    KernelForgeError,
    KernelMissError,
    LaunchError,
    SpecError,
)
from kernelforge.rope_tables import rope_table
from kernelforge.runtime.kernels import Kernels, load

__all__ = [
    "ArgumentError",
    "BuildError",
    "CacheError",
    "KernelForgeError",
    "KernelMissError",
    "Kernels",
    "LaunchError",
    "SpecError",
    "load",
    "rope_table",
]
