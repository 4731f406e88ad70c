"""The devices and processors of a Ray cluster. Each node with the resource "vulkan" has a device.

Candidates are compiled by tasks, which Ray places, and repeats if their node dies. A device is an
actor that relays requests to a local worker, so a bench treats it as it does any other.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from iree_spv.api.cached import compiler_digest
from iree_spv.errors import DeviceError
from iree_spv.runtime import open_device
from iree_spv.runtime.remote.channel import PATIENCE, START_SECONDS, Fault
from iree_spv.tuning.budget import Budget, OutOfTime
from iree_spv.tuning.worker import LocalWorker

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as OnNode
except ModuleNotFoundError:
    raise DeviceError("a cluster needs Ray: `pip install iree_spv[cluster]`") from None


@contextlib.contextmanager
def join(address: str, selector: Any, budget: Budget) -> Iterator[tuple[Any, Any]]:
    """What starts a worker on each device, and `Pool.compile`."""

    def compile(*request: Any) -> Callable[[], Any]:
        result = task.remote(compiler_digest(), *request)
        return lambda: _get(result, budget.left, OutOfTime())

    try:
        connection = ray.init(address, logging_level="ERROR", log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise DeviceError(f"cannot join the Ray cluster at {address!r}: {error}") from None
    with connection:
        task = ray.remote(_on_same_code)
        nodes = [it["NodeID"] for it in ray.nodes() if it["Alive"] and "vulkan" in it["Resources"]]
        if not nodes:
            raise DeviceError("""no node has a device: `ray start --resources='{"vulkan": 1}'`""")
        yield [partial(_NodeWorker, it, selector, budget.cutoff) for it in nodes], compile


def _on_same_code(digest: str, function: Callable[..., Any], *arguments: Any) -> Any:
    if digest != compiler_digest():
        raise DeviceError("a node has another iree_spv, NumPy or Python: install the same on all")
    return function(*arguments)


def _get(result: Any, seconds: float, if_late: Exception) -> Any:
    try:
        return ray.get(result, timeout=max(seconds, 0))
    except ray.exceptions.GetTimeoutError:
        raise if_late from None
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except ray.exceptions.RayError as error:
        raise Fault("crashed", str(error).partition("\n")[0]) from None


class _Relay:
    def start(self, digest: str, selector: Any) -> tuple[Any, int]:
        self._worker = LocalWorker(_on_same_code(digest, open_device, selector))
        return self._worker.info, self._worker.timestamp_bits

    def call(self, kind: int, body: bytes) -> bytes:
        return self._worker.channel.call(kind, body)


class _NodeWorker(LocalWorker):
    """It is its own channel. It holds its node's resource, so no other tuner uses that device."""

    def __init__(self, node: str, selector: Any, cutoff: float) -> None:
        self.channel: Any = self
        self.patience, self.cutoff, self.is_stopped = PATIENCE, cutoff, False
        place = {"resources": {"vulkan": 1}, "scheduling_strategy": OnNode(node, soft=False)}
        self._actor = ray.remote(num_cpus=0, **place)(_Relay).remote()
        started = self._actor.start.remote(compiler_digest(), selector)
        self.info, self.timestamp_bits = self._await(started, START_SECONDS)

    def call(self, kind: int, body: bytes) -> Any:
        return self._await(self._actor.call.remote(kind, body), self.patience)

    def stop(self) -> None:
        self.is_stopped = True
        ray.kill(self._actor)

    def _await(self, result: Any, seconds: float) -> Any:
        seconds = min(seconds, self.cutoff - time.monotonic())
        try:
            return _get(result, seconds, Fault("hung", f"a node gave no answer in {seconds:.0f} s"))
        except Fault as fault:
            if fault.verdict != "refused":
                self.stop()
            raise
