"""From miss logs to a few ranges that serve every key in them."""

import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from kernelforge.errors import SpecError, printable, quote
from kernelforge.frontend.declaration import Op
from kernelforge.keys import Key, Span, Variant
from kernelforge.runtime.misses.log import range_end
from kernelforge.spec.sizes import MAX_SIZE, round_up, variant_problem
from kernelforge.spec.suggestion import Suggestion
from kernelforge.spec.trimming import within_limits
from kernelforge.targets import TARGETS

#: A second ranged dimension with no more sizes than this, such as a model's widths, keeps them as they are.
_FEW_SIZES = 3
_LONGEST_LINE = 1 << 16
#: Each reason is a comment, and comments count towards the size of a spec.
_MOST_REASONS = 50
_NOT_A_LOG = (
    "this is not a miss log in UTF-8; save one that is in UTF-16 or UTF-32 as UTF-8,"
    " and for a model's config, use --model"
)


class _UnusableError(Exception):
    """Says why a line of a log gives no key that a spec could serve."""


class _NoKeyError(_UnusableError):
    pass


def _filled(op: Op, key: Key) -> Key:
    """With the least size that a spec can give in place of each 0. Its kernels also serve the 0."""
    sizes = dict(key.dims)
    return key.resized(**{dim.name: dim.multiple for dim in op.dims if sizes.get(dim.name) == 0})


def _alone(op: Op, key: Key) -> Variant:
    """The smallest variant that serves a key."""
    dims = tuple((name, Span(size, size)) for name, size in _filled(op, key).dims)
    return Variant(key.op, key.dtype, key.options, dims)


def _parse(line: str, ops: Mapping[str, Op]) -> tuple[Key, str]:
    """A line's key and target. A log is as untrusted as a spec, so all of a key comes from the op's declaration."""
    try:
        data = json.loads(line)
        given, target = Key.from_json(data), str(data["target"])
        op = ops.get(given.op)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise _NoKeyError("it is not a missed key in UTF-8") from None
    if op is None:
        raise _UnusableError(f"this kernelforge has no op {quote(str(given.op))}; --plugin names the folder of one")
    signature, sizes, options = op.signature, dict(given.dims), dict(given.options)
    if (
        given.dtype not in op.dtypes
        or any(value not in op.options.get(name, ()) for name, value in options.items())
        or sizes.keys() != {dim.name for dim in op.dims}
        or any(type(size) is not int or not 0 <= size <= MAX_SIZE for size in sizes.values())
        or signature.violation(sizes)
    ):
        raise _UnusableError(f"it is not a valid key of {op.name}")
    if empty := [name for name, size in sizes.items() if not size and name not in signature.any_when_empty]:
        raise _UnusableError(f"no spec can give {op.name} {empty[0]}=0")
    if target not in TARGETS:
        raise _UnusableError(f"kernelforge has no target {quote(target)}")
    key = Key(op.name, given.dtype, op.key_options(options), tuple((dim.name, sizes[dim.name]) for dim in op.dims))
    if problem := variant_problem(op, _alone(op, key)):
        raise _UnusableError(f"no spec can serve it, since {problem}")
    return key, target


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. One that is too long comes in pieces."""
    try:
        # A damaged byte costs only its line.
        with path.open(encoding="utf-8", errors="replace") as file:
            number = 1
            while line := file.readline(_LONGEST_LINE):
                # Logs that were joined may each start with a byte order mark.
                if text := line.removeprefix("\ufeff").strip():
                    yield number, text
                if line.endswith("\n"):
                    number += 1
    except OSError as error:
        raise SpecError(f"{printable(str(path))}: {error.strerror}") from None


def _families(keys: Iterable[Key], ops: Mapping[str, Op]) -> dict[Key, list[Key]]:
    """The keys that can share kernels. A call without an optional tensor joins a family that has one, if it can."""
    families: dict[Key, list[Key]] = {}
    # The first family that a call joins, for each choice of the sizes that it may leave at 0.
    hosts: dict[Key, Key] = {}
    for key in sorted(keys, key=lambda key: (sum(not size for _, size in key.dims), key)):
        signature = ops[key.op].signature
        own = signature.family(key)
        family = hosts.get(own) or _filled(ops[key.op], own)
        if family not in families:
            optional = [name for name, _ in family.dims if name in signature.any_when_empty]
            for count in range(len(optional) + 1):
                for absent in itertools.combinations(optional, count):
                    hosts.setdefault(family.resized(**dict.fromkeys(absent, 0)), family)
        families.setdefault(family, []).append(key)
    return families


def _variants(op: Op, family: Key, keys: Sequence[Key]) -> set[Variant]:
    """For each key, the widest variant that a spec can give: an op may limit its sizes at either end of a range."""
    filled = [_filled(op, key.resized(**dict(family.dims))) for key in keys]
    widest: dict[str, Span] = {}
    as_missed: dict[str, Span] = {}
    for dim in (dim for dim in op.dims if dim.ranged):
        sizes = {key.size(dim.name) for key in filled}
        if dim.name == op.signature.first_ranged or len(sizes) > _FEW_SIZES:
            widest[dim.name] = Span(dim.multiple, round_up(range_end(max(sizes)), dim.multiple))
            as_missed[dim.name] = Span(min(sizes), max(sizes))

    @functools.cache
    def is_valid(variant: Variant) -> bool:
        return variant_problem(op, variant) is None

    variants = set()
    for key, hosted in zip(keys, filled, strict=True):
        exact = _alone(op, hosted)
        choices = (
            exact.with_spans(ranges.get(name, span) for name, span in exact.dims) for ranges in (widest, as_missed, {})
        )
        variants.add(next(filter(is_valid, choices), None) or _alone(op, key))
    return variants


def suggest_from_misses(paths: Sequence[Path], ops: Mapping[str, Op], plugins: Sequence[Path]) -> Suggestion:
    keys: set[Key] = set()
    targets: set[str] = set()
    left_out = []
    for path in paths:
        skipped: dict[str, set[int]] = {}
        has_key = False
        for number, line in _lines(path):
            try:
                key, target = _parse(line, ops)
            except _UnusableError as reason:
                skipped.setdefault(str(reason), set()).add(number)
                if not isinstance(reason, _NoKeyError):
                    has_key = True
                continue
            keys.add(key)
            targets.add(target)
            has_key = True
        if skipped and not has_key:
            raise SpecError(f"{printable(str(path))}: {_NOT_A_LOG}")
        for why, numbers in skipped.items():
            more = f" and {len(numbers) - 1:,} more" if len(numbers) > 1 else ""
            left_out.append(f"{path}:{min(numbers)}{more}: {why}")
    if len(left_out) > _MOST_REASONS:
        left_out[_MOST_REASONS:] = [f"other lines, for {len(left_out) - _MOST_REASONS:,} more reasons like these"]
    variants = {
        variant
        for family, members in _families(keys, ops).items()
        for variant in _variants(ops[family.op], family, members)
    }
    note = "For 1 missed key." if len(keys) == 1 else f"For {len(keys):,} missed keys."
    folders = tuple(map(str, plugins))
    return within_limits(Suggestion((note,), tuple(sorted(variants)), tuple(sorted(targets)), tuple(left_out), folders))
