"""A lock that a forked child finds free, although a thread of its parent may have held it."""

from __future__ import annotations

import os
import threading


class ProcessLock:
    """Re-entrant. It suits state that is whole between any two statements of its holder."""

    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = {}

    def __enter__(self) -> None:
        self._by_process.setdefault(os.getpid(), threading.RLock()).acquire()

    def __exit__(self, *_: object) -> None:
        if lock := self._by_process.get(os.getpid()):  # None if the holder itself forked.
            lock.release()
