"""A small real build in a cache of its own, which shows whether this machine can build for a target."""

import tempfile
from pathlib import Path

from kernelforge.compiler.build import Builder
from kernelforge.plugin.scaffold import write_plugin
from kernelforge.spec import read_spec
from kernelforge.store.cache import Cache
from kernelforge.store.release import Library
from kernelforge.targets import Target


def trial_build(target: Target) -> tuple[Library, bytes]:
    """Lower, compile and link one op. Raises what `kernelforge build` would.

    The op is the one that `kernelforge new` writes, which has a kernel for every target and which no plugin can hide.
    """
    with tempfile.TemporaryDirectory(prefix="kernelforge-") as folder:
        spec, cache = read_spec(write_plugin(Path(folder, "trial"))), Cache(Path(folder, "cache"))
        one_variant = spec._replace(requests=spec.requests[:1])
        (library,) = Builder(cache).build([(one_variant, target)]).release.libraries
        return library, cache.read_library(library)
