"""What a loaded release remembers of its misses: a count for each key, which ones it has warned of, and the log."""

import logging
import warnings
from collections.abc import Callable, Hashable
from pathlib import Path

from kernelforge.errors import FallbackWarning, MissLogWarning, printable
from kernelforge.runtime.locks import fork_safe_lock
from kernelforge.runtime.misses.log import MissedKey, MissLog

#: Past this many keys, the size that grows with the load is rounded up. Past twice as many, new keys are not counted.
EXACT_KEYS = 10_000
_USERS_FRAME = 5
_lock = fork_safe_lock()


class Misses:
    def __init__(self, *, fallback: bool = False, log: Path | None = None) -> None:
        self.fallback = fallback
        self._log = MissLog(log) if log else None
        self._counts: dict[MissedKey, int] = {}
        self._warned: set[Hashable] = set()

    def counts(self) -> dict[MissedKey, int]:
        with _lock:
            return dict(self._counts)

    def record(self, missed: MissedKey, ranged: str | None) -> MissedKey | None:
        """Count and log a miss. Returns the key that it was counted under, if there was room for one."""
        problem = None
        with _lock:
            counts = self._counts
            counted = missed if missed in counts or len(counts) < EXACT_KEYS else missed.rounded_up(ranged)
            if has_room := counted in counts or len(counts) < 2 * EXACT_KEYS:
                counts[counted] = counts.get(counted, 0) + 1
            try:
                if self._log:
                    self._log.add(missed, ranged)
            except OSError as error:
                problem = error.strerror
        if problem and self._log:
            text = f"cannot write the miss log {printable(str(self._log.path))}: {problem}"
            try:
                self._warn_once(problem, lambda: MissLogWarning(text))
            except MissLogWarning:
                # The filters make warnings errors, and the log must not fail a call.
                self._warned.add(problem)
                logging.getLogger("kernelforge").warning("%s", text)
        return counted if has_room else None

    def warn_of_fallback(self, counted: MissedKey | None, text: Callable[[], str]) -> None:
        last = "" if counted else f"; over {2 * EXACT_KEYS:,} keys have missed, so this is the last warning"
        self._warn_once(counted, lambda: FallbackWarning(text() + last))

    def warn_of_refusal(self, subject: Hashable, text: str) -> None:
        """A kernel was built for a call, but did not take it."""
        self._warn_once(subject, lambda: FallbackWarning(text))

    def _warn_once(self, subject: Hashable, warning: Callable[[], Warning]) -> None:
        with _lock:
            if subject in self._warned:
                return
            self._warned.add(subject)
        try:
            warnings.warn(warning(), stacklevel=_USERS_FRAME)
        except Warning:
            # Where it is an error, the next call must fail too, and not fall back in silence.
            self._warned.discard(subject)
            raise
