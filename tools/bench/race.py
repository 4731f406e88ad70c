"""Times contenders in turns, each in its own process, so a crash or a hang costs one entry."""

from __future__ import annotations

import contextlib
import functools
import math
import multiprocessing
import os
import re
import signal
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeAlias

from tools.bench import contenders, layers
from tools.bench.contenders import Failure, Settings, Workload
from tools.bench.layers import Array

TOLERANCES = {"f32": 1e-3, "f16": 3e-2}  # To tell wrong from inexact; the error itself is reported.
BURST_SECONDS = 0.15  # A turn lasts this long, or one call.
SLOW_SECONDS = 3.0  # A call this long is not repeated: warming up is lost in it.

Field: TypeAlias = Sequence["Contender"]


@dataclass(frozen=True)
class Pace:
    seconds: float  # For about so long each contender is timed on a workload,
    rounds: int  # in at most so many turns.
    burst: float = BURST_SECONDS


@dataclass
class Entry:
    """One contender on one workload. Times are medians in seconds; after a fault they are None."""

    seconds: float | None = None
    device_seconds: float | None = None
    calls: int = 0
    error: float | None = None
    prepare_seconds: float | None = None  # From its own model file to the first result.
    peak_bytes: int | None = None  # Of its process, so far.
    flops: int = 0
    note: str = ""
    matrix_units: bool | None = None


