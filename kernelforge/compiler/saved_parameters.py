"""What each variable of a saved program stands for. A call must meet what TileLang itself would check."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from tilelang import tvm

from kernelforge.compiler.analysis import Node, nodes
from kernelforge.compiler.kernel_parameters import Scope, require_assumptions
from kernelforge.errors import BuildError
from kernelforge.frontend.interface import Interface
from kernelforge.signature import DTYPES
from kernelforge.signature.call import over_limits
from kernelforge.signature.dtypes import SCALAR_DTYPES
from kernelforge.signature.expressions import Expr, Place, apply, solve

tirx = tvm.tirx
_UNKNOWN = "unknown"


class _Stated(NamedTuple):
    """One size or stride of a parameter."""

    #: As the function states it, and as a call gives it.
    node: Node
    value: Expr
    #: Holds if the tensor was passed. None where it must be.
    passed: Expr | None
    #: For a stride: holds if any element is reached through it.
    matters: Expr | None = None


def check_interface(function: Node, interface: Interface) -> None:
    if function.attrs.get("tl.host_mapped_params"):
        raise BuildError("it takes a tensor in the host's memory, and the launcher passes only those on the GPU")
    for parameter in interface.parameters:
        if parameter.shape is None and parameter.dtype not in (*SCALAR_DTYPES, "uint64"):
            raise BuildError(f"its parameter {parameter.name} is a {parameter.dtype}, which the launcher cannot pass")
        if parameter.shape is not None and parameter.torch_dtype not in DTYPES:
            raise BuildError(f"its parameter {parameter.name} holds {parameter.dtype}, and no torch tensor does")
    ranks = [len(parameter.shape or ()) for parameter in interface.parameters]
    counts = {
        "tensors": len(interface.tensors),
        "scalars": len(interface.scalars),
        "axes in a tensor": max(ranks, default=0),
    }
    if problems := over_limits(counts):
        raise BuildError(problems[0])


def _extents(index: int, buffer: Node, packing: int, passed: Expr | None) -> Iterator[_Stated]:
    shape, strides = list(buffer.shape), list(buffer.strides)
    for axis, node in enumerate(shape):
        is_last = axis == len(shape) - 1
        size, stride = Place("shape", index, axis), Place("stride", index, axis)
        yield _Stated(node, apply("*", size, packing) if packing > 1 and is_last else size, passed)
        packed = functools.reduce(lambda a, b: a * b, shape[axis + 1 :], tirx.const(1, "int64"))
        matters = apply("&&", apply(">", size, 1), apply("not", Place("empty", index)))
        value = apply("*", stride, packing) if packing > 1 and not is_last else stride
        yield _Stated(strides[axis] if strides else packed, value, passed, matters)


def _define(scope: Scope, variable: Node, stated: list[_Stated]) -> None:
    """From the first tensor that shows it. As in TileLang, it is 0 where all of those are None."""
    ways = []
    for each in stated:
        if each.node.same_as(variable):
            ways.append((each.passed, each.value))
        elif not ways and [part for part in set(nodes(each.node, tirx.Var)) if not scope.knows(part)] == [variable]:
            scope.define(variable, _UNKNOWN)
            inverse = solve(scope.read(each.node), _UNKNOWN, each.value)
            scope.forget(variable)
            ways += [(each.passed, inverse)] if inverse is not None else []
    if ways:
        value: Expr = 0
        for passed, shown in reversed(ways):
            value = shown if passed is None else apply("select", passed, shown, value)
        scope.define(variable, value)
        if str(variable.dtype) == "int32":
            scope.require("<=", value, 2**31 - 1)


def bind_saved(scope: Scope, function: Node, interface: Interface, host: Node) -> None:
    """A tensor that no step uses may be None."""
    params = list(function.params)
    for index, place in enumerate(interface.scalars):
        scope.define(params[place], Place("real" if "float" in interface.parameters[place].dtype else "integer", index))
    steps = [call for call in nodes(host.body, tirx.Call) if getattr(call.op, "name", "") != "tirx.isnullptr"]
    used = {argument for call in steps for argument in call.args if isinstance(argument, tirx.Var)}

    stated: list[_Stated] = []
    for index, place in enumerate(interface.tensors):
        buffer = function.buffer_map[params[place]]
        if scope.knows(buffer.data):
            raise BuildError(f"its parameter {buffer.name} shares one T.Tensor with another; each needs its own")
        scope.define(buffer.data, Place("data", index))
        if is_used := buffer.data in used:
            scope.require_true(Place("passed", index))
        stated += _extents(
            index, buffer, interface.parameters[place].packing, None if is_used else Place("passed", index)
        )

    # A size that stands alone is surer than one in an expression, and a size than a stride.
    stated.sort(
        key=lambda each: (not isinstance(each.node, tirx.Var), each.matters is not None, each.passed is not None)
    )
    for variable in (variable for each in stated for variable in nodes(each.node, tirx.Var)):
        if not scope.knows(variable):
            _define(scope, variable, stated)
    for node, value, passed, matters in sorted(stated, key=lambda each: each.matters is not None):
        if (wanted := scope.read(node)) != value:
            guard = apply("==", value, wanted)
            for condition in filter(None, (matters, passed)):
                guard = apply("when", condition, guard)
            scope.require_true(guard)
    require_assumptions(scope, function)
