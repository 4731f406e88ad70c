"""Load bundles into worker processes and time them there, within a deadline.

A driver compiles on one core, so the workers load side by side; callers time only once every load
has ended. A worker that fails is replaced, and what it held is loaded again when next needed.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from iree_spv.bundle.model import Bundle
from iree_spv.dtypes import Array
from iree_spv.runtime import Device, drivers

COMMAND = (sys.executable, "-P", "-m", "iree_spv.tuning.worker")
WORKERS = 2
# The results of a first run on poisoned outputs, and the seconds until they were there.
Loaded: TypeAlias = tuple[list[Array], float]


class OutOfTime(Exception):
    """The deadline passed; no candidate is to blame."""


class Fault(Exception):
    """A bundle crashed its worker, hung, or was refused by the device."""

    def __init__(self, verdict: str, detail: str) -> None:
        super().__init__(detail)
        self.verdict = verdict


class _Worker:
    def __init__(self, arguments: list[str], environment: dict[str, str]) -> None:
        self.arguments, self.environment = arguments, environment
        self.process: subprocess.Popen[bytes] | None = None
        self.held: set[int] = set()

    def call(self, request: tuple[Any, ...], patience: float) -> Any:
        if self.process is None:
            self.log = tempfile.TemporaryFile()  # noqa: SIM115 (It lives as long as the process.)
            self.process = subprocess.Popen(
                [*COMMAND, *self.arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.log,
                env=self.environment,
                start_new_session=True,  # Ctrl-C is for the tuner, and must not look like a crash.
            )
        process, end = self.process, time.monotonic() + patience
        assert process.stdin and process.stdout
        alarm = threading.Timer(patience, process.kill)
        alarm.start()
        try:
            pickle.dump(request, process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            succeeded, reply = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            last_words = self.stop()
            if time.monotonic() >= end:
                raise Fault("hung", f"no answer in {patience:.0f} s") from None
            raise Fault("crashed", f"exit status {process.returncode} {last_words}") from None
        finally:
            alarm.cancel()
        if not succeeded:
            self.stop()  # The device may be lost.
            raise Fault("refused", reply)
        return reply

    def stop(self) -> str:
        """End the process, and give the last line that it printed."""
        process, self.process = self.process, None
        self.held.clear()
        if process is None:
            return ""
        process.kill()
        with contextlib.suppress(OSError), process:  # Closes the pipes, and waits.
            pass
        with self.log:
            self.log.seek(0)
            return "".join(self.log.read().decode(errors="replace").strip().splitlines()[-1:])


@dataclass(eq=False)
class Subject:
    """A bundle with its inputs, and how many seconds it may take to load or to run."""

    bundle: Bundle
    inputs: list[Array]
    patience: float
    key: int = field(default_factory=itertools.count().__next__)


class Bench:
    def __init__(self, device: Device, deadline: float) -> None:
        """`deadline` is a time of `time.monotonic`, at which any work in hand is cut off."""
        self.deadline = deadline
        files, selector = drivers.origin(device.physical)
        paths = [str(Path(__file__).parents[2]), *filter(None, sys.path)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        if files:
            environment |= {"VK_DRIVER_FILES": files, "VK_ICD_FILENAMES": files}
        self._workers = [_Worker([selector, device.name], environment) for _ in range(WORKERS)]
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(WORKERS)

    def load(self, subject: Subject) -> Future[Loaded]:
        return self._threads.submit(self._load, subject)

    def time(self, subject: Subject) -> float:
        """Seconds by device timestamps."""
        if self._holder(subject) is None:
            self.load(subject).result()
        worker = self._holder(subject)
        assert worker is not None
        return float(self._call(worker, subject, "time"))

    def drop(self, subject: Subject) -> None:
        if worker := self._holder(subject):
            worker.held.remove(subject.key)
            with contextlib.suppress(Fault):
                self._call(worker, subject, "drop")

    def close(self) -> None:
        self.deadline = 0.0
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in [worker.process for worker in self._workers]:
            if process:
                process.kill()
        self._threads.shutdown()
        for worker in self._workers:
            worker.stop()

    def _holder(self, subject: Subject) -> _Worker | None:
        return next((worker for worker in self._workers if subject.key in worker.held), None)

    def _load(self, subject: Subject) -> Loaded:
        worker = self._idle.get()
        try:
            results, seconds = self._call(worker, subject, "load", subject.bundle, subject.inputs)
            worker.held.add(subject.key)
            return results, seconds
        finally:
            self._idle.put(worker)

    def _call(self, worker: _Worker, subject: Subject, method: str, *arguments: Any) -> Any:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise OutOfTime
        try:
            return worker.call((method, subject.key, *arguments), min(subject.patience, left))
        except Fault:
            if time.monotonic() >= self.deadline:
                raise OutOfTime from None
            raise
