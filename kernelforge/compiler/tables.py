"""A library's tables as C: its signature, its dispatch tree and its kernels. The launcher's kf.h has their types."""

from collections.abc import Iterable, Sequence

from kernelforge.compiler import toolchain
from kernelforge.compiler.dispatch_tree import Box, Tree
from kernelforge.compiler.glue import braces, scalar_type
from kernelforge.keys import Json, Options, Variant
from kernelforge.signature import DTYPES, Form, Signature
from kernelforge.signature.expressions import Expr, Operation, to_checked_c
from kernelforge.signature.parameters import Layout
from kernelforge.targets import Target

_DLPACK_CPU, _DLPACK_CUDA = 1, 2

#: A bucket, and the indices of the kernels that a call in it tries.
IndexedRoute = tuple[Variant, tuple[int, ...]]


def write_tables(
    signature: Signature, target: Target, kernels: Sequence[tuple[str, Json]], routes: Sequence[IndexedRoute]
) -> str:
    """`kernels` has the file of each kernel's image, and its entry in its object."""
    keyed = [dim.name for dim in signature.dims]
    cubins = list(dict.fromkeys(filename for filename, _ in kernels)) if target.is_cuda else []
    fields = {
        "device_type": _DLPACK_CUDA if target.is_cuda else _DLPACK_CPU,
        "cuda_version": toolchain.oldest_driver(target),
        "inputs": len(signature.inputs),
        "tensors": len(signature.tensors),
        "scalars": len(signature.scalars),
        "size_count": len(signature.sizes),
        "key_dims": len(signature.dims),
        "at_most": braces(signature.named_sizes.index(dim.at_most or dim.name) for dim in signature.dims),
        "multiples": braces(dim.multiple for dim in signature.dims),
        "sizes": _bits(keyed, signature.sizes),
        "any_when_empty": _bits(keyed, signature.any_when_empty),
        "written": _bits(signature.tensors, signature.results),
        "out_may_be": _bits(signature.tensors, signature.out_may_be),
        "is_unchecked": int(signature.function is not None),
        "form_count": len(signature.forms),
        "kernel_count": len(kernels),
        "function_count": sum(len(entry["functions"]) for _, entry in kernels),
        "image_count": len(cubins),
        **{name: name for name in ("scalar_types", "forms", "edges", "routes", "kernels", "functions", "images")},
    }
    parts = [
        '#include "kf.h"',
        *(_embed(index, filename) for index, filename in enumerate(cubins)),
        _array("unsigned char *const images", (f"kf_image{index}" for index in range(len(cubins)))),
        _array("kf_scalar scalar_types", map(scalar_type, signature.scalar_types)),
        *_dispatch_tables(signature, routes),
        *_kernel_tables(kernels, {filename: index for index, filename in enumerate(cubins)}),
        f"const kf_library kf_tables = {braces(f'.{name} = {value}' for name, value in fields.items())};",
    ]
    return "\n".join(parts) + "\n"


def _array(declaration: str, rows: Iterable[object]) -> str:
    return f"static const {declaration}[] = {{\n" + ("".join(f"  {row},\n" for row in rows) or "  0\n") + "};"


def _bits(names: Sequence[object], chosen: Iterable[str]) -> str:
    return f"{sum(1 << names.index(name) for name in chosen)}ULL"


def _embed(index: int, filename: str) -> str:
    assembly = rf".pushsection .rodata\n.balign 64\nkf_image{index}:\n.incbin \"{filename}\"\n.popsection"
    return (
        f'__asm__("{assembly}");\nextern const unsigned char kf_image{index}[] __attribute__((visibility("hidden")));'
    )


def _shape(layout: Layout, dims: int) -> str:
    axis_of = {place: axis for axis, places in enumerate(layout) for place in places}
    return braces([len(layout), braces(axis_of.get(place, -1) for place in range(dims))])


def _tensor(sizes: Sequence[Expr], form: Form, index: int) -> str:
    tensor = form.tensors[index]
    dtype, dims = DTYPES[tensor.dtype], len(tensor.dims)
    traits = dims, int(tensor.folded), int(tensor.optional), form.first_alike(index)
    shapes = len(tensor.layouts), braces(_shape(layout, dims) for layout in tensor.layouts)
    return braces([dtype.code, dtype.bits, dtype.lanes, *traits, braces(map(sizes.index, tensor.sizes)), *shapes])


