"""The time that one run of the tuner may take, from before the source is read."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

from iree_spv.api import COMPILER_LOCK
from iree_spv.runtime.remote.channel import within

T = TypeVar("T")

_GRACE = 1.08  # Work in hand when the budget ends may finish within this many times the budget.


class OutOfTime(Exception):
    """The deadline passed; no candidate is to blame."""


class Budget:
    """Its moments are those of `time.monotonic`."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.began = seconds, time.monotonic()
        self.end, self.cutoff = self.began + seconds, self.began + seconds * _GRACE
        self.deadline = self.end  # Of the present phase: no work begins after it.

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.began

    @property
    def left(self) -> float:
        return self.deadline - time.monotonic()

    def check(self) -> None:
        if self.left <= 0:
            raise OutOfTime

    def compile(self, work: Callable[[], T]) -> T:
        """The result of a stage of the compiler, which on a deep model may outlast the budget."""

        def run() -> T:
            with COMPILER_LOCK:
                self.check()
                return work()

        if not (future := within(self.left, run)).done():
            raise OutOfTime
        return future.result()
