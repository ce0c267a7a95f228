"""From a TileLang kernel to CUDA or C++ source. This is the only caller of TileLang's compile API."""

import importlib
import sys
from typing import Any, NamedTuple

from tilelang import tvm

from kernelforge.compiler import analysis, c_target, refusals
from kernelforge.compiler.glue import write_glue
from kernelforge.errors import BuildError
from kernelforge.frontend.declaration import Kernel
from kernelforge.keys import Json
from kernelforge.signature import Signature

# The package exports a function of the same name, which hides this module.
_engine: Any = sys.modules["tilelang.engine.lower"]


class Lowered(NamedTuple):
    source: str
    #: What the linker needs: `symbol`, `waits`, `shared_bytes`, `static_shared_bytes` and `glue`.
    entry: Json


def lower(package: str, signature: Signature, kernel: Kernel, name: str) -> Lowered:
    function = importlib.import_module(f"{package}.kernel").build(kernel)
    refusals.check_parameters(signature, function)
    function = function.with_attr("global_symbol", name)
    options = dict(function.attrs.get("tilelang_pass_configs", {}))
    is_cuda = kernel.target.is_cuda
    target = tvm.target.Target({"kind": "cuda", "arch": kernel.target.name} if is_cuda else "c")
    if not is_cuda:
        options["tirx.disable_vectorize"] = True
    instruments = [] if is_cuda else [c_target.KeepBfloat16()]

    with tvm.transform.PassContext(opt_level=3, config=options, instruments=instruments), target:
        context = _engine.create_backend_context(target, None, "auto")
        host, device, *_ = _engine.lower_to_host_device_ir(function, context)
        if len(device.functions) != 1:
            raise BuildError(f"a kernel must have exactly one T.Kernel, and this has {len(device.functions)}")
        (device_function,) = device.functions.values()
        if not is_cuda:
            device = c_target.mend(device)
        source = _engine.device_codegen_without_compile(device, context).inspect_source()
        source = source if is_cuda else c_target.PRELUDE + source

    symbol = str(device_function.attrs.get("global_symbol", f"{name}_kernel"))
    refusals.check_launch(signature, symbol, function, host[name], device_function)
    glue, shared_bytes = write_glue(signature, kernel, symbol, function, host[name], device_function)
    static_bytes = analysis.static_shared_bytes(device_function)
    if (needed := shared_bytes + static_bytes) > kernel.target.shared_bytes:
        raise BuildError(f"it needs {needed:,} bytes of shared memory, and a block has {kernel.target.shared_bytes:,}")
    waits = kernel.target.has_pdl and analysis.waits_first(device_function)
    memory = {"shared_bytes": shared_bytes, "static_shared_bytes": static_bytes}
    return Lowered(source, {"symbol": symbol, "waits": waits, **memory, "glue": glue})
