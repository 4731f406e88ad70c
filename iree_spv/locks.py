"""Locks that a forked child finds free, although a thread of its parent may have held them."""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401  (See `hold_during_forks`.)
import os
import threading
from collections.abc import Callable


def hold_during_forks(lock: threading.RLock) -> None:
    """Makes a fork wait until no other thread holds the lock.

    A fork also takes the locks of `logging` and of thread pools, which the holder may need before
    it can let go. It takes the latest registered first, so those modules are imported before this.
    """
    _at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def free_after_forks(lock: threading.Lock) -> None:
    """For a lock that the forking thread never holds, around state that is always whole."""
    _at_fork(after_in_child=lambda: lock.release() if lock.locked() else None)


def _at_fork(**hooks: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):  # Windows does not fork.
        os.register_at_fork(**hooks)


class ProcessLock:
    """Re-entrant. It suits state that is whole between any two statements of its holder."""

    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = {}

    def __enter__(self) -> None:
        self._by_process.setdefault(os.getpid(), threading.RLock()).acquire()

    def __exit__(self, *_: object) -> None:
        if lock := self._by_process.get(os.getpid()):  # None if the holder itself forked.
            lock.release()
