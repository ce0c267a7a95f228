"""What TileLang's C target lacks: bfloat16, exact constants, most of libm, workspaces and memsets.

Its own passes for bfloat16 miss named values, guarded loads and local arrays, and their rounding can carry a NaN into
zero. In their place, `mend` keeps bfloat16 as uint16 in memory and as float32 elsewhere. A cast or store rounds.
"""

import functools
import struct
from typing import Any

from tilelang import tvm

from kernelforge.compiler.analysis import Node, callee, nodes
from kernelforge.frontend.program import MEMSET

tirx = tvm.tirx
_NARROW = "bfloat16"
_LIBM = {
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh"),
    *("exp2", "exp10", "log2", "log10", "log1p", "erf", "hypot", "copysign", "fabs", "fmod", "nearbyint", "trunc"),
}
PRELUDE = """\
#ifndef KF_PRELUDE
#define KF_PRELUDE
#include <stdint.h>
#include <string.h>
extern "C" {
static inline float kf_float(uint32_t bits) { float value; memcpy(&value, &bits, 4); return value; }
static inline uint32_t kf_bits(float value) { uint32_t bits; memcpy(&bits, &value, 4); return bits; }
static inline float kf_widen(uint16_t bits) { return kf_float(uint32_t(bits) << 16); }
static inline uint16_t kf_round(float value) {
  return value != value ? 0x7fc0 : (kf_bits(value) + (kf_bits(value) >> 16 & 1) + 0x7fff) >> 16;
}
static inline void kf_fill(uint64_t address, int32_t byte, int64_t length) { memset((void*)address, byte, length); }
}
#endif
"""


@tvm.ir.instrument.pass_instrument
class KeepBfloat16:
    def should_run(self, module: Any, info: Any) -> bool:
        return not str(info.name).endswith(".BF16ComputeLegalize")


def with_workspace_as_parameters(function: Node) -> tuple[Node, list[Node]]:
    """The function with each buffer from `T.alloc_global` as one more parameter, and those buffers."""
    spare: list[Node] = []

    def without_them(block: Node) -> Node:
        spare.extend(each for each in block.alloc_buffers if each.scope() == "global")
        kept = [each for each in block.alloc_buffers if each.scope() != "global"]
        parts = block.iter_vars, block.reads, block.writes, block.name_hint, block.body, block.init
        return tirx.SBlock(*parts, kept, block.match_buffers, block.annotations)

    body = tirx.stmt_functor.ir_transform(function.body, None, without_them, ["tirx.SBlock"])
    if not spare:
        return function, []
    handles = {tirx.Var(f"{buffer.name}_handle", "handle"): buffer for buffer in spare}
    params, buffers = [*function.params, *handles], {**function.buffer_map, **handles}
    return tirx.PrimFunc(params, body, function.ret_type, buffers, function.attrs), spare


def mend(module: Any) -> Any:
    """The module is a lowered one, with flat buffers."""
    return tvm.IRModule({name: _mended(function) for name, function in module.functions.items()})


def _mended(function: Node) -> Node:
    rewriter = _Rewriter(function)
    body = tirx.stmt_functor.ir_transform(function.body, rewriter.before, rewriter.after)
    params = [rewriter.variables.get(param, param) for param in function.params]
    return tirx.PrimFunc(params, body, function.ret_type, attrs=function.attrs)


class _Rewriter:
    def __init__(self, function: Node) -> None:
        self.variables: dict[Node, Node] = {}
        self._buffer = functools.cache(self._as_bits)
        named = [bind.var for bind in nodes(function.body, tirx.Bind, tirx.Let)]
        arrays = [node.buffer.data for node in nodes(function.body, tirx.AllocBuffer)]
        for variable in (*function.params, *named, *arrays):
            kind = variable.type_annotation
            if str(variable.dtype) == _NARROW:
                self.variables[variable] = tirx.Var(variable.name, "float32")
            elif isinstance(kind, tvm.ir.PointerType) and str(getattr(kind.element_type, "dtype", "")) == _NARROW:
                pointer = tvm.ir.PointerType(tvm.ir.PrimType("uint16"), kind.storage_scope)
                self.variables[variable] = tirx.Var(variable.name, pointer)

    def _as_bits(self, buffer: Node) -> Node:
        data, dtype = self.variables.get(buffer.data, buffer.data), str(buffer.dtype).replace(_NARROW, "uint16")
        return tirx.decl_buffer(buffer.shape, dtype, buffer.name, data, buffer.strides, buffer.elem_offset)

    def before(self, node: Node) -> Node:
        if callee(node) == "tirx.address_of" and str((load := node.args[0]).dtype) == _NARROW:
            return tirx.address_of(tirx.BufferLoad(self._buffer(load.buffer), load.indices))
        return None

    def after(self, node: Node) -> Node:
        """The node's operands have been rewritten. None leaves it as it is."""
        if isinstance(node, tirx.Var):
            return self.variables.get(node)
        if callee(node) == MEMSET:
            # TileLang declares a function by the types of its arguments, so pointers to two dtypes would clash.
            _, address, byte, length = node.args
            return tirx.call_extern("void", "kf_fill", tirx.reinterpret("uint64", address), byte, length)
        if isinstance(node, tirx.Bind | tirx.Let) and node.var in self.variables:
            body = [node.body] if isinstance(node, tirx.Let) else []
            return type(node)(self.variables[node.var], node.value, *body)
        if (buffer := getattr(node, "buffer", None)) is None:
            return _in_float32(node)
        if not ((is_narrow := str(buffer.dtype) == _NARROW) or buffer.data in self.variables):
            return None
        if isinstance(node, tirx.BufferLoad):
            load = tirx.BufferLoad(self._buffer(buffer), node.indices)
            return _widened(load) if is_narrow else load
        if isinstance(node, tirx.BufferStore):
            return tirx.BufferStore(self._buffer(buffer), _bits(node.value) if is_narrow else node.value, node.indices)
        return type(node)(self._buffer(buffer))


def _in_float32(node: Node) -> Node:
    dtype, name = str(getattr(node, "dtype", "")), callee(node).removeprefix("tirx.")
    if isinstance(node, tirx.FloatImm) and dtype in ("float32", _NARROW):
        # TileLang would print 7 digits.
        (bits,) = struct.unpack("I", struct.pack("f", node.value))
        exact = tirx.call_pure_extern("float32", "kf_float", tirx.const(bits, "uint32"))
        return _widened(_bits(exact)) if dtype == _NARROW else exact
    if isinstance(node, tirx.Cast) and dtype == _NARROW:
        return _widened(_bits(node.value.astype("float32")))
    if name == "reinterpret" and node.dtype.bits < node.args[0].dtype.bits:
        return tirx.reinterpret(dtype, _bits(node.args[0]))
    if name == "reinterpret" and dtype == _NARROW:
        return _widened(tirx.reinterpret("uint16", node.args[0]))
    if name in _LIBM and dtype in ("float32", _NARROW):
        return tirx.call_pure_extern("float32", f"{name}f", *node.args)
    return tirx.Call("float32", node.op, node.args) if name and dtype == _NARROW else None


def _widened(bits: Node) -> Node:
    return tirx.call_pure_extern("float32", "kf_widen", bits)


def _bits(value: Node) -> Node:
    """Those of the nearest bfloat16."""
    return tirx.call_pure_extern("uint16", "kf_round", value)
