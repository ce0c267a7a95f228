"""The libraries that a benchmark runs: compiled here, or taken from the cache where there is no compiler."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kernelforge.compiler.buckets import by_priority
from kernelforge.compiler.build import Builder
from kernelforge.compiler.candidates import families, find_candidates, missing_tool
from kernelforge.compiler.choose import Chooser, allowed_configs
from kernelforge.errors import BuildError
from kernelforge.frontend.declaration import Kernel, Op
from kernelforge.keys import Key
from kernelforge.runtime.native import map_library
from kernelforge.spec import Spec, ops_of
from kernelforge.store.release import Choice, Library, Served
from kernelforge.store.trust import asked_for
from kernelforge.targets import Target
from kernelforge.tuner.pinned import Trials, build_trials

#: Each key to measure, with its allowed strategies.
Points = Mapping[Key, tuple[str, ...]]
#: A kernel, and the library to run it from.
Runnable = tuple[Trials, Kernel]


class Subject(NamedTuple):
    """What is checked and timed at one key."""

    choice: Choice
    served: Runnable
    #: Each strategy's best config. Empty where the target has only one.
    strategies: dict[str, Runnable]


class Material(NamedTuple):
    #: Those that serve the keys, and their bytes by checksum.
    libraries: tuple[Library, ...]
    binaries: dict[str, bytes]
    subjects: dict[Key, Subject]


def gather(builder: Builder, specs: Sequence[Spec], target: Target, points: Points) -> Material:
    named = ops_of(specs)
    ops = {name: named[name] for name in sorted({key.op for key in points})}
    choosers = {name: Chooser(builder.cache, op, target, builder.models) for name, op in ops.items()}
    best = {key: _by_strategy(ops[key.op], key, allowed, choosers[key.op], target) for key, allowed in points.items()}
    if lack := missing_tool(target):
        return _from_cache(builder, specs, target, ops, best, lack)
    return _compiled(builder, specs, target, ops, best)


def _by_strategy(op: Op, key: Key, allowed: tuple[str, ...], chooser: Chooser, target: Target) -> dict[str, Kernel]:
    family = op.signature.family(key)
    names = sorted({config.strategy for config in allowed_configs(op, family, target, allowed)})
    if len(names) == 1:
        return {}
    return {name: Kernel(family, chooser.choose(key, (name,)).config, target) for name in names}


def _choices(served: Sequence[Served], key: Key) -> list[Choice]:
    """Those of the buckets that hold a key. The first serves it."""
    return [
        bucket.choice
        for item in served
        if (item.variant.dtype, item.variant.options) == (key.dtype, key.options)
        for bucket in item.buckets
        if all(span.holds(size) for span, (_, size) in zip(bucket.spans, key.dims, strict=True))
    ]


def _compiled(
    builder: Builder,
    specs: Sequence[Spec],
    target: Target,
    ops: Mapping[str, Op],
    best: Mapping[Key, dict[str, Kernel]],
) -> Material:
    """What a build would serve. Nothing is published."""
    planned = builder.plan([(spec, target) for spec in specs])
    contents = {name: by_priority(planned[op, target.name]) for name, op in ops.items()}
    libraries = builder.libraries({(ops[name], target.name): served for name, served in contents.items()})
    choices = {key: _choices(contents[key.op], key)[0] for key in best}
    served = {key: Kernel(ops[key.op].signature.family(key), choices[key].config, target) for key in best}
    kernels: dict[Op, set[Kernel]] = {op: set() for op in ops.values()}
    for key, by_strategy in best.items():
        kernels[ops[key.op]] |= {served[key], *by_strategy.values()}
    built, subjects = build_trials(builder, target, kernels), {}
    for key, by_strategy in best.items():
        trials = built[ops[key.op]]
        strategies = {name: (trials, kernel) for name, kernel in by_strategy.items()}
        subjects[key] = Subject(choices[key], (trials, served[key]), strategies)
    binaries = {library.checksum: builder.cache.read_library(library) for library in libraries}
    return Material(tuple(libraries), binaries, subjects)


def _from_cache(
    builder: Builder,
    specs: Sequence[Spec],
    target: Target,
    ops: Mapping[str, Op],
    best: Mapping[Key, dict[str, Kernel]],
    lack: str,
) -> Material:
    """What the current release serves. The strategies are compared where the cache has their candidates."""
    cache, trusted = builder.cache, asked_for()
    held = () if cache.is_absent() else cache.current(trusted).libraries
    libraries = {each.op: each for each in held if each.op in ops and each.target == target.name}
    binaries = {library.checksum: cache.read_library(library) for library in libraries.values()}
    natives = {name: map_library(name, binaries[library.checksum]) for name, library in libraries.items()}
    candidates = {}
    # No signature covers the candidates.
    for family in () if trusted else families(specs, target).values():
        if family.op.name in ops and (found := find_candidates(cache, family, any_tools=True)) and found.configs:
            candidates[family.key] = Trials.of(family.op, found.binary, family.kernels(found.configs))
    subjects = {}
    for key, by_strategy in best.items():
        op, library = ops[key.op], libraries.get(key.op)
        if not (library and library.signature.has_call_of(op.signature) and (choices := _choices(library.served, key))):
            raise BuildError(
                f"{cache.path} has no {target.name} kernel for {key.op} {key}, and none can be compiled here: {lack}\n"
                "build the spec on a machine that has a compiler, and copy its cache here"
            )
        kernel = Kernel(op.signature.family(key), choices[0].config, target)
        trials = candidates.get(kernel.family)
        strategies = {name: (trials, each) for name, each in by_strategy.items() if trials and each in trials.indices}
        subjects[key] = Subject(choices[0], (Trials(op, natives[key.op], {kernel: None}), kernel), strategies)
    builder.progress.notice("there is no compiler here, so this measures the current release as it was built")
    return Material(tuple(libraries.values()), binaries, subjects)