def _timed(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def warm(call: Callable[[], Any], burst: float = BURST_SECONDS) -> float:
    """The median of a burst of calls. After another's turn, a driver's threads wake on one core
    and take milliseconds to spread, which would double any short call that was timed alone."""
    times = [_timed(call)[0]]
    while sum(times) < burst:
        times.append(_timed(call)[0])
    return statistics.median(times[1:] or times)


def _peak_bytes() -> int | None:
    """Not from getrusage, whose figure a child inherits."""
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    return None


def _serve(prepare: Callable[..., contenders.Ready], pipe: Connection, scratch: Path) -> None:
    """Answer requests: to make a workload ready in a numbered slot, or to time what a slot has."""
    for descriptor in (1, 2):  # The peers print much about the device.
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    slots: dict[int, contenders.Ready] = {}
    while True:
        request = pipe.recv()
        try:
            match request:
                case ("prepare", slot, workload, settings):
                    slots.pop(slot, None)
                    start = time.perf_counter()
                    slots[slot] = prepare(workload, settings, scratch)
                    pipe.send(_first_call(slots[slot], workload, start))
                case ("time", slot, burst):
                    pipe.send(_turn(slots[slot], burst))
        except Exception as error:
            pipe.send(Failure(str(error).partition("\n")[0] or repr(error)))


def _first_call(ready: contenders.Ready, workload: Workload, start: float) -> tuple[Entry, Array]:
    first, result = _timed(ready.call)
    entry = Entry(first, prepare_seconds=time.perf_counter() - (ready.converted_at or start))
    entry.flops, entry.note, entry.peak_bytes = ready.flops, ready.note, _peak_bytes()
    entry.matrix_units = ready.matrix_units
    return entry, workload.checked_part(ready.answer(result))


def _turn(ready: contenders.Ready, burst: float) -> tuple[float, float | None]:
    return warm(ready.call, burst), ready.device_seconds() if ready.device_seconds else None


class Contender:
    """A process. Any thread may ask it; the requests take turns."""

    def __init__(self, name: str, scratch: Path, patience: float) -> None:
        self.name, self.scratch, self.patience = name, scratch, patience
        self.process: Any = None
        self._lock = threading.Lock()

    def ask(self, *request: object) -> Any:
        with self._lock:
            return self._ask(request)

    def _ask(self, request: object) -> Any:
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.pipe, far_end = context.Pipe()
            arguments = (contenders.PREPARE[self.name], far_end, self.scratch)
            self.process = context.Process(target=_serve, args=arguments, daemon=True)
            self.process.start()
            far_end.close()
        try:
            self.pipe.send(request)
            if not self.pipe.poll(self.patience):
                self.stop()
                raise Failure(f"no answer in {self.patience:.0f} s")
            reply = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join(1)
            status = self.process.exitcode or 0
            self.stop()
            raise Failure(
                f"crashed ({signal.strsignal(-status) if status < 0 else status})"
            ) from None
        if isinstance(reply, Failure):
            raise reply
        return reply

    def stop(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.process = None


@contextlib.contextmanager
def lineups(names: Sequence[str], count: int = 1, patience: float = 120) -> Iterator[list[Field]]:
    """A field for each of `count` workloads that are made ready at once.

    They all share cuDNN's process: it chooses its algorithms by timing them, one at a time.
    """
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # Or idle threads spin in another's turn.
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(name: str, number: int) -> Contender:
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            contender = Contender(name, Path(scratch), patience)
            stack.callback(contender.stop)
            return contender

        yield [[start(name, k * (name != "cuDNN")) for name in names] for k in range(count)]


def race(
    fields: Sequence[Field], workloads: Sequence[Workload], settings: Settings, pace: Pace
) -> Iterator[dict[str, Entry]]:
    """Make each workload ready in a field of its own, and only then time them one after another.

    With one field, the contenders prepare in turn too, so that `prepare_seconds` is fair.
    """
    threads = 1 if len(fields) == 1 else len(fields) * (len(fields[0]) + 1)
    with ThreadPoolExecutor(threads) as pool:
        prepared = [
            {it: pool.submit(it.ask, "prepare", slot, workload, settings) for it in fields[slot]}
            for slot, workload in enumerate(workloads)
        ]
        # Of a copy, or the workload's arrays would be sent along with it.
        answers = [pool.submit(replace(workload).answer) for workload in workloads]
    for slot, workload in enumerate(workloads):
        entries = _checked(prepared[slot], answers[slot].result(), TOLERANCES[workload.dtype])
        _time_in_turns([it for it in fields[slot] if entries[it.name].seconds], slot, entries, pace)
        yield entries


def _checked(
    prepared: dict[Contender, Future[tuple[Entry, Array]]], expected: Array, tolerance: float
) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for contender, reply in prepared.items():
        try:
            entry, answer = reply.result()
        except Failure as fault:
            entries[contender.name] = Entry(note=str(fault))
            continue
        error = layers.relative_error(answer, expected)
        entry.error, entry.calls = (error if math.isfinite(error) else None), 1
        entries[contender.name] = entry
        if error > tolerance:
            entry.seconds, entry.note = None, f"wrong answer (relative error {error:.1e})"
    return entries


def _time_in_turns(field: Field, slot: int, entries: dict[str, Entry], pace: Pace) -> None:
    rounds = pace.rounds
    turns = dict.fromkeys(field, rounds)
    # Warm calls decide how many turns each gets: a first call may include the driver's compiler.
    samples: dict[Contender, list[tuple[float, float | None]]] = {it: [] for it in turns}
    for number in range(rounds):
        for contender, taken in samples.items():
            if (number + 1) * turns[contender] // rounds == number * turns[contender] // rounds:
                continue  # Fewer turns are spread out, as the machine's speed drifts.
            try:
                taken.append(contender.ask("time", slot, pace.burst))
            except Failure as fault:
                entries[contender.name], turns[contender] = Entry(note=str(fault)), 0
                taken.clear()
                continue
            if len(taken) == 1:
                cost = max(taken[0][0], pace.burst)
                turns[contender] = 0 if cost > SLOW_SECONDS else max(3, int(pace.seconds / cost))
    for contender, taken in samples.items():
        if taken:
            entry, (calls, clocked) = entries[contender.name], zip(*taken, strict=True)
            entry.seconds, entry.calls = statistics.median(calls), len(calls)
            entry.device_seconds = None if None in clocked else statistics.median(clocked)


def ratio(entries: dict[str, Entry], clock: str = "seconds") -> float | None:
    """How many times faster this project is than the fastest peer that was right."""
    times = {name: getattr(entry, clock) for name, entry in entries.items()}
    ours, peers = times.pop(contenders.OURS), [time for time in times.values() if time]
    return min(peers) / ours if ours and peers else None


def geometric_mean(ratios: Sequence[float | None]) -> float | None:
    known = [ratio for ratio in ratios if ratio]
    return statistics.geometric_mean(known) if known else None
