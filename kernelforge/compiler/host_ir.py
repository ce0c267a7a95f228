"""Reading a launch plan from the host function that TileLang lowers a kernel to.

Whatever that function does and a plan cannot hold is refused here, with the reason.
"""

import functools
import math
from collections.abc import Mapping, Sequence

from tilelang import tvm

from kernelforge.compiler import analysis
from kernelforge.compiler.analysis import Node, callee, nodes
from kernelforge.compiler.kernel_parameters import Scope, c_type
from kernelforge.compiler.launch_plan import (
    Argument,
    Extent,
    Im2ColMap,
    Launch,
    LaunchPlan,
    Memset,
    Names,
    Step,
    TensorMap,
)
from kernelforge.errors import BuildError
from kernelforge.frontend.program import MEMSET
from kernelforge.signature.expressions import Expr, Place, apply
from kernelforge.targets import Target

tirx = tvm.tirx

_MOST_THREADS = 1024
_MOST_BLOCKS = (2**31 - 1, 65535, 65535)
_TILED_MAP = "__tvm_tensormap_create_tiled"
_TENSOR_MAPS = (_TILED_MAP, "__tvm_tensormap_create_im2col")
#: The launcher has no need of these.
_IGNORED_CALLS = ("__tvm_set_device", "tirx.assume")
_GRID, _BLOCK, _CLUSTER = "blockIdx.", "threadIdx.", "tir.cluster_dim_"
_SHARED = "tirx.use_dyn_shared_memory"


def read_plan(
    scope: Scope,
    names: Names,
    target: Target,
    host: Node,
    devices: Mapping[str, Node],
    spare: Sequence[Node],
    *,
    is_saved: bool = False,
) -> LaunchPlan:
    """`scope` knows the kernel's parameters. `spare` are the buffers of its workspace that were made parameters.

    A saved program has no other kernel to take a call, so its guards ask only for the alignment that it surely needs.
    """
    reader = _Reader(scope, names, target, devices, is_saved)
    for buffer in spare:
        reader.allocate(buffer)
    reader.read_function(host)
    steps = reader.steps
    if not any(isinstance(step, Launch) for step in steps):
        raise BuildError("it has no T.Kernel")
    if len(steps) > 1 or is_saved:
        steps = [_unless_empty(step) if isinstance(step, Launch) else step for step in steps]
    return LaunchPlan(tuple(scope.guards), tuple(reader.workspace), tuple(steps))


def _both(first: Expr | None, second: Expr) -> Expr:
    return second if first is None else apply("&&", first, second)


def _unless_empty(launch: Launch) -> Launch:
    """The driver refuses a grid of no blocks. Among several steps, such a one has nothing to add."""
    condition = launch.condition
    for blocks in launch.grid:
        if not isinstance(blocks, int) or not blocks:
            condition = _both(condition, apply(">", blocks, 0))
    return launch._replace(condition=condition)


def _is_workspace(value: Expr) -> bool:
    return isinstance(value, Place) and value.kind == "workspace"


