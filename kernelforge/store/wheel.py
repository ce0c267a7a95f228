"""A bundle as a wheel, whose package loads it."""

import base64
import hashlib
import io
import keyword
import re
import sys
import zipfile
from pathlib import Path

from packaging.tags import Tag
from packaging.version import InvalidVersion, Version

from kernelforge.errors import CacheError, quote
from kernelforge.store import files, host
from kernelforge.store.bundle import Bundle

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]*([-_.][A-Za-z0-9]+)*")
#: A package of one of these names would hide what it needs.
_TAKEN = {"kernelforge", "kernelforge_aot", "torch", "tvm_ffi", "platformdirs", *sys.stdlib_module_names}
#: For each format, the first version that reads it. Every later one does too.
_READERS = {1: "kernelforge-aot>=0.1.0", 2: "kernelforge-aot>=0.2.0"}
_PACKAGE = '''\
"""Kernels that kernelforge built ahead of time. They need {needs}."""

import os
from collections.abc import Iterable
from typing import Any, Literal

import kernelforge

#: The bundle, which the commands take as `--cache`.
PATH = os.path.join(os.path.dirname(__file__), "bundle")
RELEASE = "{release}"


def load(
    *,
    on_miss: Literal["raise", "fallback"] = "raise",
    miss_log: str | os.PathLike[str] | None = None,
    pdl: bool = True,
    trust: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None = None,
) -> kernelforge.Kernels:
    """`kernelforge.load`, for the kernels in this package."""
    # kernelforge 0.1 has no such argument.
    later: dict[str, Any] = {{}} if trust is None else {{"trust": trust}}
    return kernelforge.load(PATH, on_miss=on_miss, miss_log=miss_log, pdl=pdl, **later)
'''


def package_name(name: str) -> str:
    """What a wheel of that name is imported as. Raises ValueError for a name that cannot be both."""
    package = re.sub(r"[-.]", "_", name).lower()
    if not _NAME.fullmatch(name) or len(name) > 100:
        raise ValueError(f"{quote(name)} is not a name such as llama-kernels: letters and digits, joined by - _ or .")
    if package in _TAKEN or keyword.iskeyword(package):
        raise ValueError(f"{quote(name)} cannot name a package, since Python or kernelforge uses that name")
    return package


def _is_normal(version: str) -> bool:
    """Whether a file's name can hold it as it is: PEP 440's normal form, without an epoch."""
    try:
        parsed = Version(version)
    except InvalidVersion:
        return False
    # A local part may keep its leading zeros, as in +2026.01.
    public, _, local = version.partition("+")
    return public == parsed.public and not parsed.epoch and bool(re.fullmatch(r"[a-z0-9.]*", local))


def check_version(version: str) -> str:
    if not _is_normal(version):
        raise ValueError(f"{quote(version)} is not a version in normal form, such as 1.2.0 or 2026.12.1+h100")
    return version


def _tag(bundle: Bundle) -> Tag:
    libraries = bundle.release.libraries
    if len(machines := sorted({library.machine for library in libraries})) != 1:
        raise CacheError(
            f"a wheel is for one CPU architecture, and this release has {' and '.join(machines) or 'none'}"
        )
    major, minor = max(library.glibc for library in libraries)
    return Tag("py3", "none", f"manylinux_{major}_{minor}_{machines[0]}")


def write_wheel(bundle: Bundle, folder: Path, name: str, version: str | None) -> Path:
    """The same bundle gives the same bytes. Its libraries link to no Python, so one wheel suits every version."""
    package, release = package_name(name), bundle.release.id
    version, tag = check_version(version or f"0+r{release}"), _tag(bundle)
    needs = host.describe_needs(bundle.release.libraries)
    info, reader = f"{package}-{version}.dist-info", _READERS[bundle.release.format]
    texts = {
        f"{package}/__init__.py": _PACKAGE.format(needs=needs, release=release),
        f"{package}/py.typed": "",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        f"Summary: kernelforge release {release}, for {needs}\nRequires-Python: >=3.10\nRequires-Dist: {reader}\n",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nGenerator: kernelforge\nRoot-Is-Purelib: false\nTag: {tag}\n",
    }
    contents = {f"{package}/bundle/{path}": data for path, data in bundle.contents.items()}
    contents |= {path: text.encode() for path, text in texts.items()}
    record = [
        f"{path},sha256={base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip('=')},{len(data)}\n"
        for path, data in contents.items()
    ]
    contents[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()

    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as wheel:
        for member, data in contents.items():
            entry = zipfile.ZipInfo(member)
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)
    path = folder / f"{package}-{version}-{tag}.whl"
    if not files.create(path, archive.getvalue()) and files.read(path) != archive.getvalue():
        raise CacheError(f"{path} exists and holds something else; give another --wheel-version")
    return path
