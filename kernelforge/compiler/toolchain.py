"""Finding and running nvcc and the host's C++ compiler."""

import functools
import importlib.metadata
import importlib.util
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelforge.errors import BuildError, KernelError, OutOfHostMemoryError, quote
from kernelforge.targets import Target
from kernelforge.tilelang_versions import INSTALL, refusal

# No -lineinfo: it embeds a temporary path, and makes cubins four times the size.
NVCC_FLAGS = ("--cubin", "-O3", "-std=c++20", "-w")
# No contraction, so that results do not depend on whether the CPU has fused multiply-add.
CPU_FLAGS = ("-c", "-O3", "-std=c++17", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off", "-fvisibility=hidden")
_C_FLAGS = ("-O2", "-fPIC", "-fvisibility=hidden")
_OUTPUT = ("-o", "output")
LINK_FLAGS = ("-shared", "-fno-lto", "-s", "-Wl,--as-needed,--build-id=none,-z,defs")
# These would change the output without changing its key.
_IGNORED_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "LD_RUN_PATH")
_OUT_OF_DISK = "No space left on device|Disk quota exceeded"
_OUT_OF_MEMORY = r"Killed|due to signal 9\b|[Oo]ut of memory|Cannot allocate memory|memory exhausted|std::bad_alloc"
_UNSUPPORTED_HOST = "unsupported (GNU|clang) version![^!.]*"


def package_folder(module: str) -> Path:
    spec = importlib.util.find_spec(module)
    if spec is None or spec.origin is None:
        raise BuildError(f"building needs {module}, which is not installed; {INSTALL}")
    return Path(spec.origin).parent


@functools.cache
def package_version(module: str, distribution: str) -> str:
    package_folder(module)
    return importlib.metadata.version(distribution)


def require_tilelang(least: str, subject: str) -> None:
    if problem := refusal(f"building {subject}", package_version("tilelang", "tilelang"), least):
        raise BuildError(problem)


def nvcc() -> str:
    """The nvcc of the `compiler` extra comes first, since that is the one that kernels are tested with."""
    homes = [os.path.join(folder, "nvidia", "cu13") for folder in sys.path if folder]
    homes += filter(None, [os.environ.get("CUDA_HOME")])
    path = os.pathsep.join([*(os.path.join(home, "bin") for home in homes), os.environ.get("PATH", "")])
    if found := shutil.which("nvcc", path=path):
        return os.path.abspath(found)
    raise BuildError(f"a CUDA target needs nvcc, which is not in site-packages, CUDA_HOME or PATH; {INSTALL}")


def _chosen_compiler(*variables: str) -> list[str]:
    """The command in the first of these variables that is set, or else g++. It may be several words: `ccache g++`."""
    variable = next((name for name in variables if os.environ.get(name, "").strip()), None)
    try:
        program, *arguments = shlex.split(os.environ[variable]) if variable else ["g++"]
    except ValueError as error:
        raise BuildError(f"{variable} is not a command: {error}") from None
    if found := shutil.which(program):
        return [os.path.abspath(found), *arguments]
    if variable:
        raise BuildError(f"{variable} names the compiler {quote(program)}, and there is no such program")
    raise BuildError("building needs g++, which is not on PATH; install it, or name another compiler in CXX")


def cxx_command() -> list[str]:
    """What compiles the launcher and cpu kernels, and links."""
    return _chosen_compiler("CXX")


def cuda_host_command() -> list[str]:
    """What nvcc preprocesses with. NVCC_CCBIN is nvcc's own variable, and may name the folder that holds g++."""
    if os.path.isdir(folder := os.environ.get("NVCC_CCBIN", "")) and not os.environ.get("CUDAHOSTCXX"):
        return [os.path.abspath(os.path.join(folder, "g++"))]
    return _chosen_compiler("CUDAHOSTCXX", "NVCC_CCBIN", "CXX")


def cxx() -> str:
    """The host compiler, as a shell would spell it."""
    return shlex.join(cxx_command())


def _cxx_version() -> str:
    """With any flags in CXX, since those shape the output too."""
    command = cxx_command()
    return " ".join([version_of(*command), *(word for word in command if word.startswith("-"))])


@functools.cache
def version_of(*command: str) -> str:
    text = _run([*command, "--version"], None).stdout
    found = re.search(r"\bV(\d+\.\d+\.\d+)", text)
    return found[1] if found else text.partition("\n")[0]


def compile_versions(target: Target) -> dict[str, str]:
    """The tools that shape an object."""
    compiler = (
        {"nvcc": version_of(nvcc())} if target.is_cuda else {"g++": _cxx_version(), "machine": platform.machine()}
    )
    return {"tilelang": package_version("tilelang", "tilelang"), **compiler}


def link_versions() -> dict[str, str]:
    """The tools that shape a library."""
    tvm_ffi = package_version("tvm_ffi", "apache-tvm-ffi")
    return {"g++": _cxx_version(), "machine": platform.machine(), "libc": platform.libc_ver()[1], "tvm-ffi": tvm_ffi}


def oldest_driver(target: Target) -> int:
    """As the driver states its version. A cubin loads on any driver of its major version of CUDA, or a later one."""
    return int(version_of(nvcc()).partition(".")[0]) * 1000 if target.is_cuda else 0


def compile_flags(target: Target) -> list[str]:
    if not target.is_cuda:
        return list(CPU_FLAGS)
    return [*NVCC_FLAGS, "-gencode", f"arch={target.name.replace('sm', 'compute')},code={target.name}"]


def is_in_toolkit(path: Path) -> bool:
    """Whether a path is part of the CUDA toolkit that nvcc belongs to."""
    try:
        home = Path(nvcc()).resolve().parent.parent
    except BuildError:
        return False
    return path.resolve().is_relative_to((home / "include").resolve())


