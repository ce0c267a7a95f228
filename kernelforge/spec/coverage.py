"""The parts of a spec that a release does not serve."""

from collections.abc import Iterable, Iterator, Mapping

from kernelforge.frontend.declaration import Op
from kernelforge.frontend.recording import Recording
from kernelforge.keys import Span, Variant
from kernelforge.signature import Signature
from kernelforge.spec.sizes import round_up
from kernelforge.store.programs import Listing
from kernelforge.store.release import Release
from kernelforge.targets import Target, best_target


def _kind(signature: Signature, variant: Variant) -> object:
    """What variants must share to serve the same calls. Options that change no tensor and no keyword do not count."""
    form = signature.form(variant.dtype, variant.options)
    return variant.op, form.tensors, signature.selector(form.options), signature.family(variant.lowest).dims


def _without(whole: Variant, part: Variant) -> Iterator[Variant]:
    """Boxes that hold the keys of `whole` that `part` lacks."""
    spans, cuts = [span for _, span in whole.dims], [span for _, span in part.dims]
    if any(cut.hi < span.lo or span.hi < cut.lo for span, cut in zip(spans, cuts, strict=True)):
        yield whole
        return
    # The last axis goes first, which leaves the ranges of tokens whole.
    for axis in reversed(range(len(spans))):
        span, cut = spans[axis], cuts[axis]
        for rest in (Span(span.lo, cut.lo - 1), Span(cut.hi + 1, span.hi)):
            if rest.lo <= rest.hi:
                yield whole.with_spans([*spans[:axis], rest, *spans[axis + 1 :]])
        spans[axis] = Span(max(span.lo, cut.lo), min(span.hi, cut.hi))


def _holds_a_call(signature: Signature, box: Variant) -> bool:
    """A box may lie between two multiples that a dimension must have."""
    spans = dict(box.dims)
    return all(round_up(spans[dim.name].lo, dim.multiple) <= spans[dim.name].hi for dim in signature.dims)


def unbuilt(recording: Recording, release: Release, target: Target) -> list[Listing]:
    """The recorded kernels that would miss on a device of that target, whatever gave the release its programs."""
    usable = [each for each in release.libraries if best_target(target.capability, [each.target])]
    built = {listing.digest for library in usable for listing in library.programs if not listing.failure}
    return list(
        {each.listing.digest: each.listing for each in recording.entries if each.listing.digest not in built}.values()
    )


def gaps(wanted: Iterable[Variant], ops: Mapping[str, Op], release: Release, target: Target) -> list[Variant]:
    """What would miss on a device of that target, whichever specs the release was built from."""
    wanted = set(wanted)
    built: dict[object, list[Variant]] = {}
    for op in {variant.op for variant in wanted}:
        if (library := release.library_for(op, target.capability)) and library.plugin == ops[op].plugin:
            for variant in (item.variant for item in library.served):
                if ops[op].signature.fits(variant):
                    built.setdefault(_kind(ops[op].signature, variant), []).append(variant)

    found: set[Variant] = set()
    for variant in wanted.difference(*built.values()):
        rest = [variant]
        for other in built.get(_kind(ops[variant.op].signature, variant), ()):
            rest = [piece for box in rest for piece in _without(box, other)]
        found.update(box for box in rest if _holds_a_call(ops[variant.op].signature, box))
    return sorted(found)
