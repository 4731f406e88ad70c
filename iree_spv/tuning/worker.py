"""The process in which candidates run, so that a driver's crash or hang does not end the tuner.

It answers pickled requests from its parent, one at a time, and ends when the parent does.
"""

from __future__ import annotations

import os
import pickle
import queue
import statistics
import sys
import threading
import time
from typing import Any

from iree_spv.bundle.model import Bundle
from iree_spv.dtypes import Array
from iree_spv.errors import DeviceError, Error
from iree_spv.runtime import Executable, open_device

_LEAST_SECONDS = 0.002  # A shorter kernel is repeated: one run of it is mostly jitter.
_MOST_REPEATS = 15


class _Server:
    def __init__(self, selector: str, name: str) -> None:
        self.device = open_device(selector)
        if self.device.name != name:
            raise DeviceError(f"the worker found {self.device.name}, not {name}")
        self.loaded: dict[int, tuple[Executable, list[Array]]] = {}

    def load(self, key: int, bundle: Bundle, inputs: list[Array]) -> tuple[list[Array], float]:
        """The results of a poisoned run, and the seconds that compiling and running took."""
        start = time.monotonic()
        executable = Executable(self.device, bundle)
        self.loaded[key] = executable, inputs
        executable.poison()
        return executable.run(inputs), time.monotonic() - start

    def time(self, key: int) -> float:
        executable, inputs = self.loaded[key]
        samples: list[float] = []
        while sum(samples) < _LEAST_SECONDS and len(samples) < _MOST_REPEATS:
            samples.append(sum(executable.profile(inputs)))
        return max(statistics.median(samples), 1e-9)

    def drop(self, key: int) -> None:
        self.loaded.pop(key)[0].close()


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
    server = None
    while True:
        method, *arguments = requests.get()
        try:
            server = server or _Server(*sys.argv[-2:])
            reply = True, getattr(server, method)(*arguments)
        except (Error, MemoryError) as error:
            reply = False, str(error) or "out of memory"
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()


if __name__ == "__main__":
    main()
