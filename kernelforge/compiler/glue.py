"""A launch plan as C: the functions that stand between the fixed launcher and one kernel."""

import base64
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence

from kernelforge.compiler.launch_plan import C_TYPES, Im2ColMap, Launch, LaunchPlan, Names, Step, TensorMap
from kernelforge.frontend.interface import Interface, Parameter
from kernelforge.signature import DTYPES, Scalar
from kernelforge.signature.expressions import Expr, Operation, Place, places_in, to_c, to_checked_c

_C_PLACES = {
    "data": "call->tensors[{number}].data",
    "shape": "call->tensors[{number}].shape[{axis}]",
    "stride": "call->tensors[{number}].stride[{axis}]",
    "passed": "!call->tensors[{number}].is_absent",
    "empty": "kf_is_empty(&call->tensors[{number}])",
    "real": "call->scalars[{number}].real",
    "none": "call->is_none[{number}]",
    "integer": "call->scalars[{number}].integer",
    "multiprocessors": "(int64_t)call->multiprocessors",
    "resident_blocks": "kf_resident_blocks(call, {number})",
    "workspace": "(call->workspace + offsets[{number}])",
}
_OF_TENSORS = ("data", "shape", "stride", "passed")


def braces(values: Iterable[object]) -> str:
    """A C initialiser."""
    return "{" + (", ".join(map(str, values)) or "0") + "}"


def write_glue(names: Names, plan: LaunchPlan, name: str, *, is_cuda: bool) -> str:
    """`refusal_NAME`, `run_NAME` and, where there is a workspace, `workspace_NAME`. kf.h's kf_kernel has them."""
    parts = [] if is_cuda else [_declaration(launch) for launch in plan.launches]
    refusals = [f'if (!{_c(guard)}) return "{_describe(names, guard)}";' for guard in plan.guards]
    parts.append(_function(f"const char *refusal_{name}(const kf_call *call)", [*refusals, "return NULL;"]))
    offsets = _workspace_offsets(plan.workspace)
    if plan.workspace:
        total = "return failed ? -1 : total;"
        parts.append(_function(f"int64_t workspace_{name}(const kf_call *call)", [*offsets, total]))
    steps = [*offsets, *_tensor_maps(plan), *_steps(plan, is_cuda=is_cuda), "return true;"]
    parts.append(_function(f"bool run_{name}(kf_call *call)", steps))
    return "".join(parts)


def scalar_type(scalar: Scalar) -> str:
    """A kf_scalar."""
    if scalar.python_type is float:
        return braces(["KF_REAL_OR_NONE" if scalar.optional else "KF_REAL"])
    if scalar.python_type is bool:
        return braces(["KF_BOOLEAN"])
    values = DTYPES[scalar.dtype].integers
    # C has no literal for the lowest int64, and a call cannot carry more than the highest.
    return braces(["KF_INTEGER", f"{values[0] + 1}LL - 1", f"{min(values[-1], 2**63 - 1)}LL"])


def _parameter(parameter: Parameter) -> str:
    """As in TileLang, any bytes will do for packed numbers, and integers of one byte for booleans."""
    if parameter.packing > 1:
        names = [name for name, dtype in DTYPES.items() if dtype.item_bytes == 1]
    else:
        names = ["bool", "int8", "uint8"] if parameter.dtype == "bool" else [parameter.torch_dtype]
    codes = sum({1 << DTYPES[name].code for name in names})
    return braces([codes, DTYPES[names[0]].item_bytes, len(parameter.shape or ())])


def program_entry(interface: Interface, name: str, generated: str, compiled: str) -> str:
    """`program_NAME`, by which a kernel is called as in TileLang. It has the source before and after a callback."""
    tensors, scalars = ([interface.parameters[at] for at in part] for part in (interface.tensors, interface.scalars))
    sources = base64.b64encode(
        zlib.compress(json.dumps([generated, None if compiled == generated else compiled]).encode())
    )
    fields = [
        len(interface.inputs),
        len(tensors),
        len(scalars),
        f"(const kf_parameter[]){braces(map(_parameter, tensors))}",
        f"(const kf_scalar[]){braces(scalar_type(Scalar(each.dtype)) for each in scalars)}",
        f'"{sources.decode()}"',
    ]
    return f"const kf_program program_{name} = {braces(fields)};\n"


