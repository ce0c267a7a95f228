"""The commands that say why: explain and doctor."""

import importlib.metadata
import importlib.util
import platform
from collections.abc import Callable, Sequence

import click

from kernelforge.cli import options
from kernelforge.cli.output import count, print_json, print_table
from kernelforge.cli.targeting import preferred_models, spec_targets
from kernelforge.compiler import explain as explaining
from kernelforge.compiler import toolchain
from kernelforge.compiler.build import Builder
from kernelforge.compiler.gpu import Gpu, driver_version, present_gpu
from kernelforge.errors import BuildError, CacheError, printable
from kernelforge.spec import find_specs
from kernelforge.store import host
from kernelforge.store.cache import Cache
from kernelforge.store.release import Release
from kernelforge.store.verify import verify
from kernelforge.targets import Target, best_target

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


def _tool(find: Callable[[], str]) -> str | None:
    try:
        return f"{toolchain.version_of(find())} at {find()}"
    except BuildError:
        return None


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
    """Show the tools, the device and the cache found, and whether they fit."""
    gpu, driver, glibc = present_gpu(), driver_version(), host.glibc_found()
    target = gpu and best_target(gpu.capability)
    found = {
        "python": platform.python_version(),
        "host": f"{platform.machine()} {platform.system()}, "
        + (f"glibc {host.dotted(glibc)}" if glibc else "no glibc"),
        **{name: _package(module) for module, name in _PACKAGES.items()},
        "g++": _tool(toolchain.cxx),
        "nvcc": _tool(toolchain.nvcc),
        "gpu": gpu and f"{gpu.model}, {'target ' + target.name if target else 'which no target runs on'}",
        "driver": driver and f"CUDA {host.dotted(driver)}",
        "cache": str(cache.path),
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
    except CacheError as error:
        problems.append(str(error))
    builds = ["cpu", *["CUDA targets"] * bool(found["nvcc"])] if found["tilelang"] and found["g++"] else []
    found["can build"] = " and ".join(builds) or "nothing: that needs g++ and `pip install 'kernelforge-aot[compiler]'`"

    if as_json:
        print_json({"found": found, "problems": problems})
    else:
        print_table("Found", ["", ""], [(name, value or "none") for name, value in found.items()])
        click.echo("\n".join(f"problem: {printable(problem)}" for problem in problems) or "no problems")
    click.get_current_context().exit(1 if problems else 0)
