"""The worker's pipelines. Bundles share them, so the driver compiles each kernel once.

A dispatch cut out of a loaded program then loads at no cost, and so does the program with the
winners in it.
"""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

from iree_spv.bundle.model import Bundle, Shader
from iree_spv.runtime import Device, statistics, vk
from iree_spv.runtime.lifetime import Lifetime
from iree_spv.runtime.pipelines import (
    COMPILE_THREADS,
    create_layouts,
    create_pipeline,
    layout_counts,
    pipeline_flags,
)


class Pipeline:
    """It is destroyed with the last reference to it."""

    def __init__(self) -> None:
        self.handle: vk.Handle = None
        self.spills = 0
        self.compile_seconds = 0.0  # Of processor time, which other work does not stretch.
        self.first_seconds: float | None = None  # Of its first launch, in which lavapipe compiles.
        self._lock = threading.Lock()

    def compile(self, device: Device, shader: Shader, counts: tuple[int, int], flags: int) -> None:
        with self._lock:
            if self.handle is not None:
                return
            lifetime, capture = Lifetime(device, self), statistics.capture_flags(device)
            with lifetime:
                start = time.thread_time()
                _, layout = create_layouts(lifetime, *counts)
                self.handle = create_pipeline(lifetime, shader, layout, flags | capture)
                self.compile_seconds = time.thread_time() - start
            if capture and (found := statistics.describe(device, self.handle, shader)):
                self.spills = found.spills or 0


class Pipelines:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._known: weakref.WeakValueDictionary[object, Pipeline] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(COMPILE_THREADS)

    def of(self, bundle: Bundle) -> dict[Shader, Pipeline]:
        """Compiles those that are missing, side by side and the largest first."""
        counts = {it.shader: layout_counts(it) for it in bundle.dispatches}
        flags, found = pipeline_flags(self._device, bundle), {}
        with self._lock:
            for it in sorted(counts, key=lambda shader: -len(shader.spirv)):
                key = (it.spirv, it.subgroup_size, counts[it], flags[it])
                found[it] = self._known.setdefault(key, Pipeline())
        jobs = [
            self._threads.submit(pipeline.compile, self._device, it, counts[it], flags[it])
            for it, pipeline in found.items()
            if pipeline.handle is None
        ]
        for job in jobs:
            job.result()
        return found


def cold_seconds(pipelines: Collection[Pipeline]) -> float:
    """How long a fresh process would take to compile them and to launch each once."""
    compiles = [it.compile_seconds for it in pipelines]
    side_by_side = max([sum(compiles) / COMPILE_THREADS, *compiles])
    return side_by_side + sum(it.first_seconds or 0 for it in pipelines)
