"""The files that say who signed a release. Reading them takes no key, and so proves nothing: trust.py does that.

Each key's signature is a file of its own. So adding one changes neither the release's id nor another's signature, and a
kernelforge that knows no signatures still opens the release.
"""

import re
from typing import NamedTuple, Protocol

from kernelforge.errors import CacheError
from kernelforge.store import documents, files

FOLDER = "signatures"
#: The id of a release, and that of a key.
FILE = re.compile(rf"({documents.RELEASE_ID.pattern})-([0-9a-f]{{16}})\.json")
_FORMAT = 1


class Place(Protocol):
    """A cache or a remote. Names are relative to its root."""

    def where(self, name: str) -> str: ...
    def names_in(self, folder: str) -> list[str]: ...
    def require(self, name: str) -> bytes: ...


def message(manifest_checksum: str) -> bytes:
    """What a key signs. With these words, nothing that it signed for another purpose can pass for a release."""
    return f"kernelforge release {manifest_checksum}".encode()


class ReleaseSignature(NamedTuple):
    #: The id of the key that is said to have made it.
    signer: str
    #: All of the checksum, of which a release's id is only the start.
    manifest_checksum: str
    value: bytes

    @property
    def file(self) -> str:
        return f"{FOLDER}/{documents.release_id(self.manifest_checksum)}-{self.signer}.json"

    def to_bytes(self) -> bytes:
        return files.encode(
            {"format": _FORMAT, "signer": self.signer, "manifest": self.manifest_checksum, "ed25519": self.value.hex()}
        )


def _parse(where: str, data: bytes, signer: str, manifest_checksum: str) -> ReleaseSignature:
    document = files.decode(where, data)
    documents.check_format(where, document, _FORMAT)
    signed, value = (str(document.get(field)) for field in ("manifest", "ed25519"))
    is_hex = re.fullmatch("[0-9a-f]{64}", signed) and re.fullmatch("[0-9a-f]{128}", value)
    if not is_hex or document.get("signer") != signer:
        raise files.damaged(where, f"it is not a signature by key {signer}")
    if signed != manifest_checksum:
        raise CacheError(f"{where} is the signature of another release, {documents.release_id(signed)}")
    return ReleaseSignature(signer, signed, bytes.fromhex(value))


class Found(NamedTuple):
    signatures: list[ReleaseSignature]
    #: What is wrong with each other file that is named for the release.
    faults: list[str]


def find(place: Place, manifest: bytes) -> Found:
    """The signatures that claim to be of a manifest. A file that cannot be read is an error, and not a fault."""
    checksum, found = files.checksum(manifest), Found([], [])
    for named in map(FILE.fullmatch, sorted(place.names_in(FOLDER))):
        if named and checksum.startswith(named[1]):
            name = f"{FOLDER}/{named[0]}"
            data = place.require(name)
            try:
                found.signatures.append(_parse(place.where(name), data, named[2], checksum))
            except files.DamagedError as damage:
                found.faults.append(damage.summary)
            except CacheError as error:
                found.faults.append(str(error))
    return found
