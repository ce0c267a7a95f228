"""A program as plain data, so that it can be built where the code that traced it is absent."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from kernelforge.frontend.headers import OWN, Headers
from kernelforge.frontend.program import Program
from kernelforge.keys import Json


class SavedProgram(NamedTuple):
    digest: str
    #: The version that traced it. No other one reads its IR.
    tilelang: str
    #: As `ir_json` saves it.
    ir: str
    #: The places of the parameters that a call allocates and returns.
    outputs: tuple[int, ...]
    pass_configs: Json
    headers: Headers
    #: By target: the CUDA before and after a callback of the program's, if one changed it.
    rewritten: dict[str, Sequence[str]]

    def open(self) -> Program:
        from kernelforge.frontend import ir_json

        return Program(ir_json.load(self.ir), self.pass_configs)

    def to_json(self) -> Json:
        return {**self._asdict(), "headers": self.headers._asdict()}

    @staticmethod
    def from_json(data: Json) -> "SavedProgram":
        flags, files, moves = (data["headers"][name] for name in Headers._fields)
        for path, _ in files:
            if not os.path.normpath(path).startswith(f"{OWN}/"):
                raise ValueError(f"the header {path!r} lies outside the program")
        headers = Headers(tuple(flags), tuple(map(tuple, files)), tuple(map(tuple, moves)))
        return SavedProgram(**{**data, "outputs": tuple(data["outputs"]), "headers": headers})