def _spell(place: Place | str) -> str:
    """A string is the type of a cast."""
    return place if isinstance(place, str) else _C_PLACES[place.kind].format(**place._asdict())


def _c(expression: Expr) -> str:
    return to_c(expression, _spell)


def _initialiser(expressions: Iterable[Expr]) -> str:
    return braces(map(_c, expressions))


def _function(header: str, lines: Sequence[str]) -> str:
    return f"{header} {{\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _describe(names: Names, guard: Expr) -> str:
    """The index of the first tensor in a guard, and the guard in the names that a caller knows."""

    def spell(place: Place | str) -> str:
        if isinstance(place, str):
            return place
        if place.kind == "passed":
            return f"{names.tensors[place.number]} is not None"
        if place.kind == "none":
            return f"{names.scalars[place.number]} is None"
        if place.kind in _OF_TENSORS:
            axis = "" if place.kind == "data" else f"[{place.axis}]"
            return f"{names.tensors[place.number]}.{place.kind}{axis}"
        return names.scalars[place.number] if place.kind in ("real", "integer") else place.kind

    while isinstance(guard, Operation) and guard.operator == "when":
        guard = guard.operands[1]
    culprit = next((place.number for place in places_in(guard) if place.kind in _OF_TENSORS), 0)
    text = to_c(guard, spell).replace("kf_", "").replace("(uintptr_t)", "")
    is_bracketed = isinstance(guard, Operation) and guard.operator != "cast" and text.startswith("(")
    return f"{culprit} {text[1:-1] if is_bracketed else text}"


def _workspace_offsets(sizes: Sequence[Expr]) -> list[str]:
    """Statements for where each buffer starts, and for the total."""
    if not sizes:
        return []
    lines = ["bool failed = false;", f"int64_t total = 0, offsets[{len(sizes)}];"]
    for index, size in enumerate(sizes):
        lines.append(f"offsets[{index}] = kf_reserve(&total, {to_checked_c(size, _spell)}, &failed);")
    return lines


def _when(step: Step, action: str) -> str:
    """A statement that ends the call if the step is to run, and an action of it fails."""
    condition = "" if step.condition is None else f"{_c(step.condition)} && "
    return f"if ({condition}!{action}) return false;"


def _tensor_maps(plan: LaunchPlan) -> Iterator[str]:
    """They are all encoded first, so that one which the driver refuses leaves no step half done."""
    for index, launch in enumerate(plan.launches):
        for place, (_, value) in enumerate(launch.arguments):
            if isinstance(value, TensorMap):
                arrays = map(_initialiser, (value.shape, value.byte_strides, value.box, value.element_strides))
                modes = [*map(_c, value.modes[:4])]
                if isinstance(value, Im2ColMap):
                    modes += ["true", _initialiser(value.modes[4:])]
                tiling = braces([_c(value.dtype), len(value.shape), _c(value.address), *arrays, *modes])
                yield f"kf_tensor_map map{index}_{place};"
                yield _when(launch, f"kf_encode(call, &map{index}_{place}, &(kf_tiling){tiling})")


def _steps(plan: LaunchPlan, *, is_cuda: bool) -> Iterator[str]:
    launched = 0
    for step in plan.steps:
        if isinstance(step, Launch):
            yield _when(step, _cuda_launch(step, launched) if is_cuda else _cpu_call(step))
            launched += 1
        else:
            yield _when(step, f"kf_memset(call, {_c(step.address)}, {_c(step.byte)}, {_c(step.length)})")


def _cuda_launch(launch: Launch, index: int) -> str:
    pointers = [
        f"&map{index}_{place}" if isinstance(value, TensorMap) else f"&({C_TYPES[dtype]}){{{_c(value)}}}"
        for place, (dtype, value) in enumerate(launch.arguments)
    ]
    geometry = braces(map(_initialiser, (launch.grid, launch.block, launch.cluster)))
    return f"kf_launch(call, {index}, &(kf_geometry){geometry}, (void *[]){braces(pointers)})"


def _declaration(launch: Launch) -> str:
    return f"int32_t {launch.symbol}({', '.join(C_TYPES[dtype] for dtype, _ in launch.arguments)});\n"


def _cpu_call(launch: Launch) -> str:
    values = ", ".join(_c(value) for _, value in launch.arguments if not isinstance(value, TensorMap))
    return f'({launch.symbol}({values}) == 0 || kf_fail(call, "launch {launch.symbol} failed"))'
