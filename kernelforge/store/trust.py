"""The keys that a user trusts, and refusing a release that none of them signed."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from kernelforge import garbage_collector
from kernelforge.errors import ArgumentError, CacheError
from kernelforge.store import documents, files, release_signatures
from kernelforge.store.release_signatures import Found, Place

if TYPE_CHECKING:
    from kernelforge.store.key_files import PublicKey

VARIABLE = "KERNELFORGE_TRUST"

KeyPaths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


class Trust(NamedTuple):
    keys: tuple["PublicKey", ...]

    def check(self, place: Place, manifest: bytes, found: Found | None = None) -> list["PublicKey"]:
        """The keys that signed these very bytes. If none did, that is an error.

        A caller that goes on to use the manifest's signatures passes those that it has `found`.
        """
        found = found or release_signatures.find(place, manifest)
        trusted, signers, faults = {key.id: key for key in self.keys}, [], list(found.faults)
        for signature in found.signatures:
            if (key := trusted.get(signature.signer)) is None:
                faults.append(f"it has a signature by key {signature.signer}, which is not trusted")
            elif key.has_made(signature):
                signers.append(key)
            else:
                faults.append(f"{place.where(signature.file)} is not key {key.id}'s signature of this manifest")
        if signers:
            return signers
        unsigned = "it has no signature, so it was changed after signing, or was exported or pushed without --sign"
        raise CacheError(
            f"release {documents.release_id(files.checksum(manifest))} in {place} is refused: "
            f"{'; '.join(faults) or unsigned}; trusted: {', '.join(map(str, trusted.values()))}"
        )


def _paths(given: KeyPaths) -> list[str]:
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    paths = []
    for item in items:
        # The value is not shown, since it may be a key.
        if not isinstance(item, str | os.PathLike) or "\0" in (path := os.fsdecode(item)):
            raise ArgumentError(f"trust takes the paths of public keys, and this {type(item).__name__} is not one")
        paths.append(path)
    return paths


def asked_for(given: KeyPaths | None = None) -> Trust | None:
    """The keys that are given, or else those of the environment. None means that no signature is wanted."""
    if given is not None:
        source, paths = "trust", _paths(given)
    elif VARIABLE in os.environ:
        # An empty value is most likely a secret that was not set, and must not switch the check off.
        source, paths = VARIABLE, os.environ[VARIABLE].split(os.pathsep)
    else:
        return None
    if not any(paths):
        raise CacheError(f"{source} is an empty list of keys, which no release can satisfy; name a public key's file")
    with garbage_collector.paused():
        from kernelforge.store.key_files import read_public

    return Trust(tuple(key for path in paths if path for key in read_public(path)))