def compile_object(
    target: Target, source: str, extra_flags: Sequence[str] = (), headers: Iterable[tuple[str, str]] = ()
) -> bytes:
    """`headers` are texts by their paths, which are relative to the source."""
    # Includes go through a link, so that no path of this machine reaches the output or nvcc's own shell.
    flags = [*compile_flags(target), "-Itilelang/src", "-Itilelang/3rdparty/cutlass/include", *extra_flags]
    filename = "kernels.cu" if target.is_cuda else "kernels.cc"
    files = {name: text.encode("utf-8", "surrogateescape") for name, text in (*headers, (filename, source))}
    if not target.is_cuda:
        return _produce(_running([*cxx_command(), *flags, filename]), files, "tilelang")

    def run_nvcc(folder: Path) -> None:
        _run([nvcc(), "-ccbin", _as_one_program(cuda_host_command(), folder), *flags, filename, *_OUTPUT], folder)

    return _produce(run_nvcc, files, "tilelang")


def _as_one_program(command: Sequence[str], folder: Path) -> str:
    """nvcc takes no arguments for its host compiler, and puts that one's path in a shell's command as it is."""
    if len(command) == 1 and shlex.quote(command[0]) == command[0]:
        return command[0]
    (folder / "host-c++").write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    (folder / "host-c++").chmod(0o700)
    return "./host-c++"


class Unit(NamedTuple):
    """A translation unit of C."""

    source: bytes
    #: By name.
    headers: tuple[tuple[str, bytes], ...]


@functools.lru_cache(maxsize=64)
def compile_unit(unit: Unit) -> bytes:
    """The results are remembered, since every library has the same launcher."""
    command = [*cxx_command(), "-c", *_C_FLAGS, "-Itvm_ffi/include", "-x", "c", "unit.c"]
    return _produce(_running(command), {**dict(unit.headers), "unit.c": unit.source}, "tvm_ffi")


def link_library(tables: bytes, files: Mapping[str, bytes]) -> bytes:
    """Compile the tables and link them with the .o files among these. The others are there to be included."""
    compiler, objects = cxx_command(), [name for name in sorted(files) if name.endswith(".o")]
    libraries = ["-Ltvm_ffi/lib", "-ltvm_ffi", "-ldl", "-lpthread"]

    def compile_and_link(folder: Path) -> None:
        _run([*compiler, "-c", *_C_FLAGS, "-Itvm_ffi/include", "-x", "c", "tables.c", "-o", "tables.o"], folder)
        _link_without_rpath([*compiler, *LINK_FLAGS, "tables.o", *objects, *libraries, *_OUTPUT], folder)

    return _produce(compile_and_link, {**files, "tables.c": tables}, "tvm_ffi")


def _link_without_rpath(command: Sequence[str], folder: Path) -> None:
    """conda's compilers add their own prefix to every link, as a place to look for libraries, and no flag stops that.

    Where one would, the linker's command that it prints is run in its place, less that path.
    """
    *notes, last = (line for line in _run([*command, "-###"], folder).stderr.splitlines() if "COLLECT_GCC" not in line)
    words = shlex.split(last)
    dropped = {place for at, word in enumerate(words) if word == "-rpath" for place in (at, at + 1)}
    dropped |= {at for at, word in enumerate(words) if word.startswith("-rpath=")}
    if not dropped:
        _run(command, folder)
        return
    # GCC's link step finds ld through this.
    paths = dict(note.split("=", 1) for note in notes if note.startswith("COMPILER_PATH="))
    _run([word for at, word in enumerate(words) if at not in dropped], folder, paths)


def _running(command: Sequence[str]) -> Callable[[Path], object]:
    return functools.partial(_run, [*command, *_OUTPUT])


def _produce(make: Callable[[Path], object], files: Mapping[str, bytes], headers: str) -> bytes:
    """`make` is given a new folder that holds the files and a link to a package, and writes `output` there."""
    try:
        with tempfile.TemporaryDirectory(prefix="kernelforge-") as name:
            folder = Path(name)
            (folder / headers).symlink_to(package_folder(headers))
            for filename, data in files.items():
                (folder / filename).parent.mkdir(parents=True, exist_ok=True)
                (folder / filename).write_bytes(data)
            make(folder)
            return (folder / "output").read_bytes()
    except OSError as error:
        raise BuildError(f"cannot compile in {tempfile.gettempdir()}: {error.strerror}") from None


def _run(
    command: Sequence[str], folder: Path | None, variables: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    environment = {name: value for name, value in os.environ.items() if name not in _IGNORED_VARIABLES}
    environment |= {"LC_ALL": "C", "TMPDIR": ".", **(variables or {})}
    try:
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        raise _failure(os.path.basename(command[0]), done.returncode, done.stdout + done.stderr, folder is not None)
    return done


def _failure(tool: str, status: int, log: str, had_source: bool) -> BuildError:
    """Only a KernelError blames the kernels. The tuner drops those, so a fault of the machine must not be one."""
    reason = f"{tool} exited with status {status}:\n{log.strip()[:6000]}"
    if status in (-signal.SIGKILL, 128 + signal.SIGKILL) or re.search(_OUT_OF_MEMORY, log):
        return OutOfHostMemoryError(reason)
    if found := re.search(_UNSUPPORTED_HOST, log):
        host = shlex.join(cuda_host_command())
        return BuildError(f"nvcc does not take the host compiler {host}: {found[0]}; name another in CUDAHOSTCXX")
    if not had_source or status < 0 or re.search(_OUT_OF_DISK, log):
        return BuildError(reason)
    return KernelError("build a library", reason)
