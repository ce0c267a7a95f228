"""What this machine has, and whether it can serve a cache and build in it."""

import importlib.metadata
import importlib.util
import platform
import shlex
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kernelforge.compiler import toolchain
from kernelforge.compiler.compiling import default_jobs
from kernelforge.compiler.gpu import Gpu, driver_version, present_gpu
from kernelforge.compiler.self_test import trial_build
from kernelforge.errors import BuildError, CacheError
from kernelforge.runtime.native import map_library
from kernelforge.store import host
from kernelforge.store.cache import Cache
from kernelforge.store.release import Library, Release
from kernelforge.store.trust import asked_for
from kernelforge.store.verify import publishing_problem, verify
from kernelforge.targets import CPU, TARGETS, Target, best_target
from kernelforge.tilelang_versions import OLDEST_TILELANG, TILELANG

#: By module.
_PACKAGES = {
    "torch": "torch",
    "tvm_ffi": "apache-tvm-ffi",
    "tilelang": "tilelang",
    "ray": "ray",
    "s3fs": "s3fs",
    "cryptography": "cryptography",
}
_NEEDED_TO_SERVE = ("torch", "apache-tvm-ffi")


class Diagnosis(NamedTuple):
    #: Each tool, device and folder that was looked for, in words. None means that there is none.
    found: dict[str, str | None]
    problems: list[str]
    #: What the machine is good for, if it has no problems.
    verdict: str


def diagnose(cache: Cache) -> Diagnosis:
    gpu, driver = present_gpu(), driver_version()
    found = _inventory(cache, gpu, driver)
    problems = [f"serving needs {name}" for name in _NEEDED_TO_SERVE if not found[name]]
    try:
        trusted = asked_for()
        if not cache.is_absent():
            release, damage, _, _ = verify(cache, trusted)
            problems += damage
            if release:
                built = ", ".join(release.targets) or "no target"
                found["release"] = f"{release.id}, for {built}; it needs {host.describe_needs(release.libraries)}"
                problems += _misfits(release, gpu, driver)
                if release.libraries and not problems:
                    problems += _serving_problems(release.libraries[0], cache.read_library(release.libraries[0]))
    except CacheError as error:
        problems.append(str(error))

    # A server may have another TileLang, for its own use.
    if found["tilelang"] == OLDEST_TILELANG:
        found["can build"] = f"recordings and jit entries; the built-in ops need TileLang {TILELANG}"
        return Diagnosis(found, problems, "this machine can serve, but not build the built-in ops")
    if found["tilelang"] != TILELANG:
        found["can build"] = f"nothing: that needs TileLang {TILELANG}, from the `compiler` extra"
        return Diagnosis(found, problems, "this machine can serve, but not build")

    worked, failures = _try_building(_trial_targets(gpu, has_nvcc=bool(found["nvcc"])))
    problems = list(dict.fromkeys([*problems, *failures]))
    found["can build"] = " and ".join("CUDA targets" if each.is_cuda else "cpu" for each in worked) or "nothing"
    verdict = "no problems" if found["nvcc"] else "this machine can serve, but build only for cpu: it has no nvcc"
    if not cache.unlocated and (unwritable := publishing_problem(cache)):
        found["can build"] = f"{found['can build']}, in another cache: {unwritable}"
        verdict = "this machine can serve this cache, but not build in it"
        # A server's cache is often read-only. One that also has no release is of no use.
        if not found["release"]:
            problems.append(unwritable)
    return Diagnosis(found, problems, verdict)


def _inventory(cache: Cache, gpu: Gpu | None, driver: tuple[int, int] | None) -> dict[str, str | None]:
    glibc = host.glibc_found()
    libc = f"glibc {host.dotted(glibc)}" if glibc else "no glibc"
    return {
        "python": platform.python_version(),
        "host": f"{platform.machine()} {platform.system()}, {libc}",
        **{name: _package(module) for module, name in _PACKAGES.items()},
        "g++": _tool(toolchain.cxx_command),
        "nvcc": _tool(lambda: [toolchain.nvcc()]),
        "nvcc's g++": _tool(toolchain.cuda_host_command),
        "jobs": str(default_jobs()),
        "gpu": _described(gpu) if gpu else None,
        "driver": f"CUDA {host.dotted(driver)}" if driver else None,
        "cache": None if cache.unlocated else str(cache.path),
        "release": None,
    }


def _described(gpu: Gpu) -> str:
    target = best_target(gpu.capability)
    return f"{gpu.model}, target {target.name}" if target else f"{gpu.model}, which no target runs on"


def _package(module: str) -> str | None:
    try:
        return importlib.metadata.version(_PACKAGES[module]) if importlib.util.find_spec(module) else None
    except ImportError:
        return None


def _tool(find: Callable[[], Sequence[str]]) -> str | None:
    try:
        return f"{toolchain.version_of(*find())} at {shlex.join(find())}"
    except BuildError:
        return None


def _serving_problems(library: Library, binary: bytes) -> list[str]:
    """Map a library as a server would, which also imports torch and TVM-FFI."""
    try:
        map_library(library.filename, binary)
    except CacheError as error:
        return [str(error)]
    except (ImportError, OSError) as error:
        return [f"serving needs torch and apache-tvm-ffi, and importing them fails: {error}"]
    return []


def _trial_targets(gpu: Gpu | None, has_nvcc: bool) -> list[Target]:
    if gpu and (target := best_target(gpu.capability)):
        return [CPU, target]
    return [CPU, TARGETS["sm_90a"]] if has_nvcc else [CPU]


def _try_building(targets: Sequence[Target]) -> tuple[list[Target], list[str]]:
    """The targets that a trial build worked for, and the problems."""
    worked, problems = [], []
    for target in targets:
        try:
            library, binary = trial_build(target)
        except (BuildError, CacheError) as error:
            problems.append(f"a build for {target.name} fails: {error}")
            continue
        worked.append(target)
        problems += _serving_problems(library, binary)
    return worked, problems


def _misfits(release: Release, gpu: Gpu | None, driver: tuple[int, int] | None) -> list[str]:
    """Why the release cannot be served on this machine. One with no GPU may be only a builder."""
    problems = host.misfits(release.libraries)[:1]
    if not (gpu and release.targets):
        return problems
    target = best_target(gpu.capability, release.targets)
    if target is None:
        built, chip = ", ".join(release.targets), "sm_{}{}".format(*gpu.capability)
        return [*problems, f"release {release.id} was built for {built}, but the {gpu.model} is {chip}"]
    cuda = max(library.cuda for library in release.libraries if library.target == target.name)
    if driver and cuda > driver[0]:
        found = f"this driver supports up to CUDA {host.dotted(driver)}"
        problems.append(f"release {release.id} was built with CUDA {cuda}, and {found}")
    return problems
