"""A cache that fsspec reaches, such as a folder in S3. It has a cache's layout, without the objects."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

from kernelforge.errors import CacheError, printable
from kernelforge.store import documents, files
from kernelforge.store.documents import Generation

_SECRETS = re.compile(r"(?<=://)[^/@]*(?=@)|(?<=\?).*")


class Remote:
    """Names are relative to its root. Any failure of the transport is a CacheError."""

    def __init__(self, url: str) -> None:
        self._secrets = [secret for secret in _SECRETS.findall(url) if secret]
        self._url = printable(_SECRETS.sub("***", url).rstrip("/"))
        try:
            self._system, root = fsspec.url_to_fs(url, use_listings_cache=False)
        except Exception as error:
            is_s3 = isinstance(error, ImportError) and url.startswith(("s3:", "s3a:"))
            advice = "; install it with `pip install 'kernelforge-aot[s3]'`" * is_s3
            raise CacheError(f"cannot open {self}: {self._cause(error)}{advice}") from None
        self._root = root.rstrip("/")

    def __str__(self) -> str:
        return self._url

    def where(self, name: str) -> str:
        return f"{self}/{printable(name)}"

    def _cause(self, error: Exception) -> str:
        cause = str(error) or type(error).__name__
        for secret in self._secrets:
            cause = cause.replace(secret, "***")
        return printable(cause)

    @contextlib.contextmanager
    def _doing(self, verb: str, name: str) -> Iterator[str]:
        try:
            yield f"{self._root}/{name}"
        except CacheError:
            raise
        # Each of fsspec's back ends has exceptions of its own.
        except Exception as error:
            raise CacheError(f"cannot {verb} {self.where(name)}: {self._cause(error)}") from None

    def read(self, name: str) -> bytes | None:
        with self._doing("read", name) as path, contextlib.suppress(FileNotFoundError):
            return bytes(self._system.cat_file(path))
        return None

    def names_in(self, folder: str) -> list[str]:
        """The files below a folder, at any depth, relative to it."""
        with self._doing("list", folder) as path, contextlib.suppress(FileNotFoundError):
            return sorted(str(found).removeprefix(f"{path}/") for found in self._system.find(path))
        return []

    def write(self, name: str, data: bytes, *, exclusive: bool = False) -> bool:
        """False means that an exclusive write found the file there."""
        with self._doing("write", name) as path, contextlib.suppress(FileExistsError):
            if not isinstance(self._system, LocalFileSystem):
                if "s3" not in self._system.protocol:
                    # Object stores have no folders, and there this would try to make the bucket.
                    self._system.makedirs(path.rpartition("/")[0], exist_ok=True)
                self._system.pipe_file(path, data, mode="create" if exclusive else "overwrite")
            elif exclusive:
                return files.create(Path(path), data)
            else:
                files.write(Path(path), data)
            return True
        return False

    def require(self, name: str) -> bytes:
        if (data := self.read(name)) is None:
            raise files.damaged(self.where(name), "the file is missing")
        return data

    def check_format(self) -> None:
        where = self.where(documents.FORMAT_FILE)
        documents.check_format(where, files.decode(where, self.require(documents.FORMAT_FILE)))

    def highest(self) -> int:
        return max(documents.generation_numbers(self.names_in("generations")), default=0)

    def generation(self, number: int) -> Generation:
        name = documents.generation_file(number)
        return Generation.from_bytes(self.where(name), self.require(name))
