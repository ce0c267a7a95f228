"""The errors and warnings of kernelforge, and the wording that they share."""

from collections.abc import Iterable


class KernelForgeError(Exception):
    """Base of every error that kernelforge raises on purpose."""


class KernelMissError(KernelForgeError):
    """A valid call that no kernel was built for."""


class ArgumentError(KernelForgeError):
    """An invalid call."""


class CacheError(KernelForgeError):
    """A cache that is missing, damaged, of a newer format, or built for another device or driver."""


class SpecError(KernelForgeError):
    """A spec that cannot be read, or asks for something that does not exist."""


class BuildError(KernelForgeError):
    """A missing tool, or a kernel that did not compile or that no config computes correctly."""


class KernelError(BuildError):
    """A step of a build that failed because of the kernels in it, and not because of the machine."""

    def __init__(self, doing: str, reason: str) -> None:
        super().__init__(doing, reason)
        self.doing, self.reason = doing, reason

    def __str__(self) -> str:
        return f"cannot {self.doing}: {self.reason}"


class OutOfHostMemoryError(BuildError):
    """A compiler ran out of memory, or was killed as if it had."""


class LaunchError(KernelForgeError):
    """The CUDA driver refused to load or launch a kernel."""


class FallbackWarning(UserWarning):
    """With `on_miss="fallback"`: torch served a key that no kernel was built for, or there is no cache at all."""


class MissLogWarning(UserWarning):
    """The miss log is full or cannot be written."""


class PoolCopyWarning(UserWarning):
    """A compiled graph copies a pool, since nothing else gives it the right values."""


def unknown_name(owner: str, kind: str, name: str, known: Iterable[str]) -> str:
    """Say that `owner` has no `kind` called `name`, with the nearest valid name and all the others."""
    import difflib

    names = list(known)
    nearest = difflib.get_close_matches(name.lower()[:100], names, n=1, cutoff=0.4)
    hint = f' (did you mean "{nearest[0]}"?)' if nearest else ""
    return f"{owner} has no {kind} {quote(name)}{hint}; it has {', '.join(names) or 'none'}"


def describe_error(error: BaseException, package: str) -> str:
    """The error, after the last line of a package's code that led to it. A `jit` entry's package is ""."""
    import traceback

    marker = f"/{package.replace('.', '/')}/"
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError):
        places.append((error.filename or "", error.lineno))
    where = [f"{filename.rpartition(marker)[2]}:{line}: " for filename, line in places if marker in filename]
    text = error.msg if isinstance(error, SyntaxError) else str(error).strip()
    if package:
        text = text.replace(package, "the plugin")
    return f"{''.join(where[-1:])}{type(error).__name__}: {text}"


def quote(text: str) -> str:
    """Quote a user's text for a message: short, and with control characters spelled out."""
    shown = text if len(text) <= 80 else text[:77] + "..."
    return '"' + printable(shown) + '"'


def printable(text: str) -> str:
    """Spell out the characters that a terminal would hide or act on."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
