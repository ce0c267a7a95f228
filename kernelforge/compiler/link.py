"""Linking: one op's objects, its generated tables and the fixed launcher become one library."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kernelforge.compiler import toolchain
from kernelforge.compiler.digest import compiler_digest, digest
from kernelforge.compiler.tables import IndexedRoute, write_tables
from kernelforge.compiler.toolchain import Unit, compile_unit
from kernelforge.frontend.declaration import Kernel, Op
from kernelforge.keys import Variant
from kernelforge.signature import Signature
from kernelforge.targets import Target

# What this module imports at run time is part of every library's key.
if TYPE_CHECKING:
    from kernelforge.compiler.objects import ObjectPlan
    from kernelforge.store.cache import Object

_LAUNCHER = Path(__file__).parent / "launcher"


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
        "kernelforge's linking code": compiler_digest(__name__)[:16],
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
    routes = list(zip((route.bucket for route in plan.routes), map(tuple, plan.route_indices()), strict=True))
    return link_objects(plan.op.signature, plan.target, objects, routes, compiled)


def link_objects(
    signature: Signature,
    target: Target,
    objects: Sequence["Object"],
    routes: Sequence[IndexedRoute],
    compiled: Callable[[Unit], bytes] = compile_unit,
) -> bytes:
    units, suffix = host_units(target, objects), "cubin" if target.is_cuda else "o"
    host = {f"host{index:06}.o": compiled(unit) for index, unit in enumerate(units)}
    images: dict[str, bytes] = {}
    kernels = []
    for number, item in enumerate(objects):
        for entry in item.kernels:
            start, end = entry["image"]
            filename = f"image{number:06}-{start:010}.{suffix}"
            if filename not in images:
                images[filename] = item.binary[start:end]
            kernels.append((filename, entry))
    tables = write_tables(signature, target, kernels, routes)
    return toolchain.link_library(tables.encode(), {**dict(units[0].headers), **host, **images})


def _launcher_files(target: Target) -> dict[str, bytes]:
    names = ["kf.h", "call.c", "bind.c", "program.c", "overlap.c", "torch.c"]
    names += ["driver.h", "cuda.c"] if target.is_cuda else ["cpu.c"]
    return {name: (_LAUNCHER / name).read_bytes() for name in names}
