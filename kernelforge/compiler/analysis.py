"""Facts about a lowered kernel that TileLang does not state, read from its IR."""

import enum
import math
from typing import Any

from tilelang import tvm

from kernelforge.frontend.program import MEMSET

tirx = tvm.tirx
Node = Any
_PREFETCH = "tl.prefetch_l2"
_ATOMIC_LOAD = "tl.atomic_load_elem_op"
_ASYNC_COPY = "tl.ptx_cp_async"
_RELAXED = 0


def nodes(root: Node, *kinds: type) -> list[Node]:
    found: list[Node] = []
    tirx.stmt_functor.post_order_visit(root, lambda node: found.append(node) if isinstance(node, kinds) else None)
    return found


def callee(node: Node) -> str:
    """The name of the intrinsic or function that a node calls, if it is a call."""
    if not isinstance(node, tirx.Call):
        return ""
    name = str(getattr(node.op, "name", None) or node.op.name_hint)
    return str(node.args[0].value) if name in ("tirx.tvm_call_packed", "tirx.call_extern") else name


def item_bytes(dtype: Any) -> int:
    return int(dtype.bits * dtype.lanes + 7) // 8


def _conjuncts(condition: Node) -> list[Node]:
    return [*_conjuncts(condition.a), *_conjuncts(condition.b)] if isinstance(condition, tirx.And) else [condition]


def _alignment_test(condition: Node, pointer: Node) -> tuple[Node, int] | None:
    """The address and the mask, if a condition is `reinterpret(address_of(pointer[0])) & mask == 0`."""
    if not (isinstance(condition, tirx.EQ) and _is_zero(condition.b) and callee(condition.a) == "tirx.bitwise_and"):
        return None
    bits, mask = condition.a.args
    if not (isinstance(mask, tirx.IntImm) and callee(bits) == "tirx.reinterpret"):
        return None
    (address,) = bits.args
    first = address.args[0] if callee(address) == "tirx.address_of" else None
    is_start = isinstance(first, tirx.BufferLoad) and first.buffer.data.same_as(pointer) and _is_zero(*first.indices)
    return (address, int(mask)) if is_start else None


def _is_zero(*values: Node) -> bool:
    return all(isinstance(value, tirx.IntImm) and int(value) == 0 for value in values)


def _tested_by_the_kernel(function: Node, pointer: Node) -> list[Node]:
    """The addresses in the kernel's own tests of a pointer's alignment, and in the async copies that those allow."""
    addresses = []
    for branch in nodes(function.body, tirx.IfThenElse):
        for address, mask in filter(None, (_alignment_test(each, pointer) for each in _conjuncts(branch.condition))):
            addresses.append(address)
            for copy in nodes(branch.then_case, tirx.Call):
                if callee(copy) == _ASYNC_COPY and callee(source := copy.args[1]) == "tirx.tvm_access_ptr":
                    low_bits = int(copy.args[2]) * item_bytes(source.args[0].dtype) - 1
                    addresses += [source] if mask & low_bits == low_bits else []
    return addresses


def alignment(function: Node, pointer: Node, *, only_sure: bool = False) -> int:
    """That of a pointer's widest access. Where an intrinsic takes the pointer it may be 16 bytes, though not surely."""
    widths = [1]
    accesses = nodes(function.body, tirx.BufferLoad, tirx.BufferStore, tirx.Call)
    one_element = [node.args[0] for node in accesses if callee(node) in (_PREFETCH, _ATOMIC_LOAD)]
    copied_singly = [node.args[1] for node in accesses if callee(node) == _ASYNC_COPY and node.args[2] == 1]
    tested = _tested_by_the_kernel(function, pointer)
    for node in accesses:
        if any(map(node.same_as, one_element + tested)):
            continue
        if any(map(node.same_as, copied_singly)) and any(map(pointer.same_as, node.args)):
            widths.append(item_bytes(node.args[0].dtype))
        elif callee(node) == _ATOMIC_LOAD and any(map(pointer.same_as, node.args[0].args)):
            widths.append(item_bytes(node.dtype))
        elif isinstance(node, tirx.Call):
            takes_address = "address_of" in callee(node) or "access_ptr" in callee(node)
            for argument in node.args:
                loads = takes_address and isinstance(argument, tirx.BufferLoad)
                if not only_sure and pointer.same_as(argument.buffer.data if loads else argument):
                    widths.append(16)
        elif node.buffer.data.same_as(pointer):
            widths.append(item_bytes((node if isinstance(node, tirx.BufferLoad) else node.value).dtype))
    return max(widths)


