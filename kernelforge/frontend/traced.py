"""A program that somebody else's code has just traced: what identifies it, and how people would name it.

This imports TileLang.
"""

import contextlib
import enum
import functools
import inspect
import json
import math
import numbers
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tilelang
import torch
from tilelang import tvm
from tilelang.transform import pass_config

from kernelforge.frontend import headers, ir_json
from kernelforge.frontend.interface import Interface, read_interface
from kernelforge.frontend.saved import SavedProgram
from kernelforge.keys import Json
from kernelforge.store.files import checksum
from kernelforge.store.programs import Listing

_OPTION_ATTRIBUTES = ("tilelang_out_idx", "tilelang_pass_configs", "tilelang_compile_flags")
_DEVICE_FLAGS = "tl.device_compile_flags"
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_LONGEST_VALUE = 200


def _words(flags: Sequence[str] | str | None) -> list[str]:
    return [word for flag in ([flags] if isinstance(flags, str) else flags or ()) for word in shlex.split(str(flag))]


def _plain(value: Any) -> Any:
    """The value of a pass config, as JSON holds it. One from a function's attributes is in TVM's types."""
    if isinstance(value, tvm.tirx.IntImm):
        return bool(value.value) if str(value.dtype) == "bool" else value.value
    if isinstance(value, enum.Enum | tvm.tirx.StringImm | tvm.tirx.FloatImm):
        return _plain(value.value)
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Mapping):
        return {_plain(name): _plain(each) for name, each in value.items()}
    return list(map(_plain, value)) if isinstance(value, Sequence) else value


def shown(value: Any) -> Any:
    """An argument as an index holds it. Equal ones are shown alike in every process."""
    if value is None or isinstance(value, bool) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, numbers.Integral) and not isinstance(value, enum.Enum):
        return int(value)
    text = str(value).removeprefix("torch.") if isinstance(value, str | torch.dtype) else _ADDRESS.sub("", repr(value))
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."


def name_of(function: Any) -> str:
    function = getattr(function, "orig_func", function)
    return f"{function.__module__}:{getattr(function, '__qualname__', type(function).__name__)}".replace(
        "<locals>.", ""
    )


def _held_by(function: Any) -> Json:
    """The plain values in a closure."""
    held = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            if isinstance(cell.cell_contents, int | float | str | tuple | torch.dtype | None):
                held[name] = cell.cell_contents
    return held


class Traced:
    """The options are final, as TileLang's cache gets them: those in the function's attributes are among them."""

    def __init__(
        self,
        function: Any,
        out_idx: Sequence[int] | int | None,
        pass_configs: Mapping[Any, Any] | None,
        compile_flags: Sequence[str] | str | None,
    ) -> None:
        #: `bare` lacks the attributes that hold options.
        self.function = self.bare = function
        attributes = function.attrs or {}
        for name in _OPTION_ATTRIBUTES:
            if name in attributes:
                self.bare = self.bare.without_attr(name)
        places = attributes.get("tilelang_out_idx", ()) if out_idx is None else out_idx
        count = len(function.params)
        self.outputs = tuple(range(count)[int(each)] for each in ([places] if isinstance(places, int) else places))
        # This adds the configs that the environment sets.
        self.pass_configs: Json = _plain(pass_config.normalize_pass_configs(pass_configs))
        self.compile_flags = [*_words(self.pass_configs.pop(_DEVICE_FLAGS, None)), *_words(compile_flags)]

        # Lowering renames some variables in place, so the function keeps the script that it had at first.
        if (script := getattr(function, "kernelforge_script", None)) is None:
            script = function.kernelforge_script = self.bare.script(show_meta=True)
        sources = self._strings() if "include" in script else []
        self._headers = headers.gather(self.compile_flags, "\n".join(sources), Path(tilelang.__file__).parent)
        flags, files, moves = self._headers
        for path, place in moves:
            # A script spells a path in one of two ways.
            spelled = "".join(chr(byte) if byte < 128 else f"\\x{byte:02X}" for byte in os.fsencode(path))
            script = script.replace(spelled, place).replace(spelled.replace("/", r"\\/"), place)
        parts = [tilelang.__version__, script, self.outputs, self.pass_configs, flags, files]
        #: Of all that shapes its kernel, and of no path or line number.
        self.digest = checksum(json.dumps(parts, sort_keys=True).encode())[:32]

    def _strings(self) -> list[str]:
        """Any source that the program brings is among them."""
        nodes = json.loads(tvm.ir.save_json(self.bare))["nodes"]
        return [node["data"] for node in nodes if node["type"] == "ffi.String"]

    @functools.cached_property
    def interface(self) -> Interface:
        return read_interface(self.function, self.outputs)

    def saved(self, rewritten: Mapping[str, Sequence[str]]) -> SavedProgram:
        ir, version = ir_json.save(self.bare), tilelang.__version__
        return SavedProgram(self.digest, version, ir, self.outputs, self.pass_configs, self._headers, dict(rewritten))

    def listing(self, maker: Any = None, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> Listing:
        """`maker` is the Python function that traced it from these arguments, where that is known."""
        given: Json = {}
        if maker is None:
            maker = getattr(self.function, "orig_func", None)
        else:
            parameters = inspect.signature(maker).parameters
            given = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
            given |= {**dict(zip(parameters, args, strict=False)), **(kwargs or {})}
        passed = {parameter.name for parameter in self.interface.parameters}
        given = (_held_by(maker) if maker else {}) | {name: each for name, each in given.items() if name not in passed}
        arguments = {name: shown(each) for name, each in given.items() if not isinstance(each, torch.Tensor)}
        function = name_of(maker) if maker else str(self.function.attrs["global_symbol"])
        return Listing(self.digest, function, arguments, str(self.interface))
