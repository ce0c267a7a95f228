"""What the next release holds, given the current one and the specs being built. Nothing here compiles or writes."""

import platform
from collections.abc import Iterable, Mapping, Sequence

from kernelforge.compiler import toolchain
from kernelforge.compiler.buckets import by_priority, carry_over, plan_library
from kernelforge.compiler.link import LinkPlan, link_parts
from kernelforge.compiler.objects import object_parts
from kernelforge.errors import BuildError, printable
from kernelforge.frontend.declaration import Op, TracedOp
from kernelforge.frontend.loader import by_name, describe_plugin, op_behind
from kernelforge.store.cache import Cache
from kernelforge.store.release import Library, Served
from kernelforge.targets import TARGETS

#: Each op's name and target have one library in a release.
Slot = tuple[Op, str]


def merge(
    cache: Cache,
    base: Iterable[Library],
    planned: Mapping[Slot, Sequence[Served]],
    replaced: set[tuple[str, str]],
    plugins: Iterable[Op] = (),
) -> tuple[dict[Slot, list[Served]], list[Library], list[tuple[str, Served]]]:
    """The contents of the libraries to make, the libraries that stay as they are, and the dropped variants."""
    contents = {slot: list(served) for slot, served in planned.items()}
    ops = by_name(op for op, _ in planned)
    kept, dropped = [], []
    for library in base:
        if library.recording:
            if (library.recording, library.target) not in replaced:
                kept.append(_whole(cache, library))
            continue
        new = planned.get((ops[library.op], library.target), ()) if library.op in ops else ()
        others = [item for item in library.served if (item.spec, library.target) not in replaced]
        given = {(item.spec, item.variant) for item in (*others, *new)}
        dropped += [(library.target, item) for item in library.served if (item.spec, item.variant) not in given]
        if others and library.op in ops:
            _check_same_op(library, ops[library.op], others[0].spec)
        if not new and len(others) == len(library.served) and cache.has_library(library):
            kept.append(library)
        elif others:
            op = ops.get(library.op) or op_behind(library.op, library.plugin, plugins)
            if op is None or library.target not in TARGETS:
                raise BuildError(f"cannot rebuild {library.filename}: {_lack(library, others[0].spec)}")
            contents.setdefault((op, library.target), []).extend(
                carry_over(op, TARGETS[library.target], item) for item in others
            )
    return contents, kept, dropped


def _whole(cache: Cache, library: Library) -> Library:
    if not cache.has_library(library):
        advice = f"give `build` the recording {printable(library.recording)} too, or drop it"
        raise BuildError(f"cannot rebuild {library.filename}, which is damaged; {advice}")
    return library


def _check_same_op(library: Library, op: Op, spec: str) -> None:
    """A server has one function for an op, whatever the device."""
    if library.plugin != op.plugin:
        problem = f"{describe_plugin(library.plugin)}, and this one is {describe_plugin(op.plugin)}"
    elif op.plugin and not op.signature.has_call_of(library.signature):
        problem = "declared with other arguments"
    else:
        return
    raise BuildError(
        f"spec {printable(spec)} gave this cache a {op.name} for {library.target} that is {problem};"
        " build that spec and target in the same command, or drop it"
    )


def _lack(library: Library, spec: str) -> str:
    if not library.plugin:
        return "this kernelforge lacks its op or its target"
    advice = "give `build` that spec too, give `drop` its --plugin, or drop that spec"
    return f"spec {printable(spec)} needs its op, which is {describe_plugin(library.plugin)}; {advice}"


def draft_library(slot: Slot, items: Iterable[Served]) -> tuple[LinkPlan, Library]:
    """How to link a library, and its entry in the manifest, less what only its bytes show."""
    op, target, served = slot[0], TARGETS[slot[1]], by_priority(items)
    plan = plan_library(op, target, served)
    return plan, Library(
        target=target.name,
        machine=platform.machine(),
        key=plan.key(),
        checksum="",
        signature=op.signature,
        served=served,
        cuda=toolchain.oldest_driver(target) // 1000,
        objects=tuple(item.key for item in plan.objects),
        routes=plan.route_indices(),
        parts=object_parts(op, target) | link_parts(target),
        plugin=op.plugin,
        programs=tuple(op.listing(kernel)._replace(kernel=index) for kernel, index in plan.kernel_indices().items())
        if isinstance(op, TracedOp)
        else (),
    )
