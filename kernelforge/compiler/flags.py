"""What a program gives the compiler beside its source: flags, as TileLang derives them, and its own headers."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

from kernelforge.compiler import toolchain
from kernelforge.errors import BuildError, printable
from kernelforge.frontend.headers import OWN
from kernelforge.frontend.loader import source_files
from kernelforge.frontend.program import Program
from kernelforge.targets import Target

_ABSOLUTE_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<](/[^">]*)', re.MULTILINE)
#: A path that is a whole flag, or that follows an option's name, such as -I.
_ABSOLUTE_IN_FLAG = re.compile(r"(?:^|[=,@]|(?:^|[=,])-[A-Za-z-]+)(/[^,]*)")


class Setting(NamedTuple):
    """Kernels share a translation unit only if they have the same one."""

    flags: tuple[str, ...] = ()
    #: Texts by their paths, which are relative to the source.
    headers: tuple[tuple[str, str], ...] = ()
    #: The text that a kernel puts before its own, as with `T.import_source`.
    preludes: tuple[str, ...] = ()
    #: The start of the source, where that is split off. The unit has it once.
    head: str = ""


def compiler_flags(program: Program, target: Target) -> list[str]:
    """Those that TileLang would add to its compiler's, in its order."""
    flags, configs = program.all_compile_flags(), program.all_pass_configs()
    if target.is_cuda:
        if str(configs.get("tl.cuda_compiler", "nvcc")) != "nvcc":
            raise BuildError(f"it asks for the compiler {configs['tl.cuda_compiler']}, and kernels are built with nvcc")
        device = configs.get("tl.device_compile_flags", [])
        flags = [*([device] if isinstance(device, str) else map(str, device)), *flags]
        if configs.get("tl.enable_fast_math"):
            flags.append("--use_fast_math")
        if (level := configs.get("tl.ptxas_register_usage_level")) is not None:
            flags.append(f"--ptxas-options=--register-usage-level={int(level)}")
    try:
        return [word for flag in flags for word in shlex.split(flag)]
    except ValueError as error:
        raise BuildError(f"its compile flags cannot be split into words: {error}") from None


def self_contained(source: str, flags: list[str], preludes: list[str], folder: Path) -> tuple[str, Setting]:
    """The same compile, with no path of this machine. So it can run on any node, and its key covers all that it reads.

    The files of the op's `folder` go with it. Any others must be TileLang's or CUDA's, whose versions the key holds.
    """
    tilelang = str(toolchain.package_folder("tilelang"))

    def relative(text: str) -> str:
        return text.replace(str(folder), OWN).replace(tilelang, "tilelang")

    headers: tuple[tuple[str, str], ...] = ()
    if any(str(folder) in text for text in (source, *flags)):
        native = sorted(path for path in source_files(folder) if path.suffix != ".py")
        headers = tuple((relative(str(path)), path.read_text("utf-8", "surrogateescape")) for path in native)
        flags = ["-I.", *flags]
    source, setting = relative(source), Setting(tuple(map(relative, flags)), headers, tuple(map(relative, preludes)))

    paths = [path for text in (source, *dict(headers).values()) for path in _ABSOLUTE_INCLUDE.findall(text)]
    paths += [path for flag in setting.flags if not flag.startswith("-D") for path in _ABSOLUTE_IN_FLAG.findall(flag)]
    for path in paths:
        if not toolchain.is_in_toolkit(Path(path)):
            raise BuildError(
                f"it reads {printable(path)}, and a build would not see that change; copy it into the op's folder"
            )
    return source, setting
