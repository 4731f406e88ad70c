"""Runs a function on several items at once, in forked processes."""

from __future__ import annotations

import os
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from iree_spv.errors import Error, LimitError
from iree_spv.forks import Fork, can_fork

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def each_result(
    function: Callable[[_Item], _Result], items: Sequence[_Item], in_turn: bool
) -> Iterator[_Result]:
    """As `map`, with the same errors, and each warning once."""
    if in_turn or not can_fork():
        yield from map(function, items)
        return
    waiting, running = deque(items), deque[Fork]()
    said: set[str] = set()
    try:
        while waiting or running:
            # Twice the cores, or one would be idle for much of the last round.
            while waiting and len(running) < 2 * len(os.sched_getaffinity(0)):
                running.append(Fork(partial(_outcome, function, waiting.popleft()), running))
            try:
                result, error, raised = running[0].pipe.recv()
            except (EOFError, OSError):
                raise LimitError(
                    "a compiling process was ended, perhaps for lack of memory: "
                    "free some, or name fewer targets"
                ) from None
            running.popleft().end()
            for message in raised:
                if str(message) not in said:
                    said.add(str(message))
                    warnings.warn(message, stacklevel=1)
            if error:
                raise error
            yield result
    finally:
        for it in running:
            it.end()


def _outcome(function: Callable[[Any], Any], item: Any) -> Iterator[tuple[Any, ...]]:
    result = error = None
    with warnings.catch_warnings(record=True, action="always") as raised:
        try:
            result = function(item)
        except Exception as fault:
            error = fault
            if not isinstance(fault, Error):
                fault.add_note(traceback.format_exc())
    yield result, error, [it.message for it in raised]
