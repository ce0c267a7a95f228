"""From a TileLang kernel to CUDA or C++ source. This is the only caller of TileLang's compile API."""

import importlib
import sys
from typing import Any, NamedTuple

from tilelang import tvm

from kernelforge.compiler import analysis
from kernelforge.compiler.glue import write_glue
from kernelforge.errors import BuildError
from kernelforge.keys import Json
from kernelforge.ops.declaration import Kernel
from kernelforge.signature import Signature

tirx = tvm.tirx
# The package exports a function of the same name, which hides this module.
_engine: Any = sys.modules["tilelang.engine.lower"]


class Lowered(NamedTuple):
    source: str
    #: What the linker needs: `symbol`, `waits`, `shared_bytes` and `glue`.
    entry: Json


def lower(package: str, signature: Signature, kernel: Kernel, name: str) -> Lowered:
    function = importlib.import_module(f"{package}.kernel").build(kernel).with_attr("global_symbol", name)
    options = dict(function.attrs.get("tilelang_pass_configs", {}))
    is_cuda = kernel.target.is_cuda
    target = tvm.target.Target({"kind": "cuda", "arch": kernel.target.name} if is_cuda else "c")
    lowerable = function
    if not is_cuda:
        options["tirx.disable_vectorize"] = True
        for rewrite, kind in ((_bit_cast, "tirx.Cast"), (_libm_call, "tirx.Call")):
            lowerable = lowerable.with_body(tirx.stmt_functor.ir_transform(lowerable.body, None, rewrite, [kind]))

    with tvm.transform.PassContext(opt_level=3, config=options), target:
        context = _engine.create_backend_context(target, None, "auto")
        host, device, *_ = _engine.lower_to_host_device_ir(lowerable, context)
        if len(device.functions) != 1:
            raise BuildError(f"a kernel must have exactly one T.Kernel, and this has {len(device.functions)}")
        (device_function,) = device.functions.values()
        if not is_cuda:
            device = tirx.transform.BF16StorageLegalize()(device)
        source = _engine.device_codegen_without_compile(device, context).inspect_source()

    symbol = str(device_function.attrs.get("global_symbol", f"{name}_kernel"))
    glue, shared_bytes = write_glue(signature, kernel, symbol, function, host[name], device_function)
    needed = shared_bytes + analysis.static_shared_bytes(device_function)
    if needed > kernel.target.shared_bytes:
        raise BuildError(f"it needs {needed:,} bytes of shared memory, and a block has {kernel.target.shared_bytes:,}")
    waits = kernel.target.has_pdl and analysis.waits_first(device_function)
    return Lowered(source, {"symbol": symbol, "waits": waits, "shared_bytes": shared_bytes, "glue": glue})


def _libm_call(call: Any) -> Any:
    """Name the C function for the maths that TileLang's C target lacks."""
    name = analysis.callee(call).removeprefix("tirx.")
    if name in ("copysign", "exp2", "fabs", "log2", "trunc") and str(call.dtype) == "float32":
        return tirx.call_pure_extern("float32", f"{name}f", *call.args)
    return None


def _bit_cast(cast: Any) -> Any:
    """Spell out a cast to or from bfloat16.

    TileLang's C target misses those in a named value, which then convert the raw bits as an integer.
    Its own rounding can also carry a NaN into zero.
    """
    source, result = str(cast.value.dtype), str(cast.dtype)
    if "bfloat16" not in (source, result) or source == result:
        return None

    def word(value: int) -> Any:
        return tirx.const(value, "uint32")

    if source == "bfloat16":
        bits = tirx.reinterpret("uint16", cast.value).astype("uint32")
        return tirx.reinterpret("float32", bits << word(16)).astype(result)
    bits = tirx.reinterpret("uint32", cast.value.astype("float32"))
    nearest_even = (bits + ((bits >> word(16)) & word(1)) + word(0x7FFF)) >> word(16)
    is_nan = (bits & word(0x7FFFFFFF)) > word(0x7F800000)
    return tirx.reinterpret("bfloat16", tirx.Select(is_nan, word(0x7FC0), nearest_even).astype("uint16"))
