"""The process in which bundles run, so that a driver's crash or hang does not end the tuner.

It answers pickled requests from its parent, one at a time, and ends when the parent does. Large
arrays stay here: it draws the inputs and compares the results itself.
"""

from __future__ import annotations

import functools
import math
import os
import pickle
import queue
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import numpy as np

from iree_spv.bundle.model import Bundle, Shader
from iree_spv.dtypes import Array
from iree_spv.errors import DeviceError, Error
from iree_spv.runtime import Device, Executable, open_device
from iree_spv.tuning import values
from iree_spv.tuning.pipelines import Pipeline, Pipelines, cold_seconds
from iree_spv.tuning.protocol import Loaded, Request

_SAMPLE_SECONDS = 0.002  # A shorter bundle is repeated on the device: one run is mostly jitter.
_MOST_LAUNCHES = 1024  # In one sample.
_IDLE_SECONDS, _WARMING_SECONDS = 0.1, 0.02  # A GPU lowers its clocks when it has no work.
_RESIDENT_BYTES = 2**30  # Beyond this, only the two bundles used last keep their memory.
_LOADERS = 16  # They mostly wait for the compiling threads.
_TICK = 1e-9  # The least time reported, so that ratios exist.


class _Resident:
    """A bundle in device memory."""

    def __init__(self, device: Device, request: Request, pipelines: dict[Shader, Pipeline]) -> None:
        self.request, self.pipelines = request, pipelines
        handles = {shader: pipeline.handle for shader, pipeline in pipelines.items()}
        self.executable = Executable(device, request.bundle, compiled=handles)
        self.size = sum(buffer.size_bytes for buffer in request.bundle.buffers)

    @functools.cached_property
    def inputs(self) -> list[Array]:
        request = self.request
        ports = [buffer for buffer in request.bundle.buffers if buffer.kind == "input"]
        return request.inputs or [
            values.draw(seed, it.numpy_dtype, it.shape, request.is_positive)
            for seed, it in enumerate(ports)
        ]

    @functools.cached_property
    def results(self) -> list[Array]:
        self.executable.poison()
        return self.executable.run(self.inputs)

    @functools.cached_property
    def repeats(self) -> int:
        """A power of two, so that rivals seldom differ in it."""
        most = max(_MOST_LAUNCHES // max(len(self.request.bundle.dispatches), 1), 1)
        seconds, repeats = sum(self.executable.profile(self.inputs)), 1
        while seconds * repeats < _SAMPLE_SECONDS and 2 * repeats <= most:
            repeats *= 2
            seconds = self.executable.device_seconds(None, repeats)
        return repeats


@dataclass
class _Held:
    request: Request
    loading: Future[tuple[Loaded, dict[Shader, Pipeline]]]


class _Server:
    def __init__(self, selector: str, name: str) -> None:
        self.device = open_device(selector)
        if self.device.name != name:
            raise DeviceError(f"the worker found {self.device.name}, not {name}")
        self._pipelines = Pipelines(self.device)
        self._loaders = ThreadPoolExecutor(_LOADERS)
        self._held: dict[int, _Held] = {}
        self._residents: dict[int, _Resident] = {}  # The one used last comes last.
        self._first_run = threading.Lock()
        self._last_timed = -math.inf

    def begin(self, key: int, request: Request) -> None:
        self._held[key] = _Held(request, self._loaders.submit(self._load, request))

    def finish(self, key: int, seconds: float) -> Loaded | None:
        loading = self._held[key].loading
        return loading.result()[0] if wait([loading], seconds).done else None

    def time(self, key: int) -> float:
        resident = self._resident(key)
        run = functools.partial(resident.executable.device_seconds, None, resident.repeats)
        start, seconds = time.monotonic(), run()
        if start - self._last_timed > _IDLE_SECONDS:
            while time.monotonic() - start < _WARMING_SECONDS:
                seconds = run()
        self._last_timed = time.monotonic()
        return max(seconds, _TICK)

    def profile(self, key: int) -> list[float]:
        resident = self._resident(key)
        return [max(it, _TICK) for it in resident.executable.profile(resident.inputs)]

    def results(self, key: int) -> list[Array]:
        return self._resident(key).results

    def has_nan(self, key: int) -> bool:
        return any(np.isnan(array).any() for array in self.results(key))

    def mismatch(self, key: int, reference: int, slack: values.Slack) -> str | None:
        return values.mismatch(self.results(key), self.results(reference), slack)

    def evict(self, key: int) -> None:
        self._residents.pop(key, None)

    def drop(self, key: int) -> None:
        self.evict(key)
        self._held.pop(key, None)

    def _load(self, request: Request) -> tuple[Loaded, dict[Shader, Pipeline]]:
        """Has the driver compile the bundle; some do that only as a kernel is first launched."""
        pipelines = self._pipelines.of(request.bundle)
        spills = sum(it.spills for it in pipelines.values())
        is_new = any(it.first_seconds is None for it in pipelines.values())
        if is_new and spills <= request.most_spills:
            with self._first_run:  # Or all the bundles of a round would be in memory at once.
                resident = _Resident(self.device, request, pipelines)
                with resident.executable:
                    _note_first_run(request.bundle, resident)
        return Loaded(cold_seconds(set(pipelines.values())), spills), pipelines

    def _resident(self, key: int) -> _Resident:
        residents, held = self._residents, self._held[key]
        found = residents.pop(key, None)
        while len(residents) > 1 and sum(it.size for it in residents.values()) > _RESIDENT_BYTES:
            self.evict(next(iter(residents)))
        residents[key] = found or _Resident(self.device, held.request, held.loading.result()[1])
        return residents[key]


def _note_first_run(bundle: Bundle, resident: _Resident) -> None:
    times = resident.executable.profile(resident.inputs)
    for dispatch, seconds in zip(bundle.dispatches, times, strict=True):
        if (pipeline := resident.pipelines[dispatch.shader]).first_seconds is None:
            pipeline.first_seconds = seconds


def _listen(requests: queue.SimpleQueue[Any]) -> None:
    """In a thread of its own, so that the parent's end is seen even while the driver hangs."""
    try:
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Drivers print warnings, which must not pass for replies.
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    server = _Server(*sys.argv[-2:])
    while True:
        dropped, method, *arguments = requests.get()
        try:
            for key in dropped:
                server.drop(key)
            reply = "done", getattr(server, method)(*arguments)
        except (Error, MemoryError) as error:
            reply = "lost" if server.device.unusable else "refused", str(error) or "out of memory"
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()


if __name__ == "__main__":
    try:
        main()
    except BaseException:  # Python would wait for the loading threads, which may hang.
        sys.excepthook(*sys.exc_info())
        os._exit(1)
