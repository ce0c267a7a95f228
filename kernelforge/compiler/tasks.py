"""What the compiler's workers run. Their owner imports this too, so TileLang is imported only when a task needs it."""

import os
from collections.abc import Callable
from typing import Any

from kernelforge.compiler import reads, toolchain
from kernelforge.compiler.flags import Setting
from kernelforge.compiler.lowered import Lowered, Subject
from kernelforge.compiler.objects import object_parts, saved_parts
from kernelforge.errors import BuildError, KernelError, describe_error
from kernelforge.frontend.declaration import Kernel
from kernelforge.frontend.loader import Parcel
from kernelforge.frontend.saved import SavedProgram
from kernelforge.targets import Target
from kernelforge.workers.process import Result
from kernelforge.workers.server import watched


def in_time(seconds: float, niceness: int, task: Callable[..., Result], *arguments: object) -> Result:
    os.nice(max(niceness - os.nice(0), 0))
    with watched(None, seconds):
        return task(*arguments)


def _check_alike(wanted: dict[str, str], found: dict[str, str]) -> None:
    """Otherwise a node would make other bytes than the key promises."""
    for name in {**wanted, **found}:
        if wanted.get(name) != found.get(name):
            raise BuildError(
                f"a worker on {os.uname().nodename} differs from this command in {name}: it has {found.get(name)},"
                f" not {wanted.get(name)}; every node needs the same kernelforge, plugin packages and compiler"
            )


def lower_kernel(parcel: Parcel, parts: dict[str, str], kernel: Kernel, name: str) -> Lowered:
    if parcel.plugin:
        reads.watch()
    op = parcel.open()
    _check_alike(parts, object_parts(op, kernel.target))
    from kernelforge.compiler.lower import lower

    try:
        lowered = lower(op.package, op.signature, kernel, name)
    except Exception as error:
        reason = str(error) if isinstance(error, BuildError) else describe_error(error, op.package)
        raise KernelError(f"lower {kernel}", reason) from None
    if op.plugin:
        reads.check(op)
    return lowered


def lower_program(parts: dict[str, str], saved: SavedProgram, subject: Subject, *arguments: Any) -> Lowered:
    """The arguments are the rest of `lower_saved`'s."""
    _check_alike(parts, saved_parts(subject.target))
    from kernelforge.compiler.lower_saved import lower_saved

    try:
        return lower_saved(saved, subject, *arguments)
    except Exception as error:
        reason = str(error) if isinstance(error, BuildError) else f"{type(error).__name__}: {str(error).strip()}"
        raise KernelError(f"lower {subject}", reason) from None


def compile_source(versions: dict[str, str], target: Target, text: str, setting: Setting) -> bytes:
    _check_alike(versions, toolchain.compile_versions(target))
    return toolchain.compile_object(target, text, setting.flags, setting.headers)
