"""Building a recording. Its programs are cut into small groups, and each becomes one object and one library.

So a program maps only the little library that holds its kernel, and a new kernel recompiles only its own group.
"""

import contextlib
import platform
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, as_completed, wait
from typing import TYPE_CHECKING, NamedTuple

from kernelforge.compiler import toolchain
from kernelforge.compiler.digest import digest
from kernelforge.compiler.link import host_units, link_objects, link_parts
from kernelforge.compiler.lowered import Label, Lowered
from kernelforge.compiler.objects import GROUP_SIZE, saved_parts
from kernelforge.errors import BuildError, KernelError, printable
from kernelforge.frontend.recording import Entry, Recording
from kernelforge.progress import Progress
from kernelforge.store import host
from kernelforge.store.cache import Cache, Object, joined
from kernelforge.store.files import checksum
from kernelforge.store.release import NO_CALL, Library
from kernelforge.targets import Target

if TYPE_CHECKING:
    from kernelforge.compiler.compiling import Compiler


class Group(NamedTuple):
    recording: str
    target: Target
    #: A program has several where it won several tuning runs.
    entries: tuple[Entry, ...]
    object_key: str
    parts: dict[str, str]

    @property
    def programs(self) -> list[Entry]:
        return list({entry.listing.digest: entry for entry in self.entries}.values())

    @property
    def key(self) -> str:
        return digest(self.object_key, self.parts)


def _split(programs: Sequence[tuple[str, str]], depth: int = 0) -> Iterator[list[str]]:
    """Each program is a string of bits and a digest. Where a cut falls does not depend on the programs beside it."""
    if len(programs) <= GROUP_SIZE:
        yield [each for _, each in programs]
        return
    for bit in "01":
        if half := [each for each in programs if each[0][depth] == bit]:
            yield from _split(half, depth + 1)


def plan_groups(recording: Recording, target: Target) -> list[Group]:
    """The variants of one function stay together, since they mostly include the same headers."""
    parts = saved_parts(target)
    for entry in recording.entries[:1]:
        if entry.tilelang != parts["tilelang"]:
            raise BuildError(
                f"{printable(str(recording.path))} was recorded with TileLang {printable(entry.tilelang)}, and this is"
                f" {parts['tilelang']}; build it where the same version is installed"
            )
    by_digest: dict[str, list[Entry]] = {}
    for entry in recording.entries:
        by_digest.setdefault(entry.listing.digest, []).append(entry)
    places = []
    for program, (entry, *_) in sorted(by_digest.items()):
        hexadecimal = entry.setting[:4] + digest(entry.listing.name)[:4] + program
        places.append((f"{int(hexadecimal, 16):0160b}", program))
    groups, all_parts = [], parts | link_parts(target)
    for members in _split(places) if places else ():
        key = digest(parts, [(each, by_digest[each][-1].rewriting) for each in members])
        entries = tuple(entry for each in members for entry in by_digest[each])
        groups.append(Group(recording.name, target, entries, key, all_parts))
    return groups


def _library(group: Group, digests: Sequence[str], rewritten: Iterable[str], failures: dict[str, str]) -> Library:
    """Less what only its bytes show. `digests` are those of its kernels, in order."""
    programs = tuple(
        listing._replace(failure=failures[listing.digest])
        if listing.digest in failures
        else listing._replace(kernel=digests.index(listing.digest), is_rewritten=listing.digest in rewritten)
        for listing in (entry.listing for entry in group.entries)
    )
    return Library(
        target=group.target.name,
        machine=platform.machine(),
        key=group.key,
        checksum="",
        signature=NO_CALL,
        served=(),
        cuda=toolchain.oldest_driver(group.target) // 1000,
        objects=() if failures else (group.object_key,),
        parts=group.parts,
        programs=programs,
        recording=group.recording,
    )


def reuse(cache: Cache, group: Group, known: dict[str, Library]) -> Library | None:
    """`known` are libraries by key. One that lacks a kernel is made again, since the machine may have been at fault."""
    old = known.get(group.key)
    if not old or any(each.failure for each in old.programs) or not cache.has_library(old):
        return None
    rewritten = [each.digest for each in old.programs if each.is_rewritten]
    made = _library(group, [entry.listing.digest for entry in group.programs], rewritten, {})
    return made._replace(checksum=old.checksum, glibc=old.glibc)


def _symbol(entry: Entry) -> str:
    """As profilers show it."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", entry.listing.name)[-60:].lstrip("_0123456789")
    return f"{name or 'program'}_{entry.listing.digest[:10]}"


class _Assembly:
    """Makes the library of one group, leaving out each program that fails."""

    def __init__(self, group: Group, compiler: "Compiler", launcher: Sequence["Future[bytes]"]) -> None:
        self._group, self._compiler, self._launcher = group, compiler, launcher
        self._failures: dict[str, str] = {}

    def make(self, cache: Cache) -> Library:
        if stored := cache.read_object(self._group.object_key):
            item, binary = self._linked(stored)
        else:
            item, binary = self._compiled(self._lowered())
            if not self._failures:
                cache.write_object(self._group.object_key, item)
        rewritten = [entry["program"] for entry in item.kernels if entry["is_rewritten"]]
        library = _library(self._group, [entry["program"] for entry in item.kernels], rewritten, self._failures)
        library = library._replace(checksum=checksum(binary), glibc=host.glibc_needed(binary))
        cache.write_library(library, binary)
        return library

    def _lowered(self) -> list[Lowered]:
        waits = {
            entry.listing.digest: self._compiler.lower_saved(
                entry.program(), Label(_symbol(entry), self._group.target), _symbol(entry)
            )
            for entry in self._group.programs
        }
        lowered = []
        for program, result in waits.items():
            with self._blaming(program):
                lowered.append(result())
        return lowered

    def _compiled(self, lowered: Sequence[Lowered]) -> tuple[Object, bytes]:
        """Where they fail together, each is tried alone."""
        with contextlib.suppress(KernelError):
            return self._linked(self._compiler.compile(lowered))
        alone = []
        for each in lowered:
            with self._blaming(each.entry["program"]):
                alone.append(self._linked(self._compiler.compile([each]))[0])
        return self._linked(joined(alone))

    def _linked(self, item: Object) -> tuple[Object, bytes]:
        wait(self._launcher)
        return item, link_objects(NO_CALL, self._group.target, [item], [])

    @contextlib.contextmanager
    def _blaming(self, program: str) -> Iterator[None]:
        try:
            yield
        except KernelError as error:
            self._failures[program] = error.reason


def make_libraries(cache: Cache, groups: Sequence[Group], compiler: "Compiler", progress: Progress) -> list[Library]:
    """Each is stored as soon as it is made."""
    # These are queued first, and are remembered, so that no two groups compile them.
    units = [unit for target in {group.target for group in groups} for unit in host_units(target, [])]
    launcher = [compiler.start(toolchain.compile_unit, unit) for unit in units]
    largest_first = sorted(groups, key=lambda group: -len(group.entries))
    making = {compiler.start(_Assembly(group, compiler, launcher).make, cache): group for group in largest_first}
    with progress.task("compiling", sum(len(group.entries) for group in groups)) as advance:
        for done in as_completed(making):
            done.result()
            for _ in making[done].entries:
                advance()
    return [done.result() for done in making]
