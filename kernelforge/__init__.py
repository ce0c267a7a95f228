"""Tuned TileLang kernels, compiled ahead of time. `load` opens a cache that `kernelforge build` made."""

from kernelforge.errors import (
    ArgumentError,
    BuildError,
    CacheError,
    FallbackWarning,
    KernelForgeError,
    KernelMissError,
    LaunchError,
    MissLogWarning,
    PoolCopyWarning,
    SpecError,
)
from kernelforge.integrations.rope_tables import rope_table
from kernelforge.runtime.interception import intercept
from kernelforge.runtime.kernels import Kernels, load
from kernelforge.runtime.misses.log import MissedKey

__all__ = [
    "ArgumentError",
    "BuildError",
    "CacheError",
    "FallbackWarning",
    "KernelForgeError",
    "KernelMissError",
    "Kernels",
    "LaunchError",
    "MissLogWarning",
    "MissedKey",
    "PoolCopyWarning",
    "SpecError",
    "intercept",
    "load",
    "rope_table",
]
