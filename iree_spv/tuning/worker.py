"""The agent's counterpart for this machine's devices, in a process that a driver may crash.

Bundles share their pipelines, so the driver compiles each kernel once. A dispatch cut out of a
loaded program then loads at no cost, and so does the program with the winners in it.
"""

from __future__ import annotations

import os
import pickle
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from iree_spv.bundle.model import Bundle, DispatchCommand, Shader
from iree_spv.dtypes import Array
from iree_spv.errors import DeviceError, Error
from iree_spv.runtime import Device, Executable, drivers, open_device, pipelines
from iree_spv.runtime.lifetime import Lifetime
from iree_spv.runtime.remote import channel

COMMAND = (sys.executable, "-P", "-m", "iree_spv.tuning.worker")
# Compile times are then those of a first run, and losers do not fill the drivers' caches on disk.
_NO_SHADER_CACHES = {"MESA_SHADER_CACHE_DISABLE": "true", "__GL_SHADER_DISK_CACHE": "0"}


class LocalWorker:
    """Has the methods of `Server`, which it calls in that process."""

    def __init__(self, device: Device) -> None:
        self.info, self.timestamp_bits = device.info, device.physical.timestamp_bits
        files, selector = drivers.origin(device.physical)
        paths = [str(Path(__file__).parents[2]), *filter(None, sys.path)]
        settings = drivers.environment(files) | {"PYTHONPATH": os.pathsep.join(paths)}
        words = [*COMMAND, selector, device.name]
        self.channel = channel.Channel(words, "", os.environ | settings | _NO_SHADER_CACHES)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *given: pickle.loads(self.channel.call(0, pickle.dumps((method, *given))))


class _Pipeline:
    """It is destroyed with the last reference to it."""

    def __init__(self, device: Device, dispatch: DispatchCommand, flags: int) -> None:
        lifetime, start = Lifetime(device, self), time.thread_time()
        with lifetime:
            _, layout = pipelines.create_layouts(lifetime, *pipelines.layout_counts(dispatch))
            self.handle = pipelines.create_pipeline(lifetime, dispatch.shader, layout, flags)
        self.compile_seconds = time.thread_time() - start  # Other work does not stretch it.
        self.first_seconds: float | None = None  # Of its first launch, in which lavapipe compiles.


@dataclass
class _Held:
    bundle: Bundle
    inputs: Sequence[Array]
    pipelines: dict[Shader, Future[_Pipeline]]
    executable: Executable | None = None


class Server:
    """The methods are those of `Agent`. Several bundles are compiled side by side."""

    def __init__(self, selector: str, name: str) -> None:
        self.device = open_device(selector)
        if self.device.name != name:
            raise DeviceError(f"the worker found {self.device.name}, not {name}")
        self._compilers = ThreadPoolExecutor(pipelines.COMPILE_THREADS)
        self._loader = ThreadPoolExecutor(1)
        self._known: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
        self._held: dict[int, _Held] = {}
        self._loads: dict[int, Future[float]] = {}

    def begin(self, key: int, bundle: Bundle, inputs: Sequence[Array]) -> None:
        self._held[key] = held = _Held(bundle, inputs, {})
        flags = pipelines.pipeline_flags(self.device, bundle)
        for it in sorted(bundle.dispatches, key=lambda it: -len(it.spirv)):  # The longest first.
            code = (it.spirv, it.shader.subgroup_size, own := flags[it.shader])
            found = self._known.get(code) or self._compilers.submit(_Pipeline, self.device, it, own)
            self._known[code] = held.pipelines[it.shader] = found
        self._loads[key] = self._loader.submit(self._load, key)

    def finish(self, key: int, seconds: float) -> float | None:
        return self._loads[key].result() if wait([self._loads[key]], seconds).done else None

    def results(self, key: int) -> list[Array]:
        self._executable(key).poison()
        return self._executable(key).run(self._held[key].inputs)

    def profile(self, key: int) -> list[float]:
        return self._executable(key).profile(self._held[key].inputs)

    def time(self, key: int, repeats: int) -> float:
        inputs = None if self._held[key].executable else self._held[key].inputs
        return self._executable(key).device_seconds(inputs, repeats)

    def evict(self, key: int) -> None:
        self._held[key].executable = None

    def drop(self, key: int) -> None:
        del self._held[key], self._loads[key]

    def _executable(self, key: int) -> Executable:
        held = self._held[key]
        if held.executable is None:
            handles = {shader: it.result().handle for shader, it in held.pipelines.items()}
            held.executable = Executable(self.device, held.bundle, compiled=handles)
        return held.executable

    def _load(self, key: int) -> float:
        held = self._held[key]
        launched = [held.pipelines[it.shader].result() for it in held.bundle.dispatches]
        if any(it.first_seconds is None for it in launched):
            for it, seconds in zip(launched, self.profile(key), strict=True):
                it.first_seconds = seconds if it.first_seconds is None else it.first_seconds
        compiles = [it.compile_seconds for it in set(launched)]
        side_by_side = max([sum(compiles) / pipelines.COMPILE_THREADS, *compiles])
        return side_by_side + sum(it.first_seconds or 0 for it in set(launched))


def main() -> None:
    """Answers in a thread, so that the parent's end is seen even while the driver hangs."""
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # Drivers print warnings, which must not pass for replies.
    server, answering = Server(*sys.argv[-2:]), ThreadPoolExecutor(1)

    def answer(method: str, *arguments: Any) -> None:
        try:
            outcome, reply = channel.DONE, pickle.dumps(getattr(server, method)(*arguments))
        except Exception as error:
            is_sound = isinstance(error, Error | MemoryError) and not server.device.unusable
            outcome = channel.REFUSED if is_sound else channel.ENDED
            reply = (str(error) or repr(error)).encode(errors="replace")
        channel.write_frame(replies, outcome, reply)

    replies.write(channel.GREETING + b"\n")
    try:
        while True:
            answering.submit(answer, *pickle.loads(channel.read_frame(sys.stdin.buffer)[1]))
    finally:
        os._exit(0)  # Python would wait for the threads.


if __name__ == "__main__":
    main()
