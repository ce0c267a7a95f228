"""What to say about a valid call that nothing was built for."""

from collections.abc import Sequence

from kernelforge.errors import printable
from kernelforge.keys import Key, Span, Variant
from kernelforge.signature import Signature
from kernelforge.store.release import Served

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


def _spec_line(signature: Signature, key: Key, served: Sequence[Served]) -> str:
    """A spec entry for the key. Its first ranged dimension goes on from what is built, up to a power of two."""
    spans = {name: Span(size, size) for name, size in key.dims}
    if axis := signature.first_ranged:
        in_line = [item.variant for item in served if [d.split()[0] for d in _differences(key, item.variant)] == [axis]]
        below = [end for variant in in_line if (end := variant.highest.size(axis)) < key.size(axis)]
        spans[axis] = Span(max(below, default=0) + 1, 1 << (key.size(axis) - 1).bit_length())
    shape = ", ".join(f"{name}: {span}" for name, span in spans.items())
    options = ", ".join(f"{name}: {value}" for name, value in key.options)
    with_options = f", options: {{{options}}}" if options else ""
    return f"- {{op: {key.op}, dtypes: [{key.dtype}]{with_options}, shapes: [{{{shape}}}]}}"


def describe_miss(signature: Signature, key: Key, target: str, served: Sequence[Served]) -> str:
    key = key._replace(options=signature.stated(key.options))
    lines = [f"no {key.op} kernel for {key} on {target}"]
    # Any size serves an empty one of these. One that is compiled in follows the nearest variant, to share its kernels.
    nearest = min((item.variant for item in served), key=lambda variant: _distance(key, variant), default=None)
    empty = [dim for dim in signature.dims if dim.name in signature.any_when_empty and not key.size(dim.name)]
    sizes = {dim.name: nearest.lowest.size(dim.name) if nearest and not dim.ranged else 1 for dim in empty}
    key = key._replace(dims=tuple((name, sizes.get(name, size)) for name, size in key.dims))
    ranked = sorted(served, key=lambda item: _distance(key, item.variant))
    for item in ranked[:_NEAREST_SHOWN]:
        differences = _differences(key, item.variant)
        if len(differences) == len(_differences(key, ranked[0].variant)):
            lines.append(f"  nearest: {item.variant} (spec {printable(item.spec)}): {', '.join(differences)}")
    if not served:
        lines.append(f"  this release has no {key.op} kernels for {target}")
    if all(size for _, size in key.dims):
        lines += ["  add this to a spec and run `kernelforge build`:", f"    {_spec_line(signature, key, served)}"]
    return "\n".join(lines)
