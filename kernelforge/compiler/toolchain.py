"""Finding and running nvcc and g++."""

import functools
import importlib.metadata
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelforge.errors import BuildError, KernelError
from kernelforge.targets import Target

_INSTALL = "install it with `pip install 'kernelforge-aot[compiler]'`"
# No -lineinfo: it embeds a temporary path, and makes cubins four times the size.
NVCC_FLAGS = ("--cubin", "-O3", "-std=c++20", "-w")
# No contraction, so that results do not depend on whether the CPU has fused multiply-add.
CPU_FLAGS = ("-c", "-O3", "-std=c++17", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off", "-fvisibility=hidden")
_C_FLAGS = ("-O2", "-fPIC", "-fvisibility=hidden")
LINK_FLAGS = ("-shared", *_C_FLAGS, "-s", "-Wl,--as-needed,--build-id=none,-z,defs")
# These would change the output without changing its key.
_IGNORED_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "LD_RUN_PATH")
_OUT_OF_ROOM = "No space left on device|Disk quota exceeded|Killed|[Oo]ut of memory|Cannot allocate memory"


def package_folder(module: str) -> Path:
    spec = importlib.util.find_spec(module)
    if spec is None or spec.origin is None:
        raise BuildError(f"building needs {module}, which is not installed; {_INSTALL}")
    return Path(spec.origin).parent


@functools.cache
def package_version(module: str, distribution: str) -> str:
    package_folder(module)
    return importlib.metadata.version(distribution)


def nvcc() -> str:
    """The nvcc of the `compiler` extra comes first, since that is the one that kernels are tested with."""
    homes = [os.path.join(folder, "nvidia", "cu13") for folder in sys.path if folder]
    homes += filter(None, [os.environ.get("CUDA_HOME")])
    path = os.pathsep.join([*(os.path.join(home, "bin") for home in homes), os.environ.get("PATH", "")])
    if found := shutil.which("nvcc", path=path):
        return os.path.abspath(found)
    raise BuildError(f"a CUDA target needs nvcc, which is not in site-packages, CUDA_HOME or PATH; {_INSTALL}")


def cxx() -> str:
    if found := shutil.which("g++"):
        return os.path.abspath(found)
    raise BuildError("building needs g++, which is not on PATH; install it with the system's package manager")


@functools.cache
def version_of(tool: str) -> str:
    text = _run([tool, "--version"], None)
    found = re.search(r"\bV(\d+\.\d+\.\d+)", text)
    return found[1] if found else text.partition("\n")[0]


def compile_versions(target: Target) -> dict[str, str]:
    """The tools that shape an object."""
    compiler = (
        {"nvcc": version_of(nvcc())} if target.is_cuda else {"g++": version_of(cxx()), "machine": platform.machine()}
    )
    return {"tilelang": package_version("tilelang", "tilelang"), **compiler}


def link_versions() -> dict[str, str]:
    """The tools that shape a library."""
    tvm_ffi = package_version("tvm_ffi", "apache-tvm-ffi")
    return {"g++": version_of(cxx()), "machine": platform.machine(), "libc": platform.libc_ver()[1], "tvm-ffi": tvm_ffi}


def oldest_driver(target: Target) -> int:
    """As the driver states its version. A cubin loads on any driver of its major version of CUDA, or a later one."""
    return int(version_of(nvcc()).partition(".")[0]) * 1000 if target.is_cuda else 0


def compile_flags(target: Target) -> list[str]:
    if not target.is_cuda:
        return list(CPU_FLAGS)
    return [*NVCC_FLAGS, "-gencode", f"arch={target.name.replace('sm', 'compute')},code={target.name}"]


def compile_object(target: Target, source: str) -> bytes:
    # Includes go through a link, so that no path of this machine reaches the output or nvcc's own shell.
    includes = ["-Itilelang/src", "-Itilelang/3rdparty/cutlass/include"]
    tool, name = (nvcc(), "kernels.cu") if target.is_cuda else (cxx(), "kernels.cc")
    return _produce([tool, *compile_flags(target), *includes, name], {name: source.encode()}, "tilelang")


class Unit(NamedTuple):
    """A translation unit of C."""

    source: bytes
    #: By name.
    headers: tuple[tuple[str, bytes], ...]


@functools.lru_cache(maxsize=64)
def compile_unit(unit: Unit) -> bytes:
    """The results are remembered, since every library has the same launcher."""
    command = [cxx(), "-c", *_C_FLAGS, "-Itvm_ffi/include", "-x", "c", "unit.c"]
    return _produce(command, {**dict(unit.headers), "unit.c": unit.source}, "tvm_ffi")


def link_library(tables: bytes, files: Mapping[str, bytes]) -> bytes:
    """Compile the tables and link them with the .o files among these. The others are there to be included."""
    objects = [name for name in sorted(files) if name.endswith(".o")]
    command = [cxx(), *LINK_FLAGS, "-Itvm_ffi/include", "-x", "c", "tables.c", "-x", "none", *objects]
    command += ["-Ltvm_ffi/lib", "-ltvm_ffi", "-ldl", "-lpthread"]
    return _produce(command, {**files, "tables.c": tables}, "tvm_ffi")


def _produce(command: Sequence[str], files: Mapping[str, bytes], headers: str) -> bytes:
    try:
        with tempfile.TemporaryDirectory(prefix="kernelforge-") as name:
            folder = Path(name)
            (folder / headers).symlink_to(package_folder(headers))
            for filename, data in files.items():
                (folder / filename).write_bytes(data)
            _run([*command, "-o", "output"], folder)
            return (folder / "output").read_bytes()
    except OSError as error:
        raise BuildError(f"cannot compile in {tempfile.gettempdir()}: {error.strerror}") from None


def _run(command: Sequence[str], folder: Path | None) -> str:
    environment = {name: value for name, value in os.environ.items() if name not in _IGNORED_VARIABLES}
    environment |= {"LC_ALL": "C", "TMPDIR": "."}
    try:
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        log = (done.stdout + done.stderr).strip()[:6000]
        reason = f"{os.path.basename(command[0])} exited with status {done.returncode}:\n{log}"
        is_the_machine = folder is None or done.returncode < 0 or re.search(_OUT_OF_ROOM, log)
        raise BuildError(reason) if is_the_machine else KernelError("build a library", reason)
    return done.stdout