def written_pointers(function: Node) -> set[Node]:
    """Those that it stores to, sets or changes atomically. The tuner finds the writes of other intrinsics."""
    written = {store.buffer.data for store in nodes(function.body, tirx.BufferStore)}
    for call in nodes(function.body, tirx.Call):
        if callee(call) == MEMSET:
            written.add(call.args[1])
        elif callee(call).startswith("tl.atomic_") and callee(call) != _ATOMIC_LOAD:
            address = call.args[0]
            if "address_of" in callee(address):
                written.add(address.args[0].buffer.data)
            elif "access_ptr" in callee(address):
                written.update(each for each in address.args if isinstance(each, tirx.Var) and each.dtype == "handle")
    return written


def preludes(function: Node) -> list[str]:
    """The texts that it puts before its own source."""
    return [str(each.value.value) for each in nodes(function.body, tirx.AttrStmt) if each.attr_key == "pragma_import_c"]


def raises_error(statement: Node) -> bool:
    """Whether a statement of a host function always ends with an error."""
    last = statement.seq[-1] if isinstance(statement, tirx.SeqStmt) else statement
    if not isinstance(last, tirx.Evaluate):
        return False
    is_failure = callee(last.value) == "tirx.ret" and int(last.value.args[0]) != 0
    return is_failure or callee(last.value) == "tirx.tvm_throw_last_error"


def static_shared_bytes(function: Node) -> int:
    buffers = [node.buffer for node in nodes(function.body, tirx.AllocBuffer)]
    static = [buffer for buffer in buffers if buffer.scope().startswith("shared") and buffer.scope() != "shared.dyn"]
    return sum(item_bytes(buffer.dtype) * math.prod(map(int, buffer.shape)) for buffer in static)


class _Path(enum.Enum):
    QUIET = enum.auto()  # has neither waited nor touched global memory
    WAITED = enum.auto()
    UNSAFE = enum.auto()


def waits_first(function: Node) -> bool:
    """Whether every path waits for the previous kernel before it touches global memory or returns."""
    pointers = [param for param in function.params if str(param.dtype) == "handle"]

    def is_global(variable: Node) -> bool:
        return any(map(variable.same_as, pointers))

    def touches(node: Node) -> bool:
        for part in nodes(node, tirx.Var, tirx.BufferLoad, tirx.BufferStore, tirx.Call):
            if isinstance(part, tirx.Call):
                if callee(part).endswith((".ret", "thread_return")):
                    return True
            elif is_global(part if isinstance(part, tirx.Var) else part.buffer.data):
                return True
        return False

    def follow(statement: Node) -> _Path:
        if statement is None or isinstance(statement, tirx.DeclBuffer):
            return _Path.QUIET
        if isinstance(statement, tirx.SeqStmt):
            return next((path for path in map(follow, statement.seq) if path != _Path.QUIET), _Path.QUIET)
        if isinstance(statement, tirx.AttrStmt):
            return follow(statement.body)
        if isinstance(statement, tirx.IfThenElse):
            paths = {follow(statement.then_case), follow(statement.else_case)}
            if touches(statement.condition) or _Path.UNSAFE in paths:
                return _Path.UNSAFE
            return _Path.WAITED if paths == {_Path.WAITED} else _Path.QUIET
        if isinstance(statement, tirx.Evaluate):
            if callee(statement.value) == "tl.pdl_sync":
                return _Path.WAITED
            # A descriptor is a kernel parameter, which no earlier kernel writes.
            if callee(statement.value) == "tl.prefetch_tma_descriptor":
                return _Path.QUIET
            # A prefetch gives the kernel no value, and L2 stays coherent with the earlier kernel's later writes.
            if callee(statement.value) == _PREFETCH:
                indices = statement.value.args[0].args[0].indices
                return _Path.UNSAFE if any(map(touches, indices)) else _Path.QUIET
        if isinstance(statement, tirx.BufferStore) and not is_global(statement.buffer.data):
            # A relaxed load promises no order, so its kernel already takes the value as a guess. It also skips L1,
            # where it would leave a stale copy for a load after the wait.
            load = statement.value.value if isinstance(statement.value, tirx.Cast) else statement.value
            if callee(load) == _ATOMIC_LOAD and int(load.args[1]) == _RELAXED:
                _, _, offset, *_ = load.args[0].args
                return _Path.UNSAFE if any(map(touches, [offset, *statement.indices])) else _Path.QUIET
        if isinstance(statement, tirx.For):
            # The loop may run no times, so a wait inside it does not count.
            unsafe = touches(statement.min) or touches(statement.extent) or follow(statement.body) == _Path.UNSAFE
            return _Path.UNSAFE if unsafe else _Path.QUIET
        return _Path.UNSAFE if touches(statement) else _Path.QUIET

    return follow(function.body) == _Path.WAITED
