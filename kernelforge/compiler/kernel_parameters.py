"""Matching a kernel's parameters with its op's signature: what each variable stands for, and what a call must meet.

Variables are matched by identity, since TileLang renames and reorders them.
"""

from collections.abc import Sequence

from tilelang import tvm

from kernelforge.compiler.analysis import Node, callee, nodes
from kernelforge.compiler.launch_plan import C_TYPES
from kernelforge.errors import BuildError
from kernelforge.signature import DTYPES, Form, Scalar, Signature, Tensor
from kernelforge.signature.expressions import Expr, Place, apply

tirx = tvm.tirx

_INT32_MAX = 2**31 - 1
#: By TileLang's class of node.
_OPERATORS = {
    **{"Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "And": "&&", "Or": "||"},
    **{"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="},
}
_INTEGER_OPERATORS = {"Mod": "remainder", "FloorDiv": "//", "FloorMod": "%", "Min": "min", "Max": "max"}
#: By the name of TileLang's intrinsic.
_INTRINSICS = {
    "tirx.if_then_else": "select",
    "tirx.bitwise_and": "&",
    "tirx.bitwise_or": "|",
    "tirx.bitwise_xor": "^",
    "tirx.shift_left": "<<",
    "tirx.shift_right": ">>",
}
_DIVISIONS = ("/", "remainder", "//", "%")


def c_type(dtype: object) -> str:
    if str(dtype) not in C_TYPES:
        raise BuildError(f"the launcher cannot pass a {dtype} value")
    return C_TYPES[str(dtype)]


def _is_integer(node: Node) -> bool:
    return str(node.dtype).startswith(("int", "uint"))


class Scope:
    """The expression that each variable of a kernel stands for, and the guards found so far."""

    def __init__(self, host: Node) -> None:
        self._known: dict[Node, Expr] = {}
        self._definitions = {bind.var: bind.value for bind in nodes(host.body, tirx.Bind)}
        self.guards: dict[Expr, None] = {}
        #: While it is set, a guard need hold only where this does.
        self.condition: Expr | None = None

    def knows(self, variable: Node) -> bool:
        return variable in self._known

    def define(self, variable: Node, value: Expr) -> None:
        self._known[variable] = value

    def forget(self, variable: Node) -> None:
        del self._known[variable]

    def require(self, operator: str, *operands: Expr) -> None:
        self.require_true(apply(operator, *operands))

    def require_true(self, guard: Expr) -> None:
        if self.condition is not None:
            guard = apply("||", apply("not", self.condition), guard)
        self.guards[guard] = None

    def read(self, node: Node) -> Expr:
        """Integers are 64-bit throughout, so that the guards themselves do not overflow."""
        kind = type(node).__name__
        if isinstance(node, tirx.Var) and node in self._known:
            return self._known[node]
        if isinstance(node, tirx.Var) and node in self._definitions:
            return self.read(self._definitions[node])
        if kind == "IntImm":
            return int(node.value)
        if kind == "FloatImm":
            return float(node.value)
        if kind == "Cast":
            if _is_integer(node) and _is_integer(node.value) and str(node.dtype) in ("int32", "int64"):
                return self.read(node.value)
            return apply("cast", c_type(node.dtype), self.read(node.value))
        if kind == "Not":
            return apply("not", self.read(node.a))
        if kind == "Select":
            return apply("select", *map(self.read, (node.condition, node.true_value, node.false_value)))
        if callee(node) in _INTRINSICS:
            first, *rest = map(self.read, node.args)
            if "shift" in callee(node):
                first = apply("cast", "int64_t", first)
            return apply(_INTRINSICS[callee(node)], first, *rest)
        if kind in _OPERATORS or (kind in _INTEGER_OPERATORS and _is_integer(node)):
            operator, left, right = (_OPERATORS | _INTEGER_OPERATORS)[kind], self.read(node.a), self.read(node.b)
            if operator in _DIVISIONS and _is_integer(node) and not isinstance(right, int):
                # The host would end the whole process.
                self.require("!=", right, 0)
            return apply(operator, left, right)
        raise BuildError(f"the launcher cannot compute `{node}` from a call's sizes, strides and scalars")


def _split(signature: Signature, function: Node) -> tuple[list[Node], list[Node], dict[int, Node]]:
    """Its tensors, its numbers, and by a scalar's place, any flag that asks whether that one is None."""
    buffers = [function.buffer_map[param] for param in function.params if param in function.buffer_map]
    numbers = [param for param in function.params if param not in function.buffer_map]
    flags = {
        place: number
        for place, (name, scalar) in enumerate(signature.typed_scalars.items())
        for number in numbers[len(signature.scalars) :]
        if scalar.optional and (str(number.name), str(number.dtype)) == (f"{name}_is_none", "bool")
    }
    return buffers, [number for number in numbers if not any(map(number.same_as, flags.values()))], flags


def check_parameters(signature: Signature, form: Form, function: Node, *, is_cuda: bool) -> None:
    """A kernel takes the op's tensors in order, then its scalars, then optionally the multiprocessor count."""
    buffers, numbers, _ = _split(signature, function)
    for place, (name, buffer) in enumerate(zip(signature.tensors, buffers, strict=False)):
        for earlier in range(place):
            if buffers[earlier].data.same_as(buffer.data):
                first = signature.tensors[earlier]
                raise BuildError(f"its parameters {first} and {name} share one T.Tensor; each needs its own")
    for wanted, given in ((signature.tensors, buffers), (signature.scalars, numbers[: len(signature.scalars)])):
        names = [str(each.name) for each in given]
        if sorted(names) == sorted(wanted) and names != list(wanted):
            raise BuildError(f"its parameters must be in the order {', '.join(wanted)}")
    if len(buffers) != len(form.tensors) or len(numbers) - len(signature.scalars) not in (0, 1):
        raise BuildError(f"its parameters must be {', '.join(signature.tensors + signature.scalars)}")
    for (name, scalar), number in zip(signature.typed_scalars.items(), numbers, strict=False):
        _check_scalar(name, scalar, str(number.dtype))
    for name, tensor, buffer in zip(signature.tensors, form.tensors, buffers, strict=True):
        _check_tensor(name, tensor, buffer, is_cuda=is_cuda)


def _check_scalar(name: str, scalar: Scalar, found: str) -> None:
    if scalar.python_type is float and found not in ("float32", "float64"):
        raise BuildError(f"its parameter {name} must be T.float32 or T.float64, since a call may pass any number")
    if scalar.python_type is not float and found != scalar.dtype:
        raise BuildError(f"its parameter {name} must be T.{scalar.dtype}, as the op declares it")


def _check_tensor(name: str, tensor: Tensor, buffer: Node, *, is_cuda: bool) -> None:
    dtype, rank = DTYPES[tensor.dtype], tensor.rank
    allowed, reason = [dtype.unpacked or dtype.name, *dtype.aliases], ""
    is_narrow_float = dtype.kind == "float" and dtype.item_bytes == 1
    if dtype.name.endswith("fnuz") or (is_narrow_float and not is_cuda):
        allowed, reason = ["uint8"], f", since TileLang has no {dtype.name} on {'CUDA' if is_cuda else 'cpu'}"
    if str(buffer.dtype) not in allowed or (len(buffer.shape), len(buffer.strides)) != (rank, rank):
        raise BuildError(f"its parameter {name} must be a {allowed[0]} tensor with {rank} dimensions{reason}")


def bind_parameters(scope: Scope, signature: Signature, form: Form, function: Node) -> None:
    """Define the function's variables, and require what its tensors and its assumptions state."""
    buffers, numbers, flags = _split(signature, function)
    for index, (scalar, number) in enumerate(zip(signature.scalar_types, numbers, strict=False)):
        value: Expr = Place("real" if scalar.python_type is float else "integer", index)
        scope.define(number, value)
        if index in flags:
            scope.define(flags[index], Place("none", index))
        elif scalar.optional and str(number.dtype) == "float32":
            # None reaches the kernel as 0. A tiny number must not be rounded to mean that.
            scope.require("||", apply("==", value, 0), apply("!=", apply("cast", "float", value), 0))
    if len(numbers) > len(signature.scalars):
        scope.define(numbers[-1], Place("multiprocessors"))

    stated: list[tuple[Node, Expr]] = []
    for index, (tensor, buffer) in enumerate(zip(form.tensors, buffers, strict=True)):
        scope.define(buffer.data, Place("data", index))
        extents = list(_extents(scope, index, tensor, buffer))
        for axis in _axes_that_show_absence(form, buffers, index):
            extents[axis] = apply("select", Place("passed", index), extents[axis], 0)
        stated += zip((*buffer.shape, *buffer.strides), extents, strict=True)
    for node, value in stated:
        if isinstance(node, tirx.Var) and not scope.knows(node):
            scope.define(node, value)
            if str(node.dtype) == "int32":
                scope.require("<=", value, _INT32_MAX)
    for node, value in stated:
        if (wanted := scope.read(node)) != value:
            scope.require("==", value, wanted)
    require_assumptions(scope, function)


def _axes_that_show_absence(form: Form, buffers: Sequence[Node], index: int) -> list[int]:
    """An optional tensor with no dimension of its own is not empty when it is absent, so its kernel could not tell.

    Instead, the run-time sizes that the kernel gives to that tensor alone are then 0.
    """
    tensor = form.tensors[index]
    required = {name for each in form.tensors if not each.optional for name in each.names}
    if not tensor.optional or not set(tensor.names) <= required:
        return []
    others = [size for place, buffer in enumerate(buffers) if place != index for size in buffer.shape]
    return [
        axis
        for axis, size in enumerate(buffers[index].shape)
        if isinstance(size, tirx.Var) and not any(map(size.same_as, others))
    ]


def require_assumptions(scope: Scope, function: Node) -> None:
    for call in nodes(function.body, tirx.Call):
        if callee(call) == "tirx.assume" and _is_about_parameters(scope, call.args[0]):
            scope.require_true(scope.read(call.args[0]))


def _extents(scope: Scope, index: int, tensor: Tensor, buffer: Node) -> Sequence[Expr]:
    """A tensor's sizes and then its strides, in the elements that the kernel counts."""
    *outer, last = range(len(buffer.shape))
    sizes: list[Expr] = [Place("shape", index, axis) for axis in (*outer, last)]
    strides: list[Expr] = [Place("stride", index, axis) for axis in (*outer, last)]
    dtype = DTYPES[tensor.dtype]
    if str(buffer.dtype) == dtype.unpacked:
        scope.require("==", strides[last], 1)
        sizes[last] = apply("*", sizes[last], dtype.lanes)
        strides[:last] = [apply("*", strides[axis], dtype.lanes) for axis in outer]
    return [*sizes, *strides]


def _is_about_parameters(scope: Scope, condition: Node) -> bool:
    parts = nodes(condition, tirx.Var, tirx.BufferLoad)
    return all(isinstance(part, tirx.Var) and scope.knows(part) for part in parts)
