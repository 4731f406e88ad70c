"""Arrays that stay in device memory between calls."""

from __future__ import annotations

import math
import weakref
from typing import Any

import numpy as np

from iree_spv.bundle.model import padded_bytes
from iree_spv.counts import first_along
from iree_spv.dtypes import Array, DType
from iree_spv.errors import InputError
from iree_spv.runtime.device import Device
from iree_spv.runtime.lifetime import Lifetime

_RECYCLED = 4  # A loop that feeds results back needs two, and one that keeps a frame or two, more.


class _Storage:
    """The owner of an array's buffer."""

    def __init__(self, device: Device, size: int) -> None:
        self.lifetime = Lifetime(device, self)
        with self.lifetime:
            self.buffer = self.lifetime.buffer(size, "device" if device.staging else "shared")


def _size(shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
    return padded_bytes(math.prod(shape) * dtype.itemsize)


class DeviceArray:
    """An immutable array on a device. Its memory is released or reused when it is collected."""

    def __init__(
        self,
        device: Device,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        storage: _Storage | None = None,
    ) -> None:
        self.device = device
        self.shape = shape
        self.dtype = dtype
        self._storage = storage or _Storage(device, _size(shape, dtype))
        self._lifetime, self.buffer = self._storage.lifetime, self._storage.buffer

    @staticmethod
    def from_numpy(device: Device, array: Array) -> DeviceArray:
        if DType.of(array.dtype) is None:
            raise InputError(f"a device cannot hold {array.dtype}: convert it to a numeric type")
        result = DeviceArray(device, array.shape, array.dtype.newbyteorder("="))
        with result._lifetime:
            result._lifetime.upload([(result.buffer, array)])
        return result

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numpy(self) -> Array:
        """A copy on the host."""
        with self._lifetime:
            if not self.device.staging:
                return self.buffer.read(self.shape, self.dtype)
            with Lifetime.temporary(self.device) as lifetime:
                stage = lifetime.buffer(self.buffer.size, "download")
                with lifetime.record() as commands:
                    commands.copy(self.buffer, stage, stage.size)
                lifetime.submit(commands, uses=[self])
                return stage.read(self.shape, self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a DeviceArray reaches the host only as a copy")
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles are NumPy arrays: two owners of one buffer would free it twice."""
        return np.asarray, (self.numpy(),)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.device.name!r})"


def shortened(array: DeviceArray, axis: int, extent: int) -> DeviceArray:
    """The first elements along an axis of a new result. They stay in place if they lie together."""
    if math.prod(array.shape[:axis]) > 1:
        return DeviceArray.from_numpy(array.device, first_along(array, axis, extent))
    array.shape = (*array.shape[:axis], extent, *array.shape[axis + 1 :])
    return array


class Recycler:
    """Makes the arrays of one result, in the buffers of its latest ones that are gone."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._latest: dict[_Storage, weakref.ref[DeviceArray]] = {}

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
        size = _size(shape, dtype)
        self._latest = {it: user for it, user in self._latest.items() if it.buffer.size == size}
        idle = next((it for it, user in self._latest.items() if user() is None), None)
        array = DeviceArray(self._device, shape, dtype, idle)
        self._latest[array._storage] = weakref.ref(array)
        if len(self._latest) > _RECYCLED:
            del self._latest[next(iter(self._latest))]
        return array

    def clear(self) -> None:
        self._latest = {}
