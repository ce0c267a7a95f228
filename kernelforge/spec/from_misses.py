"""From miss logs to a few ranges that serve every key in them."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from kernelforge.errors import SpecError, printable, quote
from kernelforge.keys import Key, Span, Variant
from kernelforge.ops.declaration import Op
from kernelforge.runtime.miss_log import range_end
from kernelforge.signature import Signature
from kernelforge.spec.reader import MAX_SIZE
from kernelforge.spec.suggestion import Suggestion
from kernelforge.targets import TARGETS

#: A second ranged dimension with no more sizes than this, such as a model's widths, keeps them as they are.
_FEW_SIZES = 3
_LONGEST_LINE = 1 << 16


class _UnusableError(Exception):
    """Says why a line of a log gives no key that a spec could serve."""


class _NoKeyError(_UnusableError):
    pass


def _parse(line: bytes, ops: Mapping[str, Op]) -> tuple[Key, str]:
    """A line's key and target. A log is as untrusted as a spec, so all of a key comes from the op's declaration."""
    try:
        data = json.loads(line)
        given, target = Key.from_json(data), str(data["target"])
        op = ops.get(given.op)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise _NoKeyError("it is not a missed key") from None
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
    return Key(op.name, given.dtype, op.key_options(options), tuple((d.name, sizes[d.name]) for d in op.dims)), target


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    try:
        with path.open("rb") as file:
            lines = iter(lambda: file.readline(_LONGEST_LINE), b"")
            yield from ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    except OSError as error:
        raise SpecError(f"{printable(str(path))}: {error.strerror}") from None


def _families(keys: Iterable[Key], ops: Mapping[str, Op]) -> dict[Key, list[Key]]:
    """The keys that can share kernels. A call without an optional tensor joins a family that has one, if it can."""
    families: dict[Key, list[Key]] = {}
    for key in sorted(keys, key=lambda key: (sum(not size for _, size in key.dims), key)):
        family = ops[key.op].signature.family(key)
        if not all(size for _, size in family.dims):
            stated = {dim for dim in family.dims if dim[1]}
            alike = (other for other in families if other[:3] == family[:3] and stated <= set(other.dims))
            family = next(alike, family._replace(dims=tuple((name, size or 1) for name, size in family.dims)))
        families.setdefault(family, []).append(key)
    return families


def _variants(signature: Signature, family: Key, keys: Sequence[Key]) -> Iterator[Variant]:
    spans = {name: Span(size, size) for name, size in family.dims}
    for dim in (dim.name for dim in signature.dims if dim.ranged):
        sizes = {key.size(dim) or 1 for key in keys}
        if dim == signature.first_ranged or len(sizes) > _FEW_SIZES:
            spans[dim] = Span(1, range_end(max(sizes)))
    for key in keys:
        dims = tuple((name, spans.get(name, Span(size or 1, size or 1))) for name, size in key.dims)
        yield Variant(key.op, key.dtype, key.options, dims)


def suggest_from_misses(paths: Sequence[Path], ops: Mapping[str, Op]) -> Suggestion:
    keys: set[Key] = set()
    targets: set[str] = set()
    left_out = []
    for path in paths:
        skipped: dict[str, list[int]] = {}
        is_log = None
        for number, line in _lines(path):
            try:
                key, target = _parse(line, ops)
            except _UnusableError as reason:
                skipped.setdefault(str(reason), []).append(number)
                is_log = is_log or not isinstance(reason, _NoKeyError)
                continue
            keys.add(key)
            targets.add(target)
            is_log = True
        if is_log is False:
            raise SpecError(f"{printable(str(path))}: this is not a miss log; for a model's config, use --model")
        for why, (first, *others) in skipped.items():
            left_out.append(f"{path}:{first}{f' and {len(others):,} more' if others else ''}: {why}")
    variants = {
        variant
        for family, members in _families(keys, ops).items()
        for variant in _variants(ops[family.op].signature, family, members)
    }
    note = f"For {len(keys):,} missed key{'s' * (len(keys) != 1)}."
    return Suggestion((note,), tuple(sorted(variants)), tuple(sorted(targets)), tuple(left_out))
