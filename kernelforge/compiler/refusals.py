"""Kernels that TileLang accepts, but that one plain launch would run wrongly or not at all."""

import math

from tilelang import tvm

from kernelforge.compiler.analysis import Node, callee, nodes
from kernelforge.errors import BuildError
from kernelforge.signature import Signature

tirx = tvm.tirx
_MOST_THREADS = 1024
#: The launcher does the work of these itself.
_HOST_CALLS = ("__tvm_set_device", "__tvm_tensormap_create_tiled")


def check_parameters(signature: Signature, function: object) -> None:
    if not isinstance(function, tirx.PrimFunc):
        raise BuildError(f"build() must return a function made with @T.prim_func, not {type(function).__name__}")
    buffers = [function.buffer_map[param] for param in function.params if param in function.buffer_map]
    numbers = [param for param in function.params if param not in function.buffer_map]
    for at, (name, buffer) in enumerate(zip(signature.tensors, buffers, strict=False)):
        if first := next((signature.tensors[i] for i in range(at) if buffers[i].data.same_as(buffer.data)), None):
            raise BuildError(f"its parameters {first} and {name} share one T.Tensor; each needs its own")
    for wanted, given in ((signature.tensors, buffers), (signature.scalars, numbers[: len(signature.scalars)])):
        if sorted(names := [str(each.name) for each in given]) == sorted(wanted) and names != list(wanted):
            raise BuildError(f"its parameters must be in the order {', '.join(wanted)}")
    for name, param in zip(signature.scalars, numbers, strict=False):
        if str(param.dtype) not in ("float32", "float64"):
            raise BuildError(f"its parameter {name} must be T.float32 or T.float64, since a call may pass any number")


def check_launch(signature: Signature, symbol: str, function: Node, host: Node, device: Node) -> None:
    def launches(statement: Node) -> list[Node]:
        return [call for call in nodes(statement, tirx.Call) if callee(call) == symbol]

    if any(map(launches, nodes(host.body, tirx.For, tirx.While, tirx.IfThenElse))):
        raise BuildError("its T.Kernel is inside a loop or a branch, and a call is one launch; move that into T.Kernel")
    for call in nodes(host.body, tirx.Call):
        if getattr(call.op, "name", None) == "tirx.tvm_call_packed" and callee(call) not in (symbol, *_HOST_CALLS):
            raise BuildError(f"it needs the host to call {callee(call)}, which the launcher does not")
    if device.attrs.get("use_cooperative_groups"):
        raise BuildError("it synchronises its whole grid, and the launcher makes no cooperative launch")
    extents = dict(device.attrs.get("thread_extent", {}))
    block = [size for tag, size in extents.items() if str(tag).startswith("threadIdx")]
    if (threads := math.prod(int(size) for size in block if isinstance(size, tirx.IntImm))) > _MOST_THREADS:
        raise BuildError(f"it has {threads:,} threads a block, and a block can have {_MOST_THREADS:,}")

    # The tuner finds the writes that go through an intrinsic.
    stored = {str(store.buffer.data.name) for store in nodes(device.body, tirx.BufferStore) if _is_param(store, device)}
    buffers = [function.buffer_map[param] for param in function.params if param in function.buffer_map]
    for name, buffer in zip(signature.inputs, buffers, strict=False):
        if str(buffer.data.name) in stored and name not in signature.mutates:
            raise BuildError(f"it writes to its input {name}, which the op must then name in `mutates`")


def _is_param(store: Node, device: Node) -> bool:
    return any(map(store.buffer.data.same_as, device.params))
