"""What a library needs of the machine that loads it."""

import os
import re
from collections.abc import Iterable

from kernelforge.store.release import Library

#: The oldest that any wheel of torch runs on.
_OLDEST_GLIBC = (2, 17)


def glibc_needed(binary: bytes) -> tuple[int, int]:
    """The newest version that a library's symbols name."""
    versions = [(int(major), int(minor)) for major, minor in re.findall(rb"\0GLIBC_([0-9]+)\.([0-9]+)", binary)]
    return max([_OLDEST_GLIBC, *versions])


def glibc_found() -> tuple[int, int] | None:
    try:
        found = re.match(r"glibc ([0-9]+)\.([0-9]+)", os.confstr("CS_GNU_LIBC_VERSION") or "")
    except (OSError, ValueError):
        return None
    return (int(found[1]), int(found[2])) if found else None


def dotted(version: Iterable[int]) -> str:
    return ".".join(map(str, version))


def describe_needs(libraries: Iterable[Library]) -> str:
    libraries = list(libraries)
    if not libraries:
        return "nothing"
    machines = " and ".join(sorted({library.machine for library in libraries}))
    driver = f", and a driver for CUDA {cuda}" if (cuda := max(library.cuda for library in libraries)) else ""
    return f"{machines} Linux with glibc {dotted(max(library.glibc for library in libraries))} or later{driver}"


def misfit(library: Library) -> str | None:
    """Why this machine cannot load a library, if that is so."""
    if library.machine != (machine := os.uname().machine):
        return f"{library.filename} was built for {library.machine} hosts, but this is {machine}; build on one like it"
    if (found := glibc_found()) is None or found < library.glibc:
        has = f"glibc {dotted(found)}" if found else "another C library"
        return f"{library.filename} needs glibc {dotted(library.glibc)}, but this host has {has}; build on one like it"
    return None


def misfits(libraries: Iterable[Library]) -> list[str]:
    return list(filter(None, map(misfit, libraries)))
