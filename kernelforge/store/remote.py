"""A cache that fsspec reaches, such as a folder in S3. It has a cache's layout, without the objects."""

import contextlib
import random
import re
import time
from collections.abc import Iterator
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

from kernelforge.errors import CacheError, printable
from kernelforge.store import documents, files
from kernelforge.store.documents import Generation
from kernelforge.store.release import Release

_SECRETS = re.compile(r"(?<=://)[^/@]*(?=@)|(?<=\?).*")
_MOST_CONFLICTS = 8


def pause(attempt: int) -> None:
    """Before another try: longer each time, and at random, so that rivals do not meet again."""
    time.sleep(random.uniform(0, min(0.05 * 2**attempt, 2)))


def _is_conflict(error: Exception) -> bool:
    """Whether a write lost to another. S3 and its imitations say so with status 409 or 412, in various words."""
    # s3fs raises an OSError, whose cause is botocore's error.
    response = getattr(error.__cause__, "response", None)
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
    return isinstance(error, FileExistsError) or status in (409, 412)


class Remote:
    """Names are relative to its root. Any failure of the transport is a CacheError."""

    def __init__(self, url: str) -> None:
        self._secrets = [secret for secret in _SECRETS.findall(url) if secret]
        self._url = printable(_SECRETS.sub("***", url).rstrip("/"))
        try:
            self._system, root = fsspec.url_to_fs(url)
        except Exception as error:
            is_s3 = isinstance(error, ImportError) and url.startswith(("s3:", "s3a:"))
            advice = "; install it with `pip install 'kernelforge-aot[s3]'`" if is_s3 else ""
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
            # Others write here too. The keyword that turns this cache off is one that some back ends choke on.
            self._system.invalidate_cache()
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
        """What a folder holds. Only one that does not exist is taken for empty."""
        # fsspec's `find` and `walk` would take any folder that they cannot list for an empty one.
        with self._doing("list", folder) as path, contextlib.suppress(FileNotFoundError):
            listed = {str(found).rstrip("/") for found in self._system.ls(path, detail=False)}
            # An object store may list a folder's own marker.
            return sorted(found.rpartition("/")[2] for found in listed - {path})
        return []

    def write(self, name: str, data: bytes, *, exclusive: bool = False) -> bool:
        """False means that an exclusive write found the file there."""
        for attempt in range(1, _MOST_CONFLICTS + 1):
            with self._doing("write", name) as path:
                try:
                    return self._put(path, data, exclusive)
                except Exception as error:
                    if not _is_conflict(error):
                        raise
                    # The rival's write may have failed too, or may not show yet.
                    if exclusive and self.read(name) is not None:
                        break
                    if attempt == _MOST_CONFLICTS:
                        raise
            pause(attempt)
        return False

    def _put(self, path: str, data: bytes, exclusive: bool) -> bool:
        system, folder = self._system, path.rpartition("/")[0]
        if isinstance(system, LocalFileSystem):
            if exclusive:
                return files.create(Path(path), data)
            files.write(Path(path), data)
            return True
        if "s3" not in system.protocol:
            # Object stores have no folders, and there this would try to make the bucket.
            system.makedirs(folder, exist_ok=True)
        if "sftp" in system.protocol:
            return self._put_by_renaming(path, data, exclusive)
        system.pipe_file(path, data, mode="create" if exclusive else "overwrite")
        return True

    def _put_by_renaming(self, path: str, data: bytes, exclusive: bool) -> bool:
        """SFTP writes in place, so a broken connection would leave half a file under the name."""
        staged = f"{path.rpartition('/')[0]}/{files.unique_name(files.STAGING_PREFIX)}"
        try:
            self._system.pipe_file(staged, data)
            if exclusive and self._system.exists(path):
                return False
            self._system.mv(staged, path)
            return True
        finally:
            with contextlib.suppress(Exception):
                self._system.rm_file(staged)

    def require(self, name: str) -> bytes:
        if (data := self.read(name)) is None:
            raise files.damaged(self.where(name), "the file is missing")
        return data

    def check_format(self) -> int:
        """Returns the format that it states."""
        return documents.read_format(self.where(documents.FORMAT_FILE), self.require(documents.FORMAT_FILE))

    def prepare(self, coming: Release) -> None:
        """Make it ready to take a release."""
        stated = None
        with contextlib.suppress(files.DamagedError):
            stated = self.check_format()
        if coming.format != stated:
            wanted = documents.folder_format(self._generations(), self.generation, coming)
            if wanted != stated:
                self.write(documents.FORMAT_FILE, documents.format_document(wanted))

    def _generations(self) -> list[int]:
        return documents.generation_numbers(self.names_in("generations"))

    def highest(self) -> int:
        numbers = self._generations()
        # Some back ends, such as FTP and HTTP, answer a listing that was refused as they do for an absent folder.
        if not numbers and self.read(documents.generation_file(1)) is not None:
            # A first push may have just ended.
            numbers = self._generations()
            if not numbers:
                raise self.unlisted(1)
        return max(numbers, default=0)

    def unlisted(self, number: int) -> CacheError:
        name = documents.generation_file(number)
        return CacheError(f"cannot list {self.where('generations')}: the listing lacks {name}, which exists")

    def generation(self, number: int) -> Generation:
        name = documents.generation_file(number)
        return Generation.from_bytes(self.where(name), self.require(name))
