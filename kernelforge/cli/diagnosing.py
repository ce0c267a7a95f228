"""The commands that say why: explain and doctor."""

import importlib.metadata
import importlib.util
import platform
import shlex
from collections.abc import Callable, Sequence

import click

from kernelforge.cli import options
from kernelforge.cli.output import count, print_json, print_table
from kernelforge.cli.targeting import preferred_models, spec_targets
from kernelforge.compiler import explain as explaining
from kernelforge.compiler import toolchain
from kernelforge.compiler.build import Builder
from kernelforge.compiler.compiling import default_jobs
from kernelforge.compiler.gpu import Gpu, driver_version, present_gpu
from kernelforge.compiler.self_test import trial_build
from kernelforge.errors import BuildError, CacheError, printable
from kernelforge.runtime.native import map_library
from kernelforge.spec import find_specs
from kernelforge.store import host
from kernelforge.store.cache import Cache
from kernelforge.store.release import Library, Release
from kernelforge.store.verify import publishing_problem, verify
from kernelforge.targets import CPU, TARGETS, Target, best_target

_REASONS_SHOWN = 10
#: By module. A server needs the first two.
_PACKAGES = {"torch": "torch", "tvm_ffi": "apache-tvm-ffi", "tilelang": "tilelang", "ray": "ray", "s3fs": "s3fs"}


@click.command()
@options.specs
@options.targets
@options.gpu
@options.common
def explain(spec_names: Sequence[str], targets: Sequence[Target], gpu: str | None, cache: Cache, as_json: bool) -> None:
    """Say what `build` would rebuild, and why."""
    specs, present = find_specs(spec_names), present_gpu()
    builder = Builder(cache, models=preferred_models(gpu, present))
    changes = explaining.explain(builder, spec_targets(specs, targets, present, "explaining"))
    if as_json:
        print_json({"libraries": [change._asdict() for change in changes]})
        return
    for op, target, action, to_compile, reasons in changes:
        work = {"keep": "up to date", "remove": "remove", "build": f"compile {count(to_compile, 'kernel')}, and link"}
        click.echo(f"{op} for {target}: {work[action]}")
        more = [f"and {len(reasons) - _REASONS_SHOWN:,} more; --json lists them all"] * (len(reasons) > _REASONS_SHOWN)
        for reason in (*reasons[:_REASONS_SHOWN], *more):
            click.echo(f"  {printable(reason)}")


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


def _try_building(cuda: Target | None) -> tuple[list[str], list[str]]:
    """The targets that a trial build worked for, and the problems."""
    worked, problems = [], []
    for target in (CPU, cuda) if cuda else (CPU,):
        try:
            built = trial_build(target)
        except (BuildError, CacheError) as error:
            problems.append(f"a build for {target.name} fails: {error}")
            continue
        worked.append(target.name)
        problems += _serving_problems(*built)
    return worked, problems


def _misfits(release: Release, gpu: Gpu | None, driver: tuple[int, int] | None) -> list[str]:
    """Why the release cannot be served on this machine. One with no GPU may be only a builder."""
    problems = host.misfits(release.libraries)[:1]
    built = release.targets
    if gpu and built:
        if not (target := best_target(gpu.capability, built)):
            chip = "sm_{}{}".format(*gpu.capability)
            problems.append(f"release {release.id} was built for {', '.join(built)}, but the {gpu.model} is {chip}")
        elif (
            driver and (cuda := max(each.cuda for each in release.libraries if each.target == target.name)) > driver[0]
        ):
            found = f"this driver supports up to CUDA {host.dotted(driver)}"
            problems.append(f"release {release.id} was built with CUDA {cuda}, and {found}")
    return problems


@click.command()
@options.common
def doctor(cache: Cache, as_json: bool) -> None:
    """Show the tools, the device and the cache found, and try a small build with them."""
    gpu, driver, glibc = present_gpu(), driver_version(), host.glibc_found()
    target = best_target(gpu.capability) if gpu else None
    found = {
        "python": platform.python_version(),
        "host": f"{platform.machine()} {platform.system()}, "
        + (f"glibc {host.dotted(glibc)}" if glibc else "no glibc"),
        **{name: _package(module) for module, name in _PACKAGES.items()},
        "g++": _tool(toolchain.cxx_command),
        "nvcc": _tool(lambda: [toolchain.nvcc()]),
        "nvcc's g++": _tool(toolchain.cuda_host_command),
        "jobs": str(default_jobs()),
        "gpu": gpu and f"{gpu.model}, {'target ' + target.name if target else 'which no target runs on'}",
        "driver": driver and f"CUDA {host.dotted(driver)}",
        "cache": None if cache.unlocated else str(cache.path),
        "release": None,
    }
    problems = [f"serving needs {name}" for name in list(_PACKAGES.values())[:2] if not found[name]]
    try:
        if not cache.is_absent():
            release, damage, _ = verify(cache)
            problems += damage
            if release:
                built = ", ".join(release.targets) or "no target"
                found["release"] = f"{release.id}, for {built}; it needs {host.describe_needs(release.libraries)}"
                problems += _misfits(release, gpu, driver)
                if release.libraries and not problems:
                    problems += _serving_problems(release.libraries[0], cache.read_library(release.libraries[0]))
    except CacheError as error:
        problems.append(str(error))

    verdict = "no problems"
    # A server may have another TileLang, for its own use.
    if found["tilelang"] == toolchain.TILELANG:
        worked, failures = _try_building(target or (TARGETS["sm_90a"] if found["nvcc"] else None))
        problems = list(dict.fromkeys([*problems, *failures]))
        found["can build"] = " and ".join("cpu" if name == "cpu" else "CUDA targets" for name in worked) or "nothing"
        if not found["nvcc"]:
            verdict = "this machine can serve, but build only for cpu: it has no nvcc"
        if not cache.unlocated and (unwritable := publishing_problem(cache)):
            found["can build"] = f"{found['can build']}, in another cache: {unwritable}"
            verdict = "this machine can serve this cache, but not build in it"
            # A server's cache is often read-only. One that also has no release is of no use.
            problems += [] if found["release"] else [unwritable]
    else:
        found["can build"] = f"nothing: that needs TileLang {toolchain.TILELANG}, from the `compiler` extra"
        verdict = "this machine can serve, but not build"

    if as_json:
        print_json({"found": found, "problems": problems})
    else:
        print_table("Found", ["", ""], [(name, value or "none") for name, value in found.items()])
        click.echo("\n".join(f"problem: {printable(problem)}" for problem in problems) or verdict)
    click.get_current_context().exit(1 if problems else 0)
