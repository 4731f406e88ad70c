"""Load bundles into the worker process, and check and time them there, within the budget.

There is one worker, since the same kernel runs at different speeds in two processes. It compiles
several bundles side by side; callers time only once every load has ended. A worker that fails is
replaced, and what it held is loaded again when next needed.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from iree_spv.dtypes import Array
from iree_spv.runtime import Device, drivers
from iree_spv.tuning.budget import Budget, OutOfTime
from iree_spv.tuning.comparison import Timer
from iree_spv.tuning.protocol import Loaded, Request
from iree_spv.tuning.values import Slack

COMMAND = (sys.executable, "-P", "-m", "iree_spv.tuning.worker")
# Compile times are then those of a first run, and losers do not fill the drivers' caches on disk.
_NO_SHADER_CACHES = {"MESA_SHADER_CACHE_DISABLE": "true", "__GL_SHADER_DISK_CACHE": "0"}


class Fault(Exception):
    """A bundle crashed the worker, hung, or was refused by the device or by the tuner."""

    def __init__(self, verdict: str, detail: str) -> None:
        super().__init__(detail)
        self.verdict = verdict


class _Worker:
    def __init__(self, device: Device) -> None:
        files, selector = drivers.origin(device.physical)
        paths = [str(Path(__file__).parents[2]), *filter(None, sys.path)]
        settings = drivers.environment(files) | {"PYTHONPATH": os.pathsep.join(paths)}
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (It lives as long as the process.)
        self.process = subprocess.Popen(
            [*COMMAND, selector, device.name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env=os.environ | settings | _NO_SHADER_CACHES,
            start_new_session=True,  # Ctrl-C is for the tuner, and must not look like a crash.
        )
        self.held: dict[int, Loaded | None] = {}  # None while it is loading.
        self.has_answered = False

    def call(self, request: tuple[Any, ...], patience: float) -> Any:
        process, end = self.process, time.monotonic() + patience
        assert process.stdin and process.stdout
        alarm = threading.Timer(min(patience, threading.TIMEOUT_MAX), process.kill)
        alarm.start()
        try:
            pickle.dump(request, process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            outcome, reply = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            last_words = self.stop()
            if time.monotonic() >= end:
                raise Fault("hung", f"no answer in {patience:.0f} s") from None
            raise Fault("crashed", f"exit status {process.returncode} {last_words}") from None
        finally:
            alarm.cancel()
        self.has_answered = True
        if outcome == "lost":
            self.stop()
        if outcome != "done":
            raise Fault("refused", reply)
        return reply

    @property
    def is_stopped(self) -> bool:
        return self.log.closed

    def stop(self) -> str:
        """End the process, and give the last line that it printed."""
        if self.is_stopped:
            return ""
        self.held.clear()
        self.process.kill()
        with contextlib.suppress(OSError), self.process:  # Closes the pipes, and waits.
            pass
        with self.log:
            self.log.seek(0)
            return "".join(self.log.read().decode(errors="replace").strip().splitlines()[-1:])


@dataclass(eq=False)
class Subject:
    """A bundle on the bench. The worker lets go of it when the tuner does."""

    request: Request
    patience: float  # The seconds that it may take to load, or to run.
    key: int = field(default_factory=itertools.count().__next__)


class Bench:
    """No request begins after the budget's deadline, and none lasts beyond its cutoff."""

    def __init__(self, device: Device, budget: Budget) -> None:
        self._device, self._budget = device, budget
        self._worker = _Worker(device)  # It starts up while the program is planned.
        self._dropped: list[int] = []

    def begin(self, subject: Subject) -> None:
        """Start to load it, unless that has been done. `load` tells how it went."""
        with contextlib.suppress(Fault):  # One that began earlier may be to blame.
            self._begin(subject)

    def load(self, subject: Subject) -> Loaded:
        held = self._worker.held
        has_company = any(it is None and key != subject.key for key, it in held.items())
        try:
            return self._load(subject)
        except Fault:
            if not (has_company and self._worker.is_stopped):
                raise
        return self._load(subject)  # Alone, so that a fault is its own.

    def holds(self, subject: Subject) -> bool:
        return subject.key in self._worker.held

    def time(self, subject: Subject) -> float:
        """Seconds of one run by device timestamps, with none between its dispatches."""
        return float(self._ask(subject, "time"))

    def timer(self, subject: Subject) -> Timer:
        return partial(self.time, subject)

    def profile(self, subject: Subject) -> list[float]:
        return list(self._ask(subject, "profile"))

    def results(self, subject: Subject) -> list[Array]:
        """Of a run on poisoned outputs."""
        return list(self._ask(subject, "results"))

    def has_nan(self, subject: Subject) -> bool:
        return bool(self._ask(subject, "has_nan"))

    def mismatch(self, subject: Subject, reference: Subject, slack: Slack) -> str:
        """How its results depart from those of the reference, if they do."""
        self.load(reference)
        return str(self._ask(subject, "mismatch", reference.key, slack) or "")

    def move(self, *subjects: Subject) -> None:
        """Give them new memory. Where a buffer lies can be worth several percent."""
        for subject in subjects:
            self._ask(subject, "evict")

    def close(self) -> None:
        self._worker.stop()

    def _begin(self, subject: Subject) -> None:
        if not self.holds(subject):
            self._call(subject, "begin", subject.request)
            self._worker.held[subject.key] = None
            weakref.finalize(subject, self._dropped.append, subject.key)

    def _load(self, subject: Subject) -> Loaded:
        self._begin(subject)
        if known := self._worker.held[subject.key]:
            return known
        seconds = min(subject.patience, self._budget.left)
        loaded: Loaded | None = self._call(subject, "finish", seconds, extra=seconds)
        if loaded is None:
            self._budget.check()  # The worker lives on: the program's pipelines are still needed.
            self._worker.stop()
            raise Fault("hung", f"not loaded in {subject.patience:.0f} s")
        self._worker.held[subject.key] = loaded
        return loaded

    def _ask(self, subject: Subject, method: str, *arguments: Any) -> Any:
        self.load(subject)
        return self._call(subject, method, *arguments)

    def _call(self, subject: Subject, method: str, *arguments: Any, extra: float = 0.0) -> Any:
        self._budget.check()
        if self._worker.is_stopped:
            self._worker = _Worker(self._device)
        worker, cutoff = self._worker, self._budget.cutoff
        dropped = [self._dropped.pop() for _ in range(len(self._dropped))]
        for key in dropped:
            worker.held.pop(key, None)
        left = cutoff - time.monotonic()
        patience = min(subject.patience + extra, left) if worker.has_answered else left
        try:
            return worker.call((dropped, method, subject.key, *arguments), patience)
        except Fault:
            if time.monotonic() >= cutoff:
                raise OutOfTime from None
            raise
