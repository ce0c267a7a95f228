"""Linking: one op's objects, its generated tables and the fixed launcher become one library."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kernelforge.compiler import toolchain
from kernelforge.compiler.digest import digest, source_digest
from kernelforge.compiler.dispatch_tree import Box, Tree
from kernelforge.compiler.toolchain import Unit, compile_unit
from kernelforge.frontend.declaration import Kernel, Op
from kernelforge.keys import Options, Variant
from kernelforge.signature import ITEM_BYTES, Form, Signature
from kernelforge.targets import Target

# What this module imports at run time is part of every library's key.
if TYPE_CHECKING:
    from kernelforge.compiler.objects import ObjectPlan
    from kernelforge.store.cache import Object

_LAUNCHER = Path(__file__).parent / "launcher"
_DLPACK_CODES = {"int32": 0, "int64": 0, "float16": 2, "float32": 2, "bfloat16": 4}
_DLPACK_CPU, _DLPACK_CUDA = 1, 2
_KERNEL = '{{"{symbol}", {object}, {waits:d}, {shared_bytes}, {static_shared_bytes}, refusal_{symbol}, run_{symbol}}}'
_PROTOTYPES = "const char *refusal_{symbol}(const kf_call *); bool run_{symbol}(kf_call *);"


class Route(NamedTuple):
    """The kernels that a call in a bucket tries, in order."""

    bucket: Variant
    kernels: tuple[Kernel, ...]


class LinkPlan(NamedTuple):
    op: Op
    target: Target
    objects: Sequence["ObjectPlan"]
    #: Where buckets overlap, the first wins.
    routes: Sequence[Route]

    def kernel_indices(self) -> dict[Kernel, int]:
        """Where each kernel is in the library's table. Of two copies in different objects, the last is used."""
        return {kernel: index for index, kernel in enumerate(k for plan in self.objects for k in plan.kernels)}

    def route_indices(self) -> list[list[int]]:
        indices = self.kernel_indices()
        return [[indices[kernel] for kernel in route.kernels] for route in self.routes]

    def key(self) -> str:
        buckets = [route.bucket for route in self.routes]
        return digest([plan.key for plan in self.objects], buckets, self.route_indices(), link_parts(self.target))


def link_parts(target: Target) -> dict[str, str]:
    """What shapes a library beside its objects and routes, by name."""
    return {
        "the launcher": digest({name: data.decode() for name, data in _launcher_files(target).items()})[:16],
        "kernelforge's linking code": source_digest(__name__)[:16],
        **toolchain.link_versions(),
        "the linker's flags": " ".join(toolchain.LINK_FLAGS),
    }


def host_units(target: Target, objects: Sequence["Object"]) -> list[Unit]:
    """The launcher, and each object's glue. In one unit, the glue of a hundred kernels would take seconds."""
    launcher = _launcher_files(target)
    headers = tuple((name, text) for name, text in launcher.items() if name.endswith(".h"))
    glue = ["\n".join(['#include "kf.h"', *(entry["glue"] for entry in item.kernels)]).encode() for item in objects]
    return [Unit(text, headers) for text in (*(text for name, text in launcher.items() if name.endswith(".c")), *glue)]


def link(plan: LinkPlan, objects: Sequence["Object"], compiled: Callable[[Unit], bytes] = compile_unit) -> bytes:
    units, suffix = host_units(plan.target, objects), "cubin" if plan.target.is_cuda else "o"
    host = {f"host{index:06}.o": compiled(unit) for index, unit in enumerate(units)}
    binaries = {f"object{index:06}.{suffix}": item.binary for index, item in enumerate(objects)}
    tables = _tables(plan, objects, list(binaries) if plan.target.is_cuda else [])
    return toolchain.link_library(tables.encode(), {**dict(units[0].headers), **host, **binaries})


def _launcher_files(target: Target) -> dict[str, bytes]:
    names = ["kf.h", "call.c", "bind.c", "overlap.c", "storage.c"]
    names += ["driver.h", "cuda.c"] if target.is_cuda else ["cpu.c"]
    return {name: (_LAUNCHER / name).read_bytes() for name in names}


def _braces(values: Iterable[object]) -> str:
    return "{" + (", ".join(map(str, values)) or "0") + "}"


def _array(declaration: str, rows: Iterable[object]) -> str:
    return f"static const {declaration}[] = {{\n" + ("".join(f"  {row},\n" for row in rows) or "  0\n") + "};"


def _bits(names: Sequence[str], chosen: Iterable[str]) -> int:
    return sum(1 << names.index(name) for name in chosen)


def _all_dims(signature: Signature) -> list[str]:
    """The dimensions of the shape key, then the constants and those that take any size."""
    in_tensors = (name for form in signature.forms for tensor in form.tensors for name in tensor.dims)
    return list(dict.fromkeys([*(dim.name for dim in signature.dims), *in_tensors]))


