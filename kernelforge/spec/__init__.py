"""YAML specs: finding them, and reading them into typed variants."""

import os
from collections.abc import Sequence
from pathlib import Path

from kernelforge import shipped
from kernelforge.errors import SpecError, printable, quote, unknown_name
from kernelforge.frontend.recording import is_recording, read_recording
from kernelforge.spec.reader import read_spec
from kernelforge.spec.requests import Request, Spec, ops_of

__all__ = ["Request", "Spec", "find_specs", "ops_of", "read_path", "read_spec"]


def read_path(path: Path) -> Spec:
    """A spec's file, or a recording's folder."""
    if not os.path.isdir(path):
        return read_spec(path)
    recording = read_recording(path)
    return Spec(recording.name, str(path), (), (), (), recording)


def find_specs(arguments: Sequence[str]) -> list[Spec]:
    """Read the specs that files, folders, recordings and built-in names stand for. None means every built-in one."""
    built_in = {path.stem: path for path in _specs_in(shipped.SPECS)}
    paths = [path for argument in arguments for path in _paths(argument, built_in)] or list(built_in.values())
    specs: dict[str, Spec] = {}
    for path in {path.resolve(): path for path in paths}.values():
        spec = read_path(path)
        if spec.name in specs:
            raise SpecError(
                f"{printable(specs[spec.name].path)} and {printable(spec.path)} are both named {quote(spec.name)},"
                " so one would replace the other; give one a different `name:`"
            )
        specs[spec.name] = spec
    ops_of(specs.values())
    return [specs[name] for name in sorted(specs)]


def _paths(argument: str, built_in: dict[str, Path]) -> list[Path]:
    if os.path.isdir(argument):
        if is_recording(Path(argument)):
            return [Path(argument)]
        if paths := _specs_in(Path(argument)):
            return paths
        if argument not in built_in:
            raise SpecError(f"{printable(argument)}: this folder has no .yaml or .yml file, and is not a recording")
    elif os.path.exists(argument):
        return [Path(argument)]
    if argument not in built_in:
        missing = unknown_name("kernelforge", "built-in spec", argument, built_in)
        raise SpecError(f"{printable(argument)}: no such file or folder, and {missing}")
    return [built_in[argument]]


def _specs_in(folder: Path) -> list[Path]:
    return sorted(
        path for path in folder.iterdir() if path.suffix.lower() in (".yaml", ".yml") and not path.name.startswith(".")
    )
