"""What to say about a valid call that no kernel serves."""

import re
from collections.abc import Mapping, Sequence

import torch

from kernelforge.errors import printable
from kernelforge.keys import Key, Span, Variant
from kernelforge.runtime.misses.log import MissedKey, range_end
from kernelforge.signature import Signature
from kernelforge.store.release import Library, Served

_NEAREST_SHOWN = 3


def _differences(key: Key, variant: Variant) -> list[str]:
    found = ["the dtype differs"] * (key.dtype != variant.dtype)
    found += [f"{name} differs" for name in sorted({name for name, _ in set(key.options) ^ set(variant.options)})]
    for (name, size), (_, span) in zip(key.dims, variant.dims, strict=True):
        if not span.holds(size):
            found.append(f"{name} differs" if span.lo == span.hi else f"{name} is out of range")
    return found


def _distance(key: Key, variant: Variant) -> tuple[int, int]:
    pairs = zip(key.dims, variant.dims, strict=True)
    return len(_differences(key, variant)), sum(max(lo - size, size - hi, 0) for (_, size), (_, (lo, hi)) in pairs)


def _served(missed: MissedKey, libraries: Mapping[str, Library]) -> Sequence[Served]:
    return libraries[missed.target].served if missed.target in libraries else ()


def _buildable(signature: Signature, key: Key, served: Sequence[Served]) -> Key:
    """Any size serves an empty dimension. One that is compiled in follows the nearest variant, to share its kernels."""
    empty = [dim for dim in signature.dims if dim.name in signature.any_when_empty and not key.size(dim.name)]
    nearest = min((item.variant for item in served if empty), key=lambda variant: _distance(key, variant), default=None)
    sizes = {dim.name: nearest.lowest.size(dim.name) if nearest and not dim.ranged else 1 for dim in empty}
    return key._replace(dims=tuple((name, sizes.get(name, size)) for name, size in key.dims))


def _spec_entry(signature: Signature, key: Key, served: Sequence[Served]) -> str | None:
    """Its first ranged dimension goes on from what is built, up to a power of two. No spec can state a size of 0."""
    if not all(size for _, size in key.dims):
        return None
    spans = {name: Span(size, size) for name, size in key.dims}
    if axis := signature.first_ranged:
        in_line = [item.variant for item in served if [d.split()[0] for d in _differences(key, item.variant)] == [axis]]
        below = [end for variant in in_line if (end := variant.highest.size(axis)) < key.size(axis)]
        spans[axis] = Span(max(below, default=0) + 1, range_end(key.size(axis)))
    shape = ", ".join(f"{name}: {span}" for name, span in spans.items())
    options = ", ".join(f"{name}: {value}" for name, value in key.options)
    if signature.function:
        return f"dynamic: {{{shape}}}"
    with_options = f", options: {{{options}}}" if options else ""
    return f"{{op: {key.op}, dtypes: [{key.dtype}]{with_options}, shapes: [{{{shape}}}]}}"


def _headline(missed: MissedKey) -> str:
    return f"no {missed.op} kernel for {missed.key} on {missed.target}"


def describe_miss(signature: Signature, missed: MissedKey, libraries: Mapping[str, Library], *notes: str) -> str:
    """`libraries` are the op's, by target."""
    lines, served = list(notes), _served(missed, libraries)
    key = _buildable(signature, missed.key, served)
    ranked = sorted(served, key=lambda item: _distance(key, item.variant))
    for item in ranked[:_NEAREST_SHOWN]:
        differences = _differences(key, item.variant)
        if len(differences) == len(_differences(key, ranked[0].variant)):
            lines.append(f"nearest: {item.variant} (spec {printable(item.spec)}): {', '.join(differences)}")
    if not served:
        others = f"; it has them for {', '.join(libraries)}" if libraries else ""
        lines.append(f"this release has no {key.op} kernels for {missed.target}{others}")
    if entry := _spec_entry(signature, key, served):
        if signature.function:
            lines.append(f"add these sizes to its entry and run `kernelforge build`: {entry}")
        else:
            lines += ["add this to a spec and run `kernelforge build`:", f"  - {entry}"]
    return "\n  ".join([_headline(missed), *lines])


def describe_fallback(signature: Signature, missed: MissedKey, libraries: Mapping[str, Library]) -> str:
    """One line, since a server may log thousands."""
    served = _served(missed, libraries)
    entry = _spec_entry(signature, _buildable(signature, missed.key, served), served)
    if missed.target == "rocm":
        return f"kernelforge has no kernels for ROCm, so torch serves {missed.op} {missed.key}"
    advice = f"; a spec needs {entry}" if entry else ""
    return f"{_headline(missed)}, so torch serves it{advice}"


def describe_refusal(op: str, tensors: Mapping[str, torch.Tensor | None], name: str, need: str) -> str:
    """`need` is the kernel's condition that the call fails, and `name` the first tensor in it."""
    tensor = tensors[name]
    is_about_layout = re.search(r"\.stride|\.data|leading dimensions", need)
    if tensor is None or not is_about_layout:
        mentioned = {word: tensors.get(word) for word in re.findall(r"(\w+)\.shape", need)}
        shapes = [f"{word} has shape {list(each.shape)}" for word, each in mentioned.items() if each is not None]
        return f"{op}: no kernel takes this call: it needs {need}" + (f", and {' and '.join(shapes)}" if shapes else "")
    if not tensor.is_contiguous():
        advice = "; pass a contiguous copy"
    elif ".data" in need:
        advice = "; pass a clone, which starts at an aligned address"
    else:
        advice = ""
    found = f"{name} with shape {list(tensor.shape)} and strides {list(tensor.stride())}"
    return f"{op}: no kernel takes {found}: it needs {need}{advice}"
