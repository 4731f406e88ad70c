"""Checks and times bundles on one device, within the budget.

The device is behind one process, an agent or the local worker, since the same kernel runs at
different speeds in two. One that fails is replaced, and what it held is loaded again when needed.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from iree_spv.bundle.model import Bundle
from iree_spv.dtypes import Array
from iree_spv.errors import DeviceError
from iree_spv.runtime.remote.agent import Agent
from iree_spv.runtime.remote.channel import PATIENCE, Fault
from iree_spv.tuning.budget import Budget, OutOfTime
from iree_spv.tuning.worker import LocalWorker

_SAMPLE_SECONDS = 0.002  # A shorter bundle is repeated on the device: one run is mostly jitter.
_MOST_LAUNCHES = 1024  # In one sample.
_IDLE_SECONDS, _WARMING_SECONDS = 0.1, 0.02  # A GPU lowers its clocks when it has no work.
TICK = 1e-9  # The least time reported, so that ratios exist.
_PAUSES = (0, 0.5, 2)  # Seconds before each try to start a worker again.


class Lost(DeviceError):
    """The device cannot be reached any more."""


@dataclass(eq=False)
class Subject:
    """A bundle to check or time."""

    bundle: Bundle
    inputs: list[Array]
    patience: float = PATIENCE  # The seconds that it may take to load, or to run.
    repeats: int = 1  # In a sample: a power of two, so that rivals seldom differ in it.


class Bench:
    """No request begins after the budget's deadline, and none lasts beyond its cutoff."""

    def __init__(self, start: Callable[[], Agent | LocalWorker], budget: Budget) -> None:
        self.budget, self._start, self._worker = budget, start, start()
        self.info, self._last_timed = self._worker.info, 0.0
        self._held: dict[Subject, float | None] = {}  # What `load` gave; None until then.
        if not self._worker.timestamp_bits:
            raise DeviceError(f"{self.info.name} has no timestamps to tune by; choose another")

    def begin(self, subject: Subject) -> None:
        """Starts to load it beside others. Nothing may be timed until each has had its `load`."""
        with contextlib.suppress(Fault):  # One that began earlier may be to blame.
            self._begin(subject)

    def load(self, subject: Subject) -> float:
        """The seconds to compile its kernels and launch each once, if none were known."""
        self.ask(subject, None)
        return self._held[subject] or 0.0

    def _holds(self, subject: Subject) -> bool:
        return subject in self._held and not self._worker.channel.is_stopped

    def ask(self, subject: Subject, method: str | None, *arguments: Any) -> Any:
        """Loads it, and calls the worker's method on it.

        After a fault that may be the link's or another subject's, it gets one more try, alone.
        """
        has_company = any(it is None and other is not subject for other, it in self._held.items())
        try:
            return self._ask(subject, method, *arguments)
        except Fault as fault:
            if not (fault.verdict == "crashed" or (fault.verdict == "hung" and has_company)):
                raise
        return self._ask(subject, method, *arguments)

    def time(self, subject: Subject) -> float:
        """Seconds of one run by device timestamps, with none between its dispatches."""
        start, most = time.monotonic(), _MOST_LAUNCHES // max(len(subject.bundle.dispatches), 1)
        warm = start + _WARMING_SECONDS * (start - self._last_timed > _IDLE_SECONDS)
        while True:
            seconds: float = self.ask(subject, "time", repeats := subject.repeats)
            self._last_timed = time.monotonic()
            if seconds * repeats < _SAMPLE_SECONDS and 2 * repeats <= most:
                subject.repeats = 2 * repeats
            elif self._last_timed >= warm:
                return max(seconds, TICK)

    def evict(self, *subjects: Subject, for_good: bool = False) -> None:
        """Their next runs get new memory. Where a buffer lies can be worth several percent."""
        for it in filter(self._holds, subjects):
            with contextlib.suppress(Fault):
                getattr(self._worker, "drop" if for_good else "evict")(id(it))
            if for_good:
                del self._held[it]

    def close(self) -> None:
        self._worker.channel.stop()

    def _begin(self, subject: Subject) -> None:
        if not self._holds(subject):
            self._call(subject, "begin", subject.bundle, subject.inputs)
            self._held[subject] = None

    def _ask(self, subject: Subject, method: str | None, *arguments: Any) -> Any:
        self._begin(subject)
        if self._held[subject] is None:
            seconds = min(subject.patience, self.budget.left)
            self._held[subject] = self._call(subject, "finish", seconds)
        if self._held[subject] is None:
            self.budget.check()  # The worker lives on: the program's pipelines are still needed.
            self.close()
            raise Fault("hung", f"not loaded in {subject.patience:.0f} s")
        return method and self._call(subject, method, *arguments)

    def _call(self, subject: Subject, method: str, *arguments: Any) -> Any:
        self.budget.check()
        if self._worker.channel.is_stopped:
            self._restart()
        channel = self._worker.channel
        channel.patience, channel.cutoff = subject.patience + 1, self.budget.cutoff
        try:
            return getattr(self._worker, method)(id(subject), *arguments)
        except Fault:
            if time.monotonic() >= self.budget.cutoff:
                raise OutOfTime from None
            raise

    def _restart(self) -> None:
        self._held.clear()
        for pause in _PAUSES:
            time.sleep(pause)
            self.budget.check()
            try:
                self._worker = self._start()
                if self._worker.info == self.info:
                    return
                raise DeviceError(f"{self._worker.info.name} is in its place")
            except DeviceError as error:
                cause = str(error)
        raise Lost(f"{self.info.name} is lost: {cause}; the entries that were confirmed are kept")
