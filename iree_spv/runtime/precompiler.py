"""Has a software driver compile each shader as soon as it exists, while later ones are planned.

Its threads work only inside its `with` block, so none is in the driver when the process forks or
exits. What they have not begun by then is compiled when the program is loaded.
"""

from __future__ import annotations

import contextlib
import queue
import threading
from typing import Self

from iree_spv.bundle.model import Binding, Bundle, DispatchCommand, Shader
from iree_spv.errors import DeviceError
from iree_spv.runtime import pipelines, vk
from iree_spv.runtime.device import Device
from iree_spv.runtime.lifetime import Lifetime
from iree_spv.runtime.pipelines import COMPILE_THREADS, Pipeline, Precompiled

_ROOM = 256  # Bytes behind each binding of an empty dispatch.


class Precompiler:
    def __init__(self, device: Device, has_ranges: bool) -> None:
        self._device = device
        self._flags = vk.PIPELINE_CREATE_DISPATCH_BASE_BIT * has_ranges  # As `pipeline_flags`.
        self._jobs: queue.SimpleQueue[tuple[Shader, int, int] | None] = queue.SimpleQueue()
        self._made: dict[bytes, Precompiled] = {}
        self._has_ended = False
        self._threads: list[threading.Thread] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        """The driver cannot be interrupted. After Ctrl-C, what it has begun runs on unawaited."""
        self._has_ended = True
        self._jobs.put(None)
        for thread in () if kind is KeyboardInterrupt else self._threads:
            thread.join()

    def add(self, shader: Shader, bindings: int, words: int) -> None:
        """Any thread may call it."""
        self._jobs.put((shader, bindings, words))
        if len(self._threads) < COMPILE_THREADS:
            thread = threading.Thread(target=self._work, daemon=True)
            thread.start()
            self._threads.append(thread)

    def hand_to(self, bundle: Bundle) -> None:
        """The pipelines go to the first that loads the bundle, or are released with its shaders."""
        for shader in bundle.shaders:
            if made := self._made.pop(shader.spirv, None):
                pipelines.PRECOMPILED[shader] = made

    def _work(self) -> None:
        while (job := self._jobs.get()) and not self._has_ended:
            with contextlib.suppress(DeviceError):  # Loading tries again, and then reports it.
                self._made[job[0].spirv] = self._compile(*job)
        self._jobs.put(None)

    def _compile(self, shader: Shader, bindings: int, words: int) -> Precompiled:
        made = Precompiled(self._device, self._flags)
        with (lifetime := made.lifetime):
            layouts = pipelines.create_layouts(lifetime, bindings, words)
            made.handle = pipelines.create_pipeline(lifetime, shader, layouts[1], self._flags)
            if self._device.target.rules == "lavapipe":
                _launch_nothing(lifetime, shader, Pipeline(made.handle, *layouts), bindings, words)
        return made


def _launch_nothing(
    lifetime: Lifetime, shader: Shader, pipeline: Pipeline, bindings: int, words: int
) -> None:
    """lavapipe makes machine code at a pipeline's first dispatch, even one without workgroups."""
    bound = (Binding(0, 0, _ROOM, False),) * bindings
    empty = DispatchCommand(shader.name, shader, bound, (0, 0, 0), push_constants=(0,) * words)
    room = lifetime.buffer(_ROOM, "device")
    (launch,) = pipelines.bind(lifetime, [empty], [room], {shader: pipeline})
    with lifetime.record() as commands:
        launch.record(commands)
    lifetime.submit(commands)
