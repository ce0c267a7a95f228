"""Ed25519 keys in PEM files. Only this module imports `cryptography`, and it is imported only when a key is given.

No message here holds any of a key's text.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kernelforge.errors import CacheError, printable
from kernelforge.store import files, release_signatures
from kernelforge.store.release_signatures import ReleaseSignature

try:
    from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
except ImportError as error:
    raise CacheError(f"keys need `pip install 'kernelforge-aot[signing]'`: {error}") from None

_MOST_BYTES = 1 << 16
#: How a key starts: as PEM, as the line inside a private one's PEM, and as PEM in base64, which CI secrets often are.
_KEY_TEXT = re.compile("-----BEGIN|MC4CAQAwBQYDK2Vw|LS0tLS1CRUdJT")
_PEM = serialization.Encoding.PEM
_PUBLIC = serialization.PublicFormat.SubjectPublicKeyInfo


def _id_of(key: Ed25519PublicKey) -> str:
    return files.checksum(key.public_bytes(serialization.Encoding.DER, _PUBLIC))[:16]


class PublicKey(NamedTuple):
    id: str
    #: The file that it is from.
    path: str
    key: Ed25519PublicKey

    def __str__(self) -> str:
        return f"key {self.id} ({printable(self.path)})"

    def has_made(self, signature: ReleaseSignature) -> bool:
        try:
            self.key.verify(signature.value, release_signatures.message(signature.manifest_checksum))
        except InvalidSignature:
            return False
        return True


class PrivateKey(NamedTuple):
    key: Ed25519PrivateKey

    def sign(self, manifest: bytes) -> ReleaseSignature:
        checksum = files.checksum(manifest)
        value = self.key.sign(release_signatures.message(checksum))
        return ReleaseSignature(_id_of(self.key.public_key()), checksum, value)


def _refusal(path: str, why: str) -> CacheError:
    return CacheError(f"the key file {printable(path)} {why}")


def _blocks(path: str) -> list[bytes]:
    """Each PEM block of a file. A loader that is given several reads only the first."""
    if _KEY_TEXT.search(path):
        raise CacheError("a key's own text was given in place of the path of its file")
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise _refusal(path, f"cannot be read: {error.strerror}") from None
    if len(data) > _MOST_BYTES:
        raise _refusal(path, f"has more than {_MOST_BYTES >> 10} KiB")
    if not (blocks := [b"-----BEGIN" + rest for rest in data.split(b"-----BEGIN")[1:]]):
        raise _refusal(
            path, "holds no key: it must be PEM, saved as ASCII or UTF-8, with a line that starts -----BEGIN"
        )
    return blocks


@contextlib.contextmanager
def _parsing(path: str, label: str) -> Iterator[None]:
    """The library's own messages may quote the file."""
    try:
        yield
    except TypeError:
        raise _refusal(path, "is encrypted; give `--sign <(openssl pkey -in FILE)` to decrypt it") from None
    except (ValueError, UnsupportedAlgorithm):
        raise _refusal(path, f"is damaged, or is not of the form -----BEGIN {label}-----") from None


def _not_ed25519(path: str) -> CacheError:
    advice = "`kernelforge keygen` makes one, and so does `openssl genpkey -algorithm ed25519`"
    return _refusal(path, f"is not an Ed25519 key; {advice}")


def read_public(path: str) -> list[PublicKey]:
    """A file may hold several."""
    keys = []
    for block in _blocks(path):
        if b"PRIVATE KEY-----" in block:
            raise _refusal(path, "holds a private key, which only a signer should have; trust its public key")
        with _parsing(path, "PUBLIC KEY"):
            key = serialization.load_pem_public_key(block)
        if not isinstance(key, Ed25519PublicKey):
            raise _not_ed25519(path)
        keys.append(PublicKey(_id_of(key), path, key))
    return keys


def read_private(path: str) -> PrivateKey:
    if len(blocks := [block for block in _blocks(path) if b"PRIVATE KEY-----" in block]) != 1:
        raise _refusal(path, f"holds {len(blocks) or 'no'} private keys, and signing takes one")
    with _parsing(path, "PRIVATE KEY"):
        key = serialization.load_pem_private_key(blocks[0], password=None)
    if not isinstance(key, Ed25519PrivateKey):
        raise _not_ed25519(path)
    return PrivateKey(key)


def generate(private: Path, public: Path) -> str:
    """Write a new pair, both files or neither. Returns the key's id."""
    key = Ed25519PrivateKey.generate()
    secret = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    pair = (public, 0o644, key.public_key().public_bytes(_PEM, _PUBLIC)), (private, 0o600, secret)
    with contextlib.ExitStack() as undo:
        for path, mode, text in pair:
            try:
                with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                    undo.callback(path.unlink)
                    if path == private and os.fstat(file.fileno()).st_mode & 0o077:
                        raise _refusal(str(path), "would be open to others, since its volume keeps no permissions")
                    file.write(text)
            except FileExistsError:
                raise _refusal(str(path), "exists, and keygen overwrites nothing") from None
            except OSError as error:
                raise _refusal(str(path), f"cannot be written: {error.strerror}") from None
        undo.pop_all()
    return _id_of(key.public_key())
