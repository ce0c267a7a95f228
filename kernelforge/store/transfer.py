"""push and pull. Each copies the files that the other side lacks, and only then makes the release current there."""

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from kernelforge.errors import CacheError, quote
from kernelforge.progress import Progress
from kernelforge.store import documents, files, history, release_signatures, tuning
from kernelforge.store.bundle import Bundle
from kernelforge.store.cache import Cache
from kernelforge.store.documents import Generation
from kernelforge.store.release import NO_RELEASE, Release
from kernelforge.store.release_signatures import ReleaseSignature
from kernelforge.store.remote import Remote, pause
from kernelforge.store.trust import Trust

_MOST_RACES = 100
#: How often a listing may lack a generation that is known to exist.
_MOST_STALLS = 8


class Transfer(NamedTuple):
    release: Release
    #: What was current on the receiving side.
    replaced: Release
    #: The files that were copied, with their sizes.
    moved: dict[str, int]


def _remote_manifest(remote: Remote, release_id: str) -> bytes:
    name = documents.manifest_file(release_id)
    return files.checked(remote.where(name), remote.require(name), release_id)


def _parse(remote: Remote, release_id: str, manifest: bytes) -> Release:
    return documents.read_manifest(remote.where(documents.manifest_file(release_id)), release_id, manifest)


def _record_names(remote: Remote) -> Iterator[str]:
    """A listing is not trusted: these are only read, and their records say where they go."""
    for gpu in remote.names_in("tuning"):
        if re.fullmatch(r"[a-z0-9-]+", gpu):
            names = remote.names_in(f"tuning/{gpu}")
            yield from (f"tuning/{gpu}/{name}" for name in names if re.fullmatch(r"\w+\.json", name))


def _push_records(cache: Cache, remote: Remote, progress: Progress) -> Iterator[tuple[str, bytes]]:
    held = {(path.parent, path.name.partition(".")[0]) for path in tuning.record_files(cache.tuning)}
    for folder, op in sorted(held):
        name, theirs = f"tuning/{folder.name}/{op}.json", []
        if (data := remote.read(name)) is not None:
            try:
                theirs = tuning.latest(tuning.decode(remote.where(name), data))
            except files.DamagedError as damage:
                progress.notice(f"{damage.summary}; replacing it")
        if (ours := tuning.read_folder(folder, op)) and (merged := tuning.latest([*ours, *theirs])) != theirs:
            yield name, tuning.encode(merged)


def push(cache: Cache, remote: Remote, bundle: Bundle, progress: Progress) -> Transfer:
    """The cache's tuning records go with the bundle."""
    release, parts = bundle
    moved: dict[str, int] = {}
    # A remote that cannot be listed cannot take a release, and that is better found before the upload.
    remote.highest()
    remote.prepare(release)

    contents = {**parts, **dict(_push_records(cache, remote, progress))}
    with progress.task("pushing", len(contents)) as advance:
        for name, data in contents.items():
            # Reading a file back is the only check that every back end allows.
            if remote.read(name) != data:
                remote.write(name, data)
                moved[name] = len(data)
                if not name.startswith("tuning/") and remote.read(name) != data:
                    raise CacheError(f"{remote.where(name)} was damaged on its way, so nothing was published")
            advance()

    return Transfer(release, _make_current(remote, release), moved)


def _make_current(remote: Remote, release: Release) -> Release:
    """Returns the release that was current before."""
    data, taken, stalls = Generation.of(release).to_bytes(), 0, 0
    for _ in range(_MOST_RACES):
        highest, current = remote.highest(), NO_RELEASE
        if highest < taken:
            stalls += 1
            if stalls == _MOST_STALLS:
                raise remote.unlisted(taken)
            pause(stalls)
            continue
        with contextlib.suppress(files.DamagedError):
            current_id = remote.generation(highest).release
            current = _parse(remote, current_id, _remote_manifest(remote, current_id))
        if current.id == release.id:
            return current
        taken = highest + 1
        name = documents.generation_file(taken)
        if remote.write(name, data, exclusive=True):
            try:
                # Where writes are not truly exclusive, a rival's may have replaced this one.
                if remote.generation(taken).release == release.id:
                    return current
            except files.DamagedError:
                raise CacheError(f"{remote.where(name)} was damaged on its way; push again") from None
    raise CacheError(f"other pushes to {remote} came first {_MOST_RACES} times, so nothing was published; push again")


def _signatures_to_copy(
    cache: Cache, remote: Remote, manifest: bytes, trust: Trust | None, progress: Progress
) -> list[ReleaseSignature]:
    """This raises for a release that is not trusted."""
    found = release_signatures.find(remote, manifest)
    proven = {key.id for key in trust.check(remote, manifest, found)} if trust else None
    for fault in found.faults:
        progress.notice(f"{fault}; leaving it behind")
    held = {each.signer: each for each in release_signatures.find(cache, manifest).signatures}
    # A remote that is not trusted may add signatures, but only a proven one takes the place of one that is here.
    return [
        each
        for each in found.signatures
        if each != held.get(each.signer) and (proven is None or each.signer in proven or each.signer not in held)
    ]


def _fetch(
    cache: Cache, remote: Remote, release_id: str | None, trust: Trust | None, progress: Progress
) -> tuple[Release, dict[str, int]]:
    if release_id is None:
        if not (highest := remote.highest()):
            raise CacheError(f"{remote} holds no release; `kernelforge push` puts one there")
        remote.check_format()
        release_id = remote.generation(highest).release
    elif not documents.RELEASE_ID.fullmatch(release_id) or remote.read(documents.manifest_file(release_id)) is None:
        raise CacheError(f"{remote} has no release {quote(release_id)}")
    manifest = _remote_manifest(remote, release_id)
    signatures = _signatures_to_copy(cache, remote, manifest, trust, progress)
    release = _parse(remote, release_id, manifest)
    records = {name: tuning.decode(remote.where(name), remote.require(name)) for name in _record_names(remote)}

    cache.prepare()
    moved: dict[str, int] = {}
    missing = [library for library in release.libraries if not cache.has_library(library)]
    with progress.task("pulling", len(missing)) as advance:
        for library in missing:
            name = documents.library_file(library)
            data = files.checked(remote.where(name), remote.require(name), library.checksum)
            cache.write_library(library, data)
            moved[name] = len(data)
            advance()
    try:
        cache.read_manifest(release.id)
    except files.DamagedError:
        files.write(cache.manifest_path(release.id), manifest)
        moved[documents.manifest_file(release.id)] = len(manifest)
    for signature in signatures:
        files.write(cache.path / signature.file, data := signature.to_bytes())
        moved[signature.file] = len(data)
    for name, each in records.items():
        if each and tuning.merge_records(cache.tuning, each):
            moved[name] = len(tuning.encode(each))
    return release, moved


def pull(
    cache: Cache, remote: Remote, release_id: str | None, progress: Progress, trust: Trust | None = None
) -> Transfer:
    tuning.salvage(cache.tuning, progress)
    try:
        release, moved = _fetch(cache, remote, release_id, trust, progress)
    except files.DamagedError as damage:
        raise CacheError(f"{damage.summary}; pushing the release again repairs it, and nothing here changed") from None
    replaced = NO_RELEASE
    with contextlib.suppress(files.DamagedError):
        replaced = cache.release_at(cache.highest())
    history.make_current(cache, release)
    return Transfer(release, replaced, moved)
