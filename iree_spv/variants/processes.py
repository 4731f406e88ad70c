"""Runs a function on several items at once, in forked processes.

The compiler is Python, so threads would take turns. A fork needs no pickle of the graph.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import sys
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from iree_spv.errors import Error, LimitError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def each_result(
    function: Callable[[_Item], _Result], items: Sequence[_Item], in_turn: bool
) -> Iterator[_Result]:
    """As `map`, with the same errors, and each warning once. Only Linux forks safely."""
    if sys.platform != "linux" or in_turn or multiprocessing.current_process().daemon:
        yield from map(function, items)
        return
    context, waiting = multiprocessing.get_context("fork"), deque(items)
    running: deque[tuple[BaseProcess, Connection]] = deque()
    said: set[str] = set()
    try:
        while waiting or running:
            # Twice the cores, or one would be idle for much of the last round.
            while waiting and len(running) < 2 * len(os.sched_getaffinity(0)):
                ours, theirs = context.Pipe(duplex=False)
                job = (function, waiting.popleft(), theirs, [ours, *(it for _, it in running)])
                process = context.Process(target=_work, args=job)
                with theirs, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                    process.start()  # It uses no thread of this process, such as a driver's.
                running.append((process, ours))
            try:
                result, error, raised = running[0][1].recv()
            except (EOFError, OSError):
                raise LimitError(
                    "a compiling process was ended, perhaps for lack of memory: "
                    "free some, or name fewer targets"
                ) from None
            _end(*running.popleft())
            for message in raised:
                if str(message) not in said:
                    said.add(str(message))
                    warnings.warn(message, stacklevel=1)
            if error:
                raise error
            yield result
    finally:
        for it in running:
            _end(*it)


def _end(process: BaseProcess, pipe: Connection) -> None:
    process.kill()
    process.join()
    pipe.close()


def _work(
    function: Callable[[Any], Any], item: Any, pipe: Connection, parents: Sequence[Connection]
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends it.
    for it in parents:  # Or sending would wait for ever if the parent dies.
        it.close()
    result = error = None
    with warnings.catch_warnings(record=True, action="always") as raised:
        try:
            result = function(item)
        except Exception as fault:
            error = fault
            if not isinstance(fault, Error):
                fault.add_note(traceback.format_exc())
    with contextlib.suppress(BrokenPipeError):
        pipe.send((result, error, [it.message for it in raised]))
