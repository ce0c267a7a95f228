"""The C that stands between a call and one kernel: what the kernel requires of its tensors, and how to launch it.

The requirements come from the kernel as written, and the launch from the host function that TileLang lowers it to.
Variables are matched by identity, since TileLang renames and reorders them.
"""

import re
from collections.abc import Iterator

from tilelang import tvm

from kernelforge.compiler.analysis import Node, alignment, callee, nodes
from kernelforge.errors import BuildError
from kernelforge.frontend.declaration import Kernel
from kernelforge.signature import Signature

tirx = tvm.tirx

_C_TYPES = {"handle": "void *", "int32": "int32_t", "int64": "int64_t", "float32": "float", "float64": "double"}
_INFIX = {"Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "Mod": "%", "And": "&&", "Or": "||"}
_INFIX |= {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}
_PREFIX = {"FloorDiv": "kf_floordiv", "FloorMod": "kf_floormod", "Min": "kf_min", "Max": "kf_max"}
_GRID_LIMITS = {"blockIdx.x": 2**31 - 1, "blockIdx.y": 65535, "blockIdx.z": 65535}
_GEOMETRY = ("blockIdx.", "threadIdx.", "tir.cluster_dim_")
_SHARED = "tirx.use_dyn_shared_memory"
_TENSOR = re.compile(r"t\[(\d+)\]")
_SCALAR = re.compile(r"call->scalars\[(\d+)\]")


class _Scope:
    """The C for each variable of a kernel, and the conditions under which the kernel is right."""

    def __init__(self, signature: Signature, host: Node) -> None:
        self.signature = signature
        self.bound: list[tuple[Node, str]] = []
        self.definitions = nodes(host.body, tirx.Bind)
        self.conditions: dict[str, None] = {}

    def find(self, variable: Node) -> str | None:
        return next((text for known, text in self.bound if known.same_as(variable)), None)

    def require(self, condition: str) -> None:
        self.conditions[condition] = None

    def c(self, node: Node) -> str:
        """An expression in C. Integers are 64-bit throughout, so that the checks themselves cannot overflow."""
        kind = type(node).__name__
        if isinstance(node, tirx.Var):
            definition = next((bind.value for bind in self.definitions if bind.var.same_as(node)), None)
            if text := self.find(node) or (definition is not None and self.c(definition)):
                return text
        elif kind in ("IntImm", "FloatImm"):
            return repr(node.value + 0)
        elif kind == "Cast":
            return (
                self.c(node.value) if "int" in str(node.value.dtype) and "int" in str(node.dtype) else self.cast(node)
            )
        elif kind in _INFIX:
            return f"({self.c(node.a)} {_INFIX[kind]} {self.c(node.b)})"
        elif kind in _PREFIX and "int" in str(node.dtype):
            return f"{_PREFIX[kind]}({self.c(node.a)}, {self.c(node.b)})"
        elif kind == "Not":
            return f"!{self.c(node.a)}"
        raise BuildError(f"the launcher cannot compute `{node}` from a call's sizes, strides and scalars")

    def cast(self, node: Node) -> str:
        return f"({_c_type(node.dtype)}){self.c(node.value)}"

    def bind_parameters(self, kernel: Kernel, function: Node) -> None:
        """A kernel takes the op's tensors in order, then its scalars, then optionally the multiprocessor count."""
        tensors = self.signature.form(kernel.family.dtype, kernel.family.options).tensors
        buffers = [function.buffer_map[param] for param in function.params if param in function.buffer_map]
        numbers = [param for param in function.params if param not in function.buffer_map]
        scalars = [f"call->scalars[{index}]" for index in range(len(self.signature.scalars))]
        if len(buffers) != len(tensors) or len(numbers) - len(scalars) not in (0, 1):
            raise BuildError(f"its parameters must be {', '.join(self.signature.tensors + self.signature.scalars)}")
        self.bound += zip(numbers, [*scalars, "(int64_t)call->multiprocessors"], strict=False)
        for number, scalar in zip(numbers, scalars, strict=False):
            # Without a default, None reaches the kernel as 0. A tiny number must not be rounded to mean that.
            if str(number.dtype) == "float32" and not self.signature.scalar_defaults:
                self.require(f"{scalar} == 0 || (float){scalar} != 0")

        stated: list[tuple[Node, str]] = []
        for index, (name, tensor, buffer) in enumerate(zip(self.signature.tensors, tensors, buffers, strict=True)):
            rank = len(tensor.dims) + tensor.folded
            if (str(buffer.dtype), len(buffer.shape), len(buffer.strides)) != (tensor.dtype, rank, rank):
                raise BuildError(f"its parameter {name} must be a {tensor.dtype} tensor with {rank} dimensions")
            self.bound.append((buffer.data, f"t[{index}].data"))
            stated += [(size, f"t[{index}].shape[{axis}]") for axis, size in enumerate(buffer.shape)]
            stated += [(step, f"t[{index}].stride[{axis}]") for axis, step in enumerate(buffer.strides)]
        for node, text in stated:
            if isinstance(node, tirx.Var) and self.find(node) is None:
                self.bound.append((node, text))
                if str(node.dtype) == "int32":
                    self.require(f"{text} <= INT32_MAX")
        for node, text in stated:
            if self.c(node) != text:
                self.require(f"{text} == {self.c(node)}")
        for call in nodes(function.body, tirx.Call):
            if callee(call) == "tirx.assume" and self._is_about_parameters(call.args[0]):
                self.require(self.c(call.args[0]))

    def _is_about_parameters(self, condition: Node) -> bool:
        parts = nodes(condition, tirx.Var, tirx.BufferLoad)
        return all(isinstance(part, tirx.Var) and self.find(part) for part in parts)

    def refusals(self) -> Iterator[str]:
        names = self.signature.tensors
        for condition in self.conditions:
            culprit = found[1] if (found := _TENSOR.search(condition)) else 0
            readable = _TENSOR.sub(lambda match: names[int(match[1])], condition)
            readable = _SCALAR.sub(lambda match: self.signature.scalars[int(match[1])], readable)
            yield f'if (!({condition})) return "{culprit} {re.sub(r"kf_|[(]uintptr_t[)]", "", readable)}";'


def _c_type(dtype: object) -> str:
    if str(dtype) not in _C_TYPES:
        raise BuildError(f"the launcher cannot pass a {dtype} value")
    return _C_TYPES[str(dtype)]


def _braces(values: list[str]) -> str:
    return "{" + (", ".join(values) or "0") + "}"


def _tiling(scope: _Scope, arguments: list[Node]) -> str:
    """The initialiser of a TMA descriptor, from the arguments of TileLang's call to create one."""
    dtype, rank, address, *rest = map(scope.c, arguments)
    shape, strides, box, steps = (rest[part * int(rank) : (part + 1) * int(rank)] for part in range(4))
    scope.require(f"(uintptr_t){address} % 16 == 0")
    for size in shape:
        scope.require(f"{size} > 0 && {size} <= INT32_MAX")
    for stride in strides[1:]:
        scope.require(f"{stride} % 16 == 0 && {stride} < {2**40}")
    arrays = map(_braces, (shape, strides[1:], box, steps))
    return _braces([dtype, rank, address, *arrays, *rest[4 * int(rank) :]])


def _cuda_launch(scope: _Scope, device: Node, calls: list[Node], launch: list[Node]) -> tuple[list[str], int]:
    maps = [call.args[1:] for call in calls if callee(call) == "__tvm_tensormap_create_tiled"]
    lines = []
    for index, (param, value) in enumerate(zip(device.params, launch, strict=False)):
        if tiling := next((list(rest) for descriptor, *rest in maps if descriptor.same_as(value)), None):
            lines.append(f"kf_tensor_map p{index};")
            lines.append(f"if (!kf_encode(call, &p{index}, &(kf_tiling){_tiling(scope, tiling)})) return false;")
        else:
            lines.append(f"{_c_type(param.dtype)} p{index} = {_argument(scope, device, param, value)};")

    # A tag that is only a flag has no value, and asks for something that the launcher decides or lacks.
    tags = [str(tag) for tag in device.attrs["tirx.kernel_launch_params"] if "programmatic" not in str(tag)]
    if unknown := [tag for tag in tags if tag != _SHARED and not tag.startswith(_GEOMETRY)]:
        raise BuildError(f"the launcher does not support {unknown[0]}")
    values = dict(zip(tags, map(scope.c, launch[len(device.params) :]), strict=True))
    for tag, limit in _GRID_LIMITS.items():
        if not values.get(tag, "1").isdigit():
            scope.require(f"{values[tag]} <= {limit}")
    if not values.get(_SHARED, "0").isdigit():
        raise BuildError("its shared memory must have a constant size")
    geometry = _braces([_braces([values.get(prefix + axis, "1") for axis in "xyz"]) for prefix in _GEOMETRY])
    pointers = _braces([f"&p{index}" for index in range(len(device.params))])
    lines.append(f"return kf_launch(call, &(kf_geometry){geometry}, (void *[]){pointers});")
    return lines, int(values.get(_SHARED, 0))


def _argument(scope: _Scope, device: Node, param: Node, value: Node) -> str:
    text = scope.c(value)
    if str(param.dtype) == "handle":
        scope.require(f"(uintptr_t){text} % {alignment(device, param)} == 0")
    return text


def write_glue(
    signature: Signature, kernel: Kernel, symbol: str, function: Node, host: Node, device: Node
) -> tuple[str, int]:
    """The C functions `refusal_SYMBOL` and `run_SYMBOL`, and the kernel's dynamic shared memory in bytes."""
    scope = _Scope(signature, host)
    scope.bind_parameters(kernel, function)
    calls = nodes(host.body, tirx.Call)
    launches = [call for call in calls if callee(call) == symbol]
    if len(launches) != 1:
        raise BuildError(f"a kernel must launch exactly once, and this launches {len(launches)} times")
    launch = [argument for argument in launches[0].args if not isinstance(argument, tirx.StringImm)]

    if kernel.target.is_cuda:
        declaration = ""
        run, shared_bytes = _cuda_launch(scope, device, calls, launch)
    else:
        declaration = f"int32_t {symbol}({', '.join(_c_type(param.dtype) for param in device.params)});\n"
        arguments = [_argument(scope, device, *pair) for pair in zip(device.params, launch, strict=True)]
        run = [f'return !{symbol}({", ".join(arguments)}) || kf_fail(call, "launch {symbol} failed");']
        shared_bytes = 0

    def body(lines: list[str]) -> str:
        return "{\n" + "".join(f"  {line}\n" for line in ["const kf_view *t = call->tensors;", *lines]) + "}\n"

    refusal = body([*scope.refusals(), "return NULL;"])
    text = f"const char *refusal_{symbol}(const kf_call *call) {refusal}"
    return f"{declaration}{text}bool run_{symbol}(kf_call *call) {body(run)}", shared_bytes
