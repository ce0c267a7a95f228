"""From a program to CUDA or C++ source and a launch plan. This is the only caller of TileLang's compile API."""

import math
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tilelang import tvm

from kernelforge.compiler import analysis, c_target
from kernelforge.compiler.analysis import Node
from kernelforge.compiler.fingerprint import fingerprint
from kernelforge.compiler.flags import Setting, compiler_flags, self_contained
from kernelforge.compiler.glue import write_glue
from kernelforge.compiler.host_ir import read_plan
from kernelforge.compiler.kernel_parameters import Scope, bind_parameters, check_parameters
from kernelforge.compiler.launch_plan import Launch, LaunchPlan, Names, canonical_order
from kernelforge.compiler.lowered import Lowered
from kernelforge.frontend.declaration import Kernel
from kernelforge.frontend.program import Program, trace_op
from kernelforge.keys import Json
from kernelforge.signature import Signature
from kernelforge.targets import Target

# The package exports a function of the same name, which hides this module.
_engine: Any = sys.modules["tilelang.engine.lower"]


def lower(package: str, signature: Signature, kernel: Kernel, name: str) -> Lowered:
    """One kernel of the op in a package. `name` starts its symbols."""
    program, folder = trace_op(package, kernel)
    return lower_program(program, folder, signature, kernel, name)


def lower_program(program: Program, folder: Path, signature: Signature, kernel: Kernel, name: str) -> Lowered:
    """`folder` holds any headers of the program's own."""
    target, form = kernel.target, signature.form(kernel.family.dtype, kernel.family.options)
    check_parameters(signature, form, program.function, is_cuda=target.is_cuda)
    flags = compiler_flags(program, target)
    function, spare = program.function.with_attr("global_symbol", name), list[Node]()
    if not target.is_cuda:
        function, spare = c_target.with_workspace_as_parameters(function)
    source, host, devices = run_tilelang(function, program.all_pass_configs(), target)

    scope = Scope(host[name])
    bind_parameters(scope, signature, form, program.function)
    plan = read_plan(scope, signature, target, host[name], devices, spare)
    preludes = [text for device in devices.values() for text in analysis.preludes(device)]
    source, setting = self_contained(source, flags, preludes, folder)
    return Lowered(kernel, source, linker_entry(signature, plan, f"{name}_kernel", source, setting, target), setting)


def linker_entry(names: Names, plan: LaunchPlan, symbol: str, source: str, setting: Setting, target: Target) -> Json:
    texts = [_with_canonical_parameters(source, plan), *(text for _, text in setting.headers)]
    return {
        "symbol": symbol,
        "functions": [_function_entry(launch) for launch in plan.launches],
        "has_workspace": bool(plan.workspace),
        "glue": write_glue(names, plan, symbol, is_cuda=target.is_cuda),
        "fingerprint": fingerprint(texts, plan.without_names(), setting.flags),
    }


def run_tilelang(
    function: Node, pass_configs: dict[str, Any], target: Target, change: Callable[[Any], Any] | None = None
) -> tuple[str, Any, dict[str, Node]]:
    """The source, the host's module, and each device function by its symbol. `change` takes the device's module."""
    if target.is_cuda:
        tvm_target, instruments = tvm.target.Target({"kind": "cuda", "arch": target.name}), []
    else:
        tvm_target, instruments = tvm.target.Target("c"), [c_target.KeepBfloat16()]
        pass_configs = {**pass_configs, "tirx.disable_vectorize": True}
    with tvm.transform.PassContext(opt_level=3, config=pass_configs, instruments=instruments), tvm_target:
        # TileLang 0.1.12 takes a target where later versions take a context.
        has_contexts = hasattr(_engine, "create_backend_context")
        context = _engine.create_backend_context(tvm_target, None, "auto") if has_contexts else tvm_target
        host, device, *_ = _engine.lower_to_host_device_ir(function, context)
        if change:
            device = change(device)
        devices = {str(variable.name_hint): each for variable, each in device.functions.items()}
        if not devices:
            return "", host, devices
        if target.is_cuda:
            return _engine.device_codegen_without_compile(device, context).inspect_source(), host, devices
        source = _engine.device_codegen_without_compile(c_target.mend(device), context).inspect_source()
        return c_target.PRELUDE + source, host, devices


def _function_entry(launch: Launch) -> Json:
    threads = math.prod(size for size in launch.block if isinstance(size, int))
    return {
        "symbol": launch.symbol,
        "pdl": launch.pdl,
        "cooperative_threads": threads if launch.cooperative else 0,
        "dynamic_shared_bytes": launch.dynamic_shared_bytes,
        "static_shared_bytes": launch.static_shared_bytes,
    }


def _with_canonical_parameters(source: str, plan: LaunchPlan) -> str:
    """The source, with each function's parameters in the order that `LaunchPlan.without_names` has its arguments."""
    for symbol, launch in {launch.symbol: launch for launch in plan.launches}.items():
        order = canonical_order(launch)

        def reorder(found: re.Match[str], order: list[int] = order) -> str:
            parameters = found[0].split(", ")
            return ", ".join(parameters[place] for place in order) if len(parameters) == len(order) else found[0]

        source = re.sub(rf"(?<= {symbol}\()[^()]*(?=\))", reorder, source)
    return source