def _derivation(signature: Signature, sizes: Sequence[Expr], form: Form) -> list[str]:
    """The statements of a form's `derive`. A size that no tensor has given is -1."""

    def slot(size: Expr) -> str:
        return f"dims[{sizes.index(size)}]"

    lines = []
    for dim, size, inverse in signature.solutions(form):
        shown = slot(size)
        value = to_checked_c(inverse, lambda _, shown=shown: shown)  # type: ignore[misc]
        lines.append(f"if ({slot(dim)} < 0 && {shown} >= 0 && ({slot(dim)} = {value}) < 0) return false;")
    for size in dict.fromkeys(size for tensor in form.tensors for size in tensor.sizes if isinstance(size, Operation)):
        value = to_checked_c(size, lambda name: f"kf_max({slot(name)}, 0)")
        lines.append(f"if ({slot(size)} >= 0 && {slot(size)} != {value}) return false;")
    return lines


def _dispatch_tables(signature: Signature, routes: Sequence[IndexedRoute]) -> list[str]:
    flat: list[int] = []
    starts: dict[tuple[int, ...], int] = {}
    boxes: dict[tuple[str, Options], list[Box]] = {}
    for bucket, kernels in routes:
        if kernels not in starts:
            starts[kernels] = len(flat)
            flat += [*kernels, -1]
        box = Box(tuple(span for _, span in bucket.dims), starts[kernels])
        boxes.setdefault((bucket.dtype, bucket.options), []).append(box)

    tree, parts, forms = Tree(), [], []
    for index, form in enumerate(signature.forms):
        sizes = signature.sizes_of(form)
        parts.append(_array(f"int64_t constants{index}", (size if isinstance(size, int) else -1 for size in sizes)))
        tensors = (_tensor(sizes, form, place) for place in range(len(form.tensors)))
        parts.append(_array(f"kf_tensor tensors{index}", tensors))
        if lines := _derivation(signature, sizes, form):
            body = "\n  ".join(["bool failed = false;", *lines, "return !failed;"])
            parts.append(f"static bool derive{index}(int64_t *dims) {{\n  {body}\n}}")
        root = tree.add(boxes.get((form.dtype, form.options), []))
        derive = f"derive{index}" if lines else "NULL"
        forms.append(
            braces(
                [f"tensors{index}", len(sizes), f"constants{index}", derive, signature.selector(form.options), *root]
            )
        )
    edges = map(braces, tree.edges)
    return [*parts, _array("kf_form forms", forms), _array("kf_edge edges", edges), _array("int32_t routes", flat)]


def _kernel_tables(kernels: Sequence[tuple[str, Json]], images: dict[str, int]) -> list[str]:
    prototypes, rows, functions = [], [], list[str]()
    for filename, entry in kernels:
        name, own = entry["symbol"], entry["functions"]
        prototypes.append(f"const char *refusal_{name}(const kf_call *); bool run_{name}(kf_call *);")
        if entry["has_workspace"]:
            prototypes.append(f"int64_t workspace_{name}(const kf_call *);")
        program = f"&program_{name}" if "program" in entry else "NULL"
        if "program" in entry:
            prototypes.append(f"extern const kf_program program_{name};")
        shared_bytes = max(each["dynamic_shared_bytes"] + each["static_shared_bytes"] for each in own)
        is_cooperative = any(each["cooperative_threads"] for each in own)
        glue = f"refusal_{name}", f"workspace_{name}" if entry["has_workspace"] else "NULL", f"run_{name}"
        rows.append(braces([len(functions), len(own), shared_bytes, int(is_cooperative), *glue, program]))
        for each in own:
            launching = int(each["pdl"]), each["cooperative_threads"], each["dynamic_shared_bytes"]
            functions.append(braces([f'"{each["symbol"]}"', images.get(filename, 0), *launching]))
    return [*prototypes, _array("kf_function functions", functions), _array("kf_kernel kernels", rows)]