def _shape(dims: Sequence[str], axes: Sequence[str]) -> str:
    axis_of = {name: index for index, axis in enumerate(axes) for name in axis.split("*")}
    return _braces([len(axes), _braces(axis_of.get(name, -1) for name in dims)])


def _tensor(all_dims: Sequence[str], form: Form, index: int) -> str:
    tensor = form.tensors[index]
    dtype = _DLPACK_CODES[tensor.dtype], ITEM_BYTES[tensor.dtype] * 8
    traits = len(tensor.dims), int(tensor.folded), int(tensor.optional), form.first_alike(index)
    shapes = _braces(_shape(tensor.dims, axes) for axes in tensor.shapes)
    return _braces([*dtype, *traits, _braces(map(all_dims.index, tensor.dims)), len(tensor.shapes), shapes])


def _dispatch_tables(plan: LinkPlan) -> list[str]:
    signature, indices = plan.op.signature, plan.kernel_indices()
    flat: list[int] = []
    starts: dict[tuple[Kernel, ...], int] = {}
    boxes: dict[tuple[str, Options], list[Box]] = {}
    for bucket, kernels in plan.routes:
        if kernels not in starts:
            starts[kernels] = len(flat)
            flat += [*(indices[kernel] for kernel in kernels), -1]
        box = Box(tuple(span for _, span in bucket.dims), starts[kernels])
        boxes.setdefault((bucket.dtype, bucket.options), []).append(box)

    tree, all_dims = Tree(), _all_dims(signature)
    forms = []
    for form in signature.forms:
        wanted = _braces(_tensor(all_dims, form, index) for index in range(len(form.tensors)))
        root = tree.add(boxes.get((form.dtype, form.options), []))
        forms.append(_braces([wanted, signature.selector(form.options), *root]))
    edges = map(_braces, tree.edges)
    return [_array("kf_form forms", forms), _array("kf_edge edges", edges), _array("int32_t routes", flat)]


def _embed(index: int, filename: str) -> str:
    assembly = rf".pushsection .rodata\n.balign 64\nkf_object{index}:\n.incbin \"{filename}\"\n.popsection"
    return (
        f'__asm__("{assembly}");\nextern const unsigned char kf_object{index}[] __attribute__((visibility("hidden")));'
    )


def _tables(plan: LinkPlan, objects: Sequence["Object"], cubins: Sequence[str]) -> str:
    signature = plan.op.signature
    all_dims, tensors = _all_dims(signature), [tensor for form in signature.forms for tensor in form.tensors]
    entries = [(index, entry) for index, item in enumerate(objects) for entry in item.kernels]
    kernels = [_KERNEL.format(object=index, **entry) for index, entry in entries]
    limits = {
        "KF_MAX_TENSORS": len(signature.tensors),
        "KF_MAX_SCALARS": len(signature.scalars),
        "KF_MAX_DIMS": len(all_dims),
        "KF_MAX_RANK": max(len(tensor.dims) + tensor.folded for tensor in tensors),
        "KF_MAX_SHAPES": max(len(tensor.shapes) for tensor in tensors),
    }
    fields: Mapping[str, object] = {
        "device_type": _DLPACK_CUDA if plan.target.is_cuda else _DLPACK_CPU,
        "cuda_version": toolchain.oldest_driver(plan.target),
        "inputs": len(signature.inputs),
        "tensors": len(signature.tensors),
        "scalars": len(signature.scalars),
        "size_count": len(signature.sizes),
        "key_dims": len(signature.dims),
        "dims": len(all_dims),
        "constants": _braces(int(name) if name.isdigit() else -1 for name in all_dims),
        "at_most": _braces(all_dims.index(dim.at_most or dim.name) for dim in signature.dims),
        "sizes": _bits(all_dims, signature.sizes),
        "any_when_empty": _bits(all_dims, signature.any_when_empty),
        "written": _bits(signature.tensors, signature.results),
        "out_may_be": _bits(signature.tensors, signature.out_may_be),
        "form_count": len(signature.forms),
        "kernel_count": len(kernels),
        "object_count": len(cubins),
        **{name: name for name in ("forms", "edges", "routes", "kernels", "objects")},
    }
    parts = [
        '#include "kf.h"',
        *(f'_Static_assert({used} <= {name}, "the op is over the limit {name}");' for name, used in limits.items()),
        *(_embed(index, filename) for index, filename in enumerate(cubins)),
        *(_PROTOTYPES.format(**entry) for _, entry in entries),
        *_dispatch_tables(plan),
        _array("kf_kernel kernels", kernels),
        _array("unsigned char *const objects", (f"kf_object{index}" for index in range(len(cubins)))),
        f"const kf_library kf_tables = {_braces(f'.{name} = {value}' for name, value in fields.items())};",
    ]
    return "\n".join(parts) + "\n"
