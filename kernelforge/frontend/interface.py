"""How a TileLang function is called, as plain data: its parameters, and the sizes that they have in common."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from kernelforge.signature import DTYPES
from kernelforge.signature.expressions import Expr, Operation, apply, names_in, to_python

#: By TileLang's class of node.
_OPERATORS = {"Add": "+", "Sub": "-", "Mul": "*", "FloorDiv": "//", "FloorMod": "%", "Min": "min", "Max": "max"}
#: torch's name for each of TileLang's dtypes that has another. torch keeps numbers of under 8 bits in bytes.
_TORCH_NAMES = {
    **{alias: name for name, dtype in DTYPES.items() for alias in (*dtype.aliases, dtype.unpacked) if alias},
    **{f"{kind}{bits}": f"{kind}8" for kind in ("int", "uint") for bits in (1, 2, 4)},
    "custom[tfloat32]": "float32",
    "tfloat32": "float32",
}
#: The name of a size that is too involved for an expression.
UNKNOWN = "?"


class Parameter(NamedTuple):
    name: str
    #: As TileLang names it.
    dtype: str
    #: In torch's elements. None for a scalar.
    shape: tuple[Expr, ...] | None = None
    #: How many of the kernel's numbers one of torch's elements holds.
    packing: int = 1

    @property
    def torch_dtype(self) -> str:
        return _TORCH_NAMES.get(self.dtype, self.dtype)

    def __str__(self) -> str:
        sizes = "" if self.shape is None else f"[{', '.join(map(size_text, self.shape))}]"
        return f"{self.name}: {self.dtype}{sizes}"


class Interface(NamedTuple):
    """A size that is a scalar parameter has that parameter's name."""

    parameters: tuple[Parameter, ...]
    #: The places of those that a call allocates and returns.
    outputs: tuple[int, ...]

    @property
    def passed(self) -> list[int]:
        """The places of the parameters that a call passes."""
        return [place for place in range(len(self.parameters)) if place not in self.outputs]

    @property
    def inputs(self) -> list[int]:
        return [place for place in self.passed if self.parameters[place].shape is not None]

    @property
    def tensors(self) -> list[int]:
        """In the order in which a library takes them. The scalars follow."""
        return [*self.inputs, *self.outputs]

    @property
    def scalars(self) -> list[int]:
        return [place for place in self.passed if self.parameters[place].shape is None]

    def names(self, places: Sequence[int]) -> tuple[str, ...]:
        return tuple(self.parameters[place].name for place in places)

    def sizes_in(self, places: Sequence[int]) -> list[str]:
        """The names in the shapes of some parameters."""
        shapes = [self.parameters[place].shape or () for place in places]
        return list(dict.fromkeys(name for shape in shapes for size in shape for name in names_in(size)))

    def __str__(self) -> str:
        passed, returned = (", ".join(str(self.parameters[at]) for at in part) for part in (self.passed, self.outputs))
        return f"({passed}) -> ({returned})" if returned else f"({passed})"


def size_text(size: Expr) -> str:
    """As an op's declaration would spell it."""
    text = to_python(size).replace("_min(", "min(").replace("_max(", "max(")
    return text[1:-1] if isinstance(size, Operation) and text.startswith("(") else text


class _Names:
    """Distinct variables get distinct names, which are plain."""

    def __init__(self) -> None:
        self._given: dict[Any, str] = {}

    def of(self, variable: Any, wanted: str, *, may_share: bool = False) -> str:
        if variable not in self._given:
            name = re.sub(r"[^A-Za-z0-9_]", "_", wanted)
            name = name if name[:1].isalpha() else f"v{name}"
            while not may_share and name in self._given.values():
                name += "_"
            self._given[variable] = name
        return self._given[variable]

    def size(self, node: Any, *, may_share: bool) -> Expr:
        kind = type(node).__name__
        if kind == "IntImm":
            return int(node.value) if node.value >= 0 else apply("-", 0, -int(node.value))
        if kind in ("Var", "SizeVar"):
            return self.of(node, str(node.name), may_share=may_share)
        if kind == "Cast":
            return self.size(node.value, may_share=may_share)
        if kind in _OPERATORS:
            return apply(_OPERATORS[kind], *(self.size(each, may_share=may_share) for each in (node.a, node.b)))
        return UNKNOWN


def read_interface(function: Any, outputs: Sequence[int]) -> Interface:
    names, params = _Names(), list(function.params)
    buffers = [function.buffer_map.get(param) for param in params]
    parameters = [
        Parameter(names.of(param, str(param.name)), str(param.dtype))
        if buffer is None
        else Parameter(names.of(param, str(buffer.name)), str(buffer.dtype))
        for param, buffer in zip(params, buffers, strict=True)
    ]
    for place in sorted(range(len(params)), key=lambda place: place in outputs):
        if (buffer := buffers[place]) is not None:
            # TileLang matches an output's variables with those of the inputs by name.
            shape = [names.size(size, may_share=place in outputs) for size in buffer.shape]
            bits = 8 if str(buffer.dtype) == "bool" else int(buffer.dtype.bits * buffer.dtype.lanes)
            if (packing := max(8 // bits, 1)) > 1 and shape:
                shape[-1] = shape[-1] // packing if isinstance(shape[-1], int) else apply("//", shape[-1], packing)
            parameters[place] = parameters[place]._replace(shape=tuple(shape), packing=packing)
    return Interface(tuple(parameters), tuple(outputs))
