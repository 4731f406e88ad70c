"""The Vulkan objects of one program or array: made together, submitted, released together."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np

from iree_spv.dtypes import Array
from iree_spv.errors import DeviceError
from iree_spv.runtime import vk
from iree_spv.runtime.commands import Recording, TimedRecording
from iree_spv.runtime.device import Device
from iree_spv.runtime.memory import DeviceBuffer, Use

T = TypeVar("T")

_WAIT_SLICE = 50_000_000  # Nanoseconds. Python sees Ctrl-C only between waits.
_STAGING_BYTES = 2**24


@functools.lru_cache(maxsize=1024)  # Building it would take a third of a short call's time.
def _submission(*buffers: vk.Handle) -> vk.Handle:
    return vk.struct("VkSubmitInfo", commandBufferCount=len(buffers), pCommandBuffers=[*buffers])


class Lifetime:
    """Nothing in it is destroyed or reused while the device may still work on it.

    Its methods are called inside `with lifetime:`, which admits one thread at a time.
    """

    def __init__(self, device: Device, owner: object) -> None:
        device.check_usable()
        for abandoned in list(device.abandoned):
            abandoned.release()
        self.device = device
        self._lock = threading.RLock()
        self._releases: list[Callable[[], object]] = []
        self._released = False
        self._in_flight: object = None  # While work may be running: all that it must outlive.
        self._jobs: Sequence[Future[Any]] = ()
        self._scratch: list[vk.Handle] = []
        self._finalizer = weakref.finalize(owner, self.release)
        self._finalizer.atexit = False  # type: ignore[misc, unused-ignore]
        device.lifetimes.add(self)  # Last: Ctrl-C must not leave the device half a lifetime.

    def __enter__(self) -> None:
        vk.check_process()  # A thread of the parent may have held the lock.
        self._lock.acquire()
        try:
            self.device.check_usable()
            if self._released:
                raise DeviceError("the program is closed: compile or load it again")
            self._wait()  # Ctrl-C may have left the last call's work running.
        except BaseException:
            self._lock.release()
            raise

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def is_busy(self) -> bool:
        if not self._lock.acquire(blocking=False):
            return True
        try:
            return any(job.running() for job in self._jobs) or not self._has_finished(0)
        except DeviceError:
            return self._in_flight is not None
        finally:
            self._lock.release()

    def release(self, wait: bool = False) -> None:
        """Destroys everything; if work is running and `wait` is false, at a later time."""
        if vk.forked():
            return
        with self._lock:
            self._released = True
            self._finalizer.detach()
            self._cancel_jobs()
            if wait:
                with contextlib.suppress(DeviceError):
                    self._wait()
            if self.is_busy():
                self.device.abandoned.add(self)
                return
            while self._releases:
                self._releases.pop()()
            self.device.abandoned.discard(self)
            self.device.lifetimes.discard(self)

    def on_release(self, action: Callable[[], object]) -> None:
        """It comes before the release of all that was made earlier."""
        self._releases.append(action)

    def own(self, kind: str, handle: vk.Handle) -> vk.Handle:
        destroy = functools.partial(vk.call, f"vkDestroy{kind}", self.device.handle, handle, None)
        self._releases.append(destroy)
        return handle

    def create(self, kind: str, **fields: Any) -> vk.Handle:
        """A new `Vk{kind}` from the fields of its create info."""
        info = vk.struct(f"Vk{kind}CreateInfo", **fields)
        handle = vk.get(f"Vk{kind}", f"vkCreate{kind}", self.device.handle, info, None)
        return self.own(kind, handle)

    def buffer(self, size: int, use: Use) -> DeviceBuffer:
        buffer = self.device.allocator.allocate(size, use)
        self._releases.append(functools.partial(self.device.allocator.free, buffer))
        return buffer

    @functools.cached_property
    def _fence(self) -> vk.Handle:
        return self.create("Fence")

    @functools.cached_property
    def _command_pool(self) -> vk.Handle:
        return self.create(
            "CommandPool",
            flags=vk.COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
            queueFamilyIndex=self.device.physical.queue_family,
        )

    def record(self, keep: bool = False) -> Recording:
        """Unless it is to be kept, the recording lasts only until the next one that is not."""
        return Recording(self._command_buffers([] if keep else self._scratch), self.device.budget)

    def record_timed(self, laps: int) -> TimedRecording:
        """It is kept."""
        if not self.device.physical.timestamp_bits:
            raise DeviceError(f"{self.device.name} has no timestamps: time whole calls instead")
        return TimedRecording(self._command_buffers([]), self.device, self.create, laps)

    def _command_buffers(self, known: list[vk.Handle]) -> Iterator[vk.Handle]:
        """The known ones, and then new ones, which join them."""
        yield from list(known)
        info = vk.struct(
            "VkCommandBufferAllocateInfo", commandPool=self._command_pool, commandBufferCount=1
        )
        while True:
            handle = self.device.handle
            known.append(vk.get("VkCommandBuffer", "vkAllocateCommandBuffers", handle, info))
            yield known[-1]

    def submit(self, *recordings: Recording, uses: Sequence[object] = ()) -> None:
        """Runs the commands to their end. `uses` own other objects that the commands touch."""
        device, fence = self.device, self._fence
        batches: list[list[vk.Handle]] = [[]]  # Where two recordings meet, they share a submission.
        for recording in recordings:
            batches[-1].append(recording.buffers[0])
            batches += [[it] for it in recording.buffers[1:]]
        *earlier, last = (_submission(*it) for it in batches)
        vk.call("vkResetFences", device.handle, 1, [fence])
        with device.queue_lock:
            try:
                # Set first: Ctrl-C is most likely to arrive just as the call returns.
                self._in_flight = uses
                for submission in earlier:  # Drivers may merge the submissions of one call.
                    vk.call("vkQueueSubmit", device.queue, 1, submission, None)
                vk.call("vkQueueSubmit", device.queue, 1, last, fence)
            except vk.VulkanError as error:
                with contextlib.suppress(vk.VulkanError):  # The earlier ones may be running.
                    vk.call("vkQueueWaitIdle", device.queue)
                self._fail(error)
                raise
            except BaseException:
                # The call may not have been made, and then its fence would never signal. A new
                # fence, submitted with no work, signals when all that is on the queue has ended.
                self._fence = self.create("Fence")
                vk.call("vkQueueSubmit", device.queue, 0, None, self._fence)
                raise
        self._wait()

    def in_background(self, jobs: Sequence[Callable[[], T]], threads: int) -> Iterator[T]:
        """The results of calls to the driver, in order.

        Such a call cannot be interrupted. After Ctrl-C, those that have begun run on
        unawaited, and this lifetime is busy until they end.
        """
        futures: list[Future[T]] = [Future() for _ in jobs]
        pending = iter(list(zip(futures, jobs, strict=True)))

        def work() -> None:
            for future, job in pending:
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(job())
                    except BaseException as error:
                        future.set_exception(error)

        self._jobs = futures
        try:
            for _ in range(min(threads, len(jobs))):
                # Not an executor's threads, for which Python waits as it exits.
                threading.Thread(target=work, daemon=True).start()
            for future in futures:
                yield future.result()
        except Exception:
            self._cancel_jobs()
            self._wait()
            raise
        self._jobs = ()

    def _cancel_jobs(self) -> None:
        for job in self._jobs:
            job.cancel()

    def _wait(self) -> None:
        for job in self._jobs:
            if job.running():
                job.exception()  # Returns when the job has ended.
        while not self._has_finished(_WAIT_SLICE):
            pass

    def _has_finished(self, timeout: int) -> bool:
        if self._in_flight is not None:
            try:
                if vk.call("vkWaitForFences", self.device.handle, 1, [self._fence], 1, timeout):
                    return False
            except vk.VulkanError as error:
                if error.result == vk.ERROR_DEVICE_LOST:  # After any other, the work goes on.
                    self._fail(error)
                raise
            self._in_flight = None
        return True

    def _fail(self, error: vk.VulkanError) -> None:
        self._in_flight = None
        if error.result == vk.ERROR_DEVICE_LOST:
            self.device.unusable = "was lost: open it and load the program again"

    def upload(self, contents: Sequence[tuple[DeviceBuffer, Array]]) -> None:
        """Fills buffers, through one staging buffer of bounded size where that is needed."""
        staged = []
        for buffer, array in contents:
            if buffer.contents is None or self.device.staging:
                staged.append((buffer, array))
            else:
                buffer.write(array)
        if not staged:
            return
        size = min(max(buffer.size for buffer, _ in staged), _STAGING_BYTES)
        with Lifetime.temporary(self.device) as lifetime:
            stage = lifetime.buffer(size, "upload")
            for buffer, array in staged:
                native = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
                data = native.reshape(-1).view(np.uint8)
                for start in range(0, buffer.size, size):
                    count = min(size, buffer.size - start)
                    stage.write(data[start : start + count])
                    with lifetime.record() as commands:
                        commands.copy(stage, buffer, count, start)
                    lifetime.submit(commands, uses=[self])

    @staticmethod
    @contextlib.contextmanager
    def temporary(device: Device) -> Iterator[Lifetime]:
        lifetime = Lifetime(device, device)
        try:
            with lifetime:
                yield lifetime
        finally:
            lifetime.release()
