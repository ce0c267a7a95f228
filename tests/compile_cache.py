"""What the compilers have made, shared between tests, xdist's workers, runs and checkouts.

It stands in for TileLang, nvcc and g++ where they have been given the same input before. A build still plans, stores,
counts and publishes as it would, so its output and its cache are the same. Failures are never kept.

It applies in pytest's own process, but for tests marked `cold`. `python -m tests.compile_cache ARGUMENTS` is the
`kernelforge` command with it.
"""

import contextlib
import functools
import importlib.util
import os
import pickle
import shutil
import tempfile
import time
from pathlib import Path

import platformdirs

import kernelforge
from kernelforge.cli import main
from kernelforge.compiler import toolchain
from kernelforge.compiler.compiling import Compiler
from kernelforge.compiler.objects import object_parts
from kernelforge.frontend.declaration import TracedOp
from kernelforge.store.files import checksum

FOLDER = Path(os.environ.get("KERNELFORGE_TEST_CACHE") or platformdirs.user_cache_dir("kernelforge-tests"))
_KEPT_SECONDS = 3 * 24 * 3600
_PACKAGE = Path(kernelforge.__file__).parent
#: A compiler that a test has put in this one's place is always run.
_GXX = shutil.which("g++")

_real_lower, _real_compile, _real_run = Compiler.lower, Compiler.compile, toolchain._run
#: The digests of lowered kernels whose objects may be shared.
_shareable = set()


def _digest(*parts):
    return checksum(repr(parts).encode())


@functools.cache
def _driving_code():
    """The code that calls the compilers, which is in no object's key."""
    paths = sorted(path for path in _PACKAGE.glob("compiler/*.py") if path.stem in ("compiling", "tasks", "toolchain"))
    return _digest([path.read_bytes() for path in paths])


@functools.cache
def _committed_kernels():
    paths = [*(Path(__file__).parent / "plugins").rglob("kernel.py"), _PACKAGE / "plugin" / "template" / "kernel.py"]
    return {path.read_bytes() for path in paths}


def _is_committed(op):
    """A kernel that a test writes may read anything or have side effects, so it is always compiled."""
    if isinstance(op, TracedOp):
        return False
    (folder,) = importlib.util.find_spec(op.package).submodule_search_locations
    source = Path(folder, "kernel.py")
    return not op.plugin or (source.is_file() and source.read_bytes() in _committed_kernels())


def _find(key):
    try:
        os.utime(FOLDER / key)
        return pickle.loads((FOLDER / key).read_bytes())
    except (OSError, EOFError, pickle.UnpicklingError):
        return None


def _keep(key, value):
    FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=FOLDER, delete=False) as file:
        pickle.dump(value, file, protocol=5)
    os.replace(file.name, FOLDER / key)
    return value


def _lower(compiler, plan):
    if not _is_committed(plan.op):
        return _real_lower(compiler, plan)
    parts, names = object_parts(plan.op, plan.kernels[0].target), map(plan.name, range(len(plan.kernels)))
    key = _digest(_driving_code(), plan.op.package, parts, plan.kernels, list(names))
    keys = [f"{key}-{index}" for index in range(len(plan.kernels))]
    found = list(map(_find, keys))
    waits = [None] * len(keys) if all(found) else _real_lower(compiler, plan)

    def wait(index):
        found[index] = found[index] or _keep(keys[index], waits[index]())
        _shareable.add(_digest(found[index]))
        return found[index]

    return [functools.partial(wait, index) for index in range(len(keys))]


def _compile(compiler, lowered):
    digests, target = list(map(_digest, lowered)), lowered[0].kernel.target
    if not _shareable.issuperset(digests):
        return _real_compile(compiler, lowered)
    tools = toolchain.compile_versions(target), toolchain.cxx_command(), toolchain.cuda_host_command()
    key = _digest(_driving_code(), tools, toolchain.compile_flags(target), digests)
    return _find(key) or _keep(key, _real_compile(compiler, lowered))


def _run(command, folder, *rest):
    """Compiling the launcher and linking. All that g++ reads is in the folder, or is named by the tools' versions."""
    if command[0] != _GXX or folder is None or not (folder / "tvm_ffi").is_symlink() or "-o" not in command:
        return _real_run(command, folder, *rest)
    inputs = {path.name: checksum(path.read_bytes()) for path in sorted(folder.iterdir()) if path.is_file()}
    key = _digest(toolchain.link_versions(), command, rest, inputs)
    output = folder / command[command.index("-o") + 1]
    if found := _find(key):
        done, made = found
        if made is not None:
            output.write_bytes(made)
        return done
    done = _real_run(command, folder, *rest)
    _keep(key, (done, output.read_bytes() if output.exists() else None))
    return done


def use():
    Compiler.lower, Compiler.compile, toolchain._run = _lower, _compile, _run


@contextlib.contextmanager
def bypassed():
    Compiler.lower, Compiler.compile, toolchain._run = _real_lower, _real_compile, _real_run
    try:
        yield
    finally:
        use()


def lock_path(op, target):
    """One for each state of the source, so that checkouts wait only for work that they can use."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    return FOLDER / f"{_digest(_driving_code(), object_parts(op, target))}.lock"


def prune():
    for path in FOLDER.glob("[0-9a-f]" * 64 + "*"):
        with contextlib.suppress(FileNotFoundError):
            if path.stat().st_mtime < time.time() - _KEPT_SECONDS:
                path.unlink()


if __name__ == "__main__":
    use()
    main(prog_name="kernelforge")
