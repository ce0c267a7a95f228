"""A small real build in a cache of its own, which shows whether this machine can build for a target."""

import tempfile
from pathlib import Path

from kernelforge.compiler.build import Builder
from kernelforge.spec import read_spec
from kernelforge.store.cache import Cache
from kernelforge.store.release import Library
from kernelforge.targets import Target

_SPEC = "kernels: [{op: add, dtypes: float16, shapes: {rows: 1, cols: 8}}]"


def trial_build(target: Target) -> tuple[Library, bytes]:
    """Lower, compile and link one op. Raises what `kernelforge build` would."""
    with tempfile.TemporaryDirectory(prefix="kernelforge-") as folder:
        spec, cache = Path(folder, "trial.yaml"), Cache(Path(folder, "cache"))
        spec.write_text(_SPEC)
        (library,) = Builder(cache).build([(read_spec(spec), target)]).release.libraries
        return library, cache.read_library(library)