class _Reader:
    def __init__(self, scope: Scope, names: Names, target: Target, devices: Mapping[str, Node], is_saved: bool) -> None:
        self._scope, self._names, self._target, self._devices = scope, names, target, devices
        self._is_saved = is_saved
        #: The function and the arguments that each TMA descriptor was last made with.
        self._tensor_maps: dict[Node, tuple[str, list[Node]]] = {}
        self.workspace: list[Expr] = []
        self.steps: list[Step] = []

    def allocate(self, buffer: Node) -> None:
        elements = functools.reduce(functools.partial(apply, "*"), map(self._scope.read, buffer.shape))
        bits = int(buffer.dtype.bits * buffer.dtype.lanes)
        self._scope.define(buffer.data, Place("workspace", len(self.workspace)))
        if bits % 8:
            self.workspace.append(apply("ceildiv", apply("*", elements, bits), 8))
        else:
            self.workspace.append(apply("*", elements, bits // 8))

    def read_function(self, host: Node) -> None:
        """Outside its compute scope, the function unpacks and checks its arguments, as the launcher does itself."""
        for call in nodes(host.body, tirx.Call):
            is_packed = getattr(call.op, "name", None) == "tirx.tvm_call_packed"
            if is_packed and callee(call) not in (*self._devices, *_IGNORED_CALLS, *_TENSOR_MAPS, MEMSET):
                raise BuildError(f"it needs the host to call {callee(call)}, which the launcher does not")
            if callee(call) in _TENSOR_MAPS:
                self._read_call(call)
        for attribute in nodes(host.body, tirx.AttrStmt):
            if attribute.attr_key == "compute_scope":
                self._read(attribute.body)

    def _read(self, statement: Node) -> None:
        if isinstance(statement, tirx.SeqStmt):
            for each in statement.seq:
                self._read(each)
        elif isinstance(statement, tirx.AttrStmt):
            self._read(statement.body)
        elif isinstance(statement, tirx.IfThenElse):
            self._read_branches(statement)
        elif isinstance(statement, tirx.AssertStmt):
            self._scope.require_true(self._scope.read(statement.condition))
        elif isinstance(statement, tirx.AllocBuffer) and statement.buffer.scope() == "global":
            self.allocate(statement.buffer)
        elif isinstance(statement, tirx.Evaluate):
            if isinstance(statement.value, tirx.Call):
                self._read_call(statement.value)
        elif isinstance(statement, tirx.Bind):
            # On cpu, the whole function is one launch, whose status is named and then asserted to be 0.
            # Any other value is read where it is used.
            if callee(statement.value) in self._devices:
                self._read_call(statement.value)
                self._scope.define(statement.var, 0)
        elif isinstance(statement, tirx.For | tirx.While):
            raise BuildError("it has a loop outside T.Kernel; move that inside, or unroll it in Python")
        elif not isinstance(statement, tirx.DeclBuffer):
            raise BuildError("it allocates or writes to memory outside T.Kernel; move that inside, or use memset")

    def _read_branches(self, statement: Node) -> None:
        outer, condition = self._scope.condition, self._scope.read(statement.condition)
        for branch, holds in ((statement.then_case, condition), (statement.else_case, apply("not", condition))):
            if branch is None:
                continue
            if analysis.raises_error(branch):
                self._scope.require("not", holds)
            else:
                self._scope.condition = _both(outer, holds)
                self._read(branch)
                self._scope.condition = outer

    def _read_call(self, call: Node) -> None:
        name, values = callee(call), [each for each in call.args if not isinstance(each, tirx.StringImm)]
        if name in self._devices:
            self.steps.append(self._launch(name, self._devices[name], values))
        elif name == MEMSET:
            address, byte, length = map(self._scope.read, values)
            self._check_may_write(address)
            self.steps.append(Memset(address, byte, length, self._scope.condition))
        elif name in _TENSOR_MAPS:
            self._tensor_maps[values[0]] = name, values[1:]
        elif name not in _IGNORED_CALLS:
            raise BuildError(f"it needs the host to call {name}, which the launcher does not")

    def _check_may_write(self, address: Expr) -> None:
        if isinstance(address, Place) and address.kind == "data":
            name = self._names.tensors[address.number]
            if name not in self._names.results:
                raise BuildError(f"it writes to its input {name}, which the op must then name in `mutates`")

    def _launch(self, symbol: str, device: Node, values: Sequence[Node]) -> Launch:
        count, written = len(device.params), analysis.written_pointers(device)
        arguments = tuple(self._argument(device, *pair) for pair in zip(device.params, values[:count], strict=True))
        for param, argument in zip(device.params, arguments, strict=True):
            if param in written and not isinstance(argument.value, TensorMap):
                self._check_may_write(argument.value)
        launch = Launch(symbol, arguments, self._scope.condition)
        return self._on_gpu(launch, device, values[count:]) if self._target.is_cuda else launch

    def _argument(self, device: Node, param: Node, node: Node) -> Argument:
        if node in self._tensor_maps:
            return Argument("tensor_map", self._tensor_map(*self._tensor_maps[node]))
        c_type(param.dtype)
        value = self._scope.read(node)
        if str(param.dtype) == "handle":
            self._require_aligned(value, analysis.alignment(device, param, only_sure=self._is_saved))
        return Argument(str(param.dtype), value)

    def _require_aligned(self, address: Expr, alignment: int) -> None:
        if alignment > 1 and not _is_workspace(address):
            self._scope.require("==", apply("remainder", apply("cast", "uintptr_t", address), alignment), 0)

    def _tensor_map(self, maker: str, arguments: Sequence[Node]) -> TensorMap:
        dtype, rank, address, *rest = map(self._scope.read, arguments)
        assert isinstance(rank, int)
        shape, strides, third, fourth = (tuple(rest[part * rank : (part + 1) * rank]) for part in range(4))
        self._require_aligned(address, 16)
        for size in shape:
            self._scope.require("&&", apply(">", size, 0), apply("<=", size, 2**31 - 1))
        for stride in strides[1:]:
            self._scope.require("&&", apply("==", apply("remainder", stride, 16), 0), apply("<", stride, 2**40))
        if maker == _TILED_MAP:
            return TensorMap(dtype, address, shape, strides[1:], third, fourth, tuple(rest[4 * rank :]))
        corners, box, modes = rest[3 * rank : -6], rest[-6:-4], rest[-4:]
        return Im2ColMap(dtype, address, shape, strides[1:], tuple(box), third, (*modes, *corners))

    def _on_gpu(self, launch: Launch, device: Node, values: Sequence[Node]) -> Launch:
        """`values` are those of the device function's launch parameters."""
        all_tags = [str(tag) for tag in device.attrs["tirx.kernel_launch_params"]]
        # These are flags, which have no value.
        tags = [tag for tag in all_tags if "programmatic" not in tag and "cooperative" not in tag]
        if unknown := [tag for tag in tags if tag != _SHARED and not tag.startswith((_GRID, _BLOCK, _CLUSTER))]:
            raise BuildError(f"the launcher does not support {unknown[0]}")
        settings = dict(zip(tags, map(self._scope.read, values), strict=True))

        def extent(prefix: str) -> Extent:
            return settings.get(f"{prefix}x", 1), settings.get(f"{prefix}y", 1), settings.get(f"{prefix}z", 1)

        dynamic_bytes = settings.get(_SHARED, 0)
        if not isinstance(dynamic_bytes, int):
            raise BuildError("its shared memory must have a constant size")
        cooperative = bool(device.attrs.get("use_cooperative_groups")) or any("cooperative" in tag for tag in all_tags)
        follows_memset = bool(self.steps) and isinstance(self.steps[-1], Memset)
        launch = launch._replace(
            grid=extent(_GRID),
            block=extent(_BLOCK),
            cluster=extent(_CLUSTER),
            dynamic_shared_bytes=dynamic_bytes,
            static_shared_bytes=analysis.static_shared_bytes(device),
            pdl=self._target.has_pdl and not (cooperative or follows_memset) and analysis.waits_first(device),
            cooperative=cooperative,
        )
        self._check_geometry(launch)
        return launch

    def _check_geometry(self, launch: Launch) -> None:
        needed, limit = launch.dynamic_shared_bytes + launch.static_shared_bytes, self._target.shared_bytes
        if needed > limit:
            raise BuildError(f"it needs {needed:,} bytes of shared memory, and a block has {limit:,}")
        constant = [size for size in launch.block if isinstance(size, int)]
        if (threads := math.prod(constant)) > _MOST_THREADS:
            raise BuildError(f"it has {threads:,} threads a block, and a block can have {_MOST_THREADS:,}")
        if len(constant) < len(launch.block):
            if launch.cooperative:
                raise BuildError("it synchronises its whole grid, so its count of threads must be constant")
            self._require_between(_product(launch.block), 1, _MOST_THREADS)
        for axis, blocks, most in zip("xyz", launch.grid, _MOST_BLOCKS, strict=True):
            if not isinstance(blocks, int):
                self._require_between(blocks, 0, most)
            elif blocks > most:
                raise BuildError(f"its grid has {blocks:,} blocks along {axis}, and a grid can have {most:,}")
        if launch.cooperative:
            index = sum(isinstance(step, Launch) for step in self.steps)
            self._scope.require("<=", _product(launch.grid), Place("resident_blocks", index))

    def _require_between(self, value: Expr, lowest: int, highest: int) -> None:
        self._scope.require("<=", value, highest)
        self._scope.require(">=", value, lowest)


def _product(extent: Extent) -> Expr:
    return functools.reduce(functools.partial(apply, "*"), [size for size in extent if size != 1] or [1])
