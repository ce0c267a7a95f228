"""Locks that a forked child never inherits from a thread that it does not have."""

import os
import threading


def fork_safe_lock() -> threading.Lock:
    """A fork waits for it. The hooks last as long as the process, so make it once, and take no other inside it."""
    lock = threading.Lock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
