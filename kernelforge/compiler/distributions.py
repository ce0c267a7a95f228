"""Installed distributions: which one holds a module, what it requires, and a digest of its files that reads few."""

import base64
import csv
import hashlib
import importlib.metadata
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from kernelforge.compiler.digest import digest

#: Their files, and what they require, are no part of a kernel's source.
TOOLS = ("tilelang", "apache-tvm-ffi", "torch", "kernelforge-aot")


class Installed(NamedTuple):
    name: str
    #: Its `.dist-info` folder.
    info: Path


def _normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _in_folder(folder: Path) -> list[Installed]:
    records = sorted(folder.glob("*.dist-info/RECORD"))
    return [Installed(_normalised(path.parent.stem.partition("-")[0]), path.parent) for path in records]


def owner(module: str, path: Path) -> Installed | None:
    """The distribution that installed a module's file. An editable one installs none."""
    depth = module.count(".") + (1 if path.name.startswith("__init__.") else 0)
    folder = path.parents[min(depth, len(path.parents) - 1)]
    line = f"\n{path.relative_to(folder).as_posix()},".encode()
    likeliest_first = sorted(_in_folder(folder), key=lambda each: each.name != _normalised(module))
    return next((each for each in likeliest_first if line in b"\n" + (each.info / "RECORD").read_bytes()), None)


def with_requirements(first: Installed) -> list[Installed]:
    """It, and those that are installed of all that it requires, directly or not. Extras are left out."""
    from packaging.requirements import InvalidRequirement, Requirement

    present = {each.name: each for folder in reversed(sys.path) for each in _in_folder(Path(folder))}
    found, pending = {first.name: first}, [first]
    while pending:
        each = pending.pop()
        texts = None if each.name in TOOLS else importlib.metadata.Distribution.at(each.info).requires
        for text in texts or ():
            try:
                requirement = Requirement(text)
            except InvalidRequirement:
                continue
            name = _normalised(requirement.name)
            is_needed = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
            if is_needed and name in present and name not in found:
                found[name] = present[name]
                pending.append(present[name])
    return list(found.values())


def contents(installed: Installed) -> tuple[str, list[str]]:
    """A digest of its files, and their real paths. The installer's own hashes serve for files not changed since."""
    record, folder = installed.info / "RECORD", os.path.realpath(installed.info.parent)
    installed_at, hashes, paths = record.stat().st_mtime_ns, {}, []
    for row in csv.reader(record.read_text(encoding="utf-8").splitlines()):
        name, stated, size = [*row, "", "", ""][:3]
        path = os.path.join(folder, name)
        # Scripts, metadata and bytecode differ from one installation to the next.
        if (
            name.startswith(("../", "/", f"{installed.info.name}/"))
            or "__pycache__" in name
            or not os.path.isfile(path)
        ):
            continue
        status = os.stat(path)
        if not stated.startswith("sha256=") or status.st_mtime_ns > installed_at or str(status.st_size) != size:
            made = hashlib.sha256(Path(path).read_bytes()).digest()
            stated = "sha256=" + base64.urlsafe_b64encode(made).decode().rstrip("=")
        hashes[name] = stated
        paths.append(os.path.realpath(path) if os.path.islink(path) else path)
    return digest(sorted(hashes.items())), paths
