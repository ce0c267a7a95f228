"""Which loaded release serves a call in a graph, also in a process that did not trace it.

A call in a graph holds two names. That of its torch op says which op it is, so that no other op's code can run. Its
label says which load it was traced with.
"""

import itertools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kernelforge.errors import CacheError
from kernelforge.runtime import loads
from kernelforge.runtime.loads import Load
from kernelforge.runtime.locks import fork_safe_lock
from kernelforge.signature import Signature
from kernelforge.store.files import checksum

Function = Callable[..., Any]

#: Raise it when the arguments of the torch ops change their order or meaning. No saved graph then finds them.
_CONVENTION = 1
_NAME = re.compile(r"_?([A-Za-z]\w*)_[0-9a-f]{16}")
#: In a label, these stand for the only release that had the op, and for the cache that was absent.
_ONLY, _EMPTY = "only", "empty"

_lock = fork_safe_lock()
#: By the name of the torch op and the label. A graph keeps only those, so a traced load stays for good.
_traced: dict[tuple[str, str], Function] = {}
#: By the name of the torch op and the id of a release that is not loaded: the id of the one that took its place.
_successors: dict[tuple[str, str], str] = {}


class Label(NamedTuple):
    release: str
    on_miss: str
    launch: str
    #: It tells apart the loads of one process that agree in all else, since each counts its own misses.
    number: str = "0"

    @staticmethod
    def of(load: Load) -> "Label":
        return Label(load.release.id or _EMPTY, load.on_miss, "pdl" if load.pdl else "serial")

    def __str__(self) -> str:
        return " ".join(self)


def torch_name(load: Load, signature: Signature) -> str:
    """The op's name, and a digest of what makes it that op: its declaration and, for a plugin's, its kernels' source.

    Shapes, configs and tools are left out, so a later release of the same op has the same name.
    """
    libraries = [library for library in load.release.op_libraries if library.op == signature.op and library.plugin]
    sources = {part for library in libraries for part in library.parts.items() if part[0].startswith("the source of ")}
    declaration = signature if libraries else signature._replace(summary="")
    identity = json.dumps([_CONVENTION, declaration.to_json(), sorted(sources)], sort_keys=True)
    return f"{signature.op}_{checksum(identity.encode())[:16]}"


def op_named(name: str) -> str | None:
    """The op behind the name of a torch op or of its form on bases, if it is such a name."""
    found = _NAME.fullmatch(name)
    return found[1] if found else None


def _has_built(load: Load, op: str) -> bool:
    return any(library.op == op for library in load.release.op_libraries)


def _loads_with(name: str, op: str) -> list[Load]:
    return [load for load in loads.remembered() if (each := load.signature_of(op)) and torch_name(load, each) == name]


def signature_behind(name: str, op: str) -> Signature:
    """That of a torch op which a graph asks for. It is a CacheError if no loaded release has it."""
    for load in _loads_with(name, op):
        if signature := load.signature_of(op):
            return signature
    others = sorted({load.release.id for load in loads.remembered() if _has_built(load, op)})
    if others:
        found = f"the {op} of release {' and '.join(others)} has another declaration or other kernel source"
    else:
        found = f"no loaded release has {op}"
    raise CacheError(
        f"a graph calls torch.ops.kernelforge.{name}, but {found}; first call kernelforge.load() on the release that"
        " the graph was traced with, or trace it again"
    )


def enrol(name: str, load: Load, op: str, function: Function) -> tuple[str, str]:
    """Give a load that is being traced two labels: one for a graph that is saved as it is, and one for torch.compile.

    A label is part of the key of torch.compile's caches. So that a new release leaves those valid, the second does not
    name the release unless another one has the op too.
    """
    exact = Label.of(load)
    has_rival = any(_has_built(other, op) and other.release.id != load.release.id for other in _loads_with(name, op))
    with _lock:
        saved = _take(name, exact, function)
        return saved, saved if has_rival else _take(name, exact._replace(release=_ONLY), function)


def _take(name: str, label: Label, function: Function) -> str:
    numbered = (str(label._replace(number=str(number))) for number in itertools.count())
    free = next(each for each in numbered if (name, each) not in _traced)
    _traced[name, free] = function
    return free


def function_for(name: str, op: str, label: str) -> Function:
    """It takes the op's own arguments."""
    if function := _traced.get((name, label)) or loads.choices.get((name, label)):
        return function
    first, *others = chosen = _choose(name, op, Label(*label.split()))
    function = _first_with_a_kernel(chosen, op) if others else first.function_of(op)
    loads.choices[name, label] = function
    return function


def _choose(name: str, op: str, wanted: Label) -> list[Load]:
    """The loads that may serve a graph which was traced elsewhere. Of each release, it is the nearest in settings."""

    def distance(load: Load) -> tuple[bool, bool]:
        label = Label.of(load)
        return label.on_miss != wanted.on_miss, label.launch != wanted.launch

    by_release: dict[str, Load] = {}
    for load in sorted(_loads_with(name, op), key=distance):
        by_release.setdefault(Label.of(load).release, load)
    for release in (wanted.release, _successors.get((name, wanted.release))):
        if release in by_release:
            return [by_release[release]]

    candidates = [load for load in by_release.values() if _has_built(load, op)] or list(by_release.values())
    if wanted.release == _ONLY and candidates:
        return candidates
    if len(candidates) == 1:
        _successors[name, wanted.release] = Label.of(candidates[0]).release
        return candidates
    releases = " and ".join(sorted(Label.of(load).release for load in candidates))
    found = f"the releases {releases} could each take its place" if candidates else "no loaded release has that op"
    raise CacheError(
        f"{op}: this graph was traced with release {wanted.release}, which is not loaded, and {found}; call"
        f" kernelforge.load(path, release={wanted.release!r}), or load just one release that has {op}"
    )


def _first_with_a_kernel(candidates: Sequence[Load], op: str) -> Function:
    """The graph names no release, and all of these have the same op. Where none has a kernel, the first one misses."""
    functions = [load.function_of(op) for load in candidates]

    def call(*arguments: Any, **keywords: Any) -> Any:
        for load, function in zip(candidates, functions, strict=True):
            if load.supports(op, *arguments, **keywords):
                return function(*arguments, **keywords)
        return functions[0](*arguments, **keywords)

    return call
