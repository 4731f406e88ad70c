"""Work in a forked process. The compiler is Python, so threads would take turns.

A fork needs no pickle of what the work starts from.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_PIPE_BYTES = 1 << 20  # The most that Linux grants by default.
_MAX_SPARE = 3  # More would wait for the one process that gives them work.


def can_fork() -> bool:
    """Only Linux forks safely, and a daemon may have no children."""
    return sys.platform == "linux" and not multiprocessing.current_process().daemon


def spare_cores() -> int:
    """How many forks may help with work that could also be done without them.

    None beside other threads, whose locks a fork would inherit, nor in a worker among others.
    """
    if not can_fork() or threading.active_count() > 1 or multiprocessing.parent_process():
        return 0
    return min(len(os.sched_getaffinity(0)) - 1, _MAX_SPARE)


def idle_cores() -> int:
    """The spare ones for which this process has no child yet."""
    return spare_cores() - len(multiprocessing.active_children())


class Fork:
    """Sends each item of `work()` through `pipe`, which ends when the process does."""

    def __init__(self, work: Callable[[], Iterable[Any]], others: Iterable[Fork]) -> None:
        import fcntl

        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe(duplex=False)
        with contextlib.suppress(OSError):  # So it seldom waits for a parent that is busy.
            fcntl.fcntl(theirs.fileno(), fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        job = (work, theirs, [self.pipe, *(it.pipe for it in others)])
        self._process = context.Process(target=_send, args=job)
        with theirs, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self._process.start()  # It uses no thread of this process, such as a driver's.

    def end(self) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()


class Ahead(Generic[_Item, _Result]):
    """Results that forks work out before they are needed. Nobody waits for one.

    Whoever finds none calls the function itself, and so meets any fault that a fork met.
    """

    def __init__(self) -> None:
        self._forks: dict[Fork, Sequence[_Item]] = {}
        self._results: dict[_Item, _Result] = {}

    def __bool__(self) -> bool:
        return bool(self._forks)

    def start(
        self, function: Callable[[_Item], _Result], items: Sequence[_Item], forks: int
    ) -> None:
        def work(own: Sequence[_Item]) -> Iterator[tuple[int, _Result]]:
            for number, item in enumerate(own):
                with contextlib.suppress(Exception):
                    yield number, function(item)

        with contextlib.suppress(OSError):  # There is no memory or process to spare.
            for own in (items[k::forks] for k in range(min(forks, len(items)))):
                self._forks[Fork(partial(work, own), self._forks)] = own

    def get(self, item: _Item) -> _Result | None:
        for fork, items in list(self._forks.items()):
            try:
                while fork.pipe.poll():
                    number, result = fork.pipe.recv()
                    self._results[items[number]] = result
            except (EOFError, OSError):
                del self._forks[fork]
                fork.end()
        return self._results.get(item)

    def end(self) -> None:
        """The results so far stay."""
        while self._forks:
            self._forks.popitem()[0].end()


def _send(
    work: Callable[[], Iterable[Any]], pipe: Connection, parents: Iterable[Connection]
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends it.
    for it in parents:  # Or sending would wait for ever if the parent dies.
        it.close()
    with contextlib.suppress(BrokenPipeError):
        for item in work():
            pipe.send(item)
