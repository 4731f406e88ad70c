"""Arrays that stay in device memory between calls."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from iree_spv.bundle.model import padded_bytes
from iree_spv.dtypes import Array, DType
from iree_spv.errors import InputError
from iree_spv.runtime.device import Device
from iree_spv.runtime.lifetime import Lifetime


class DeviceArray:
    """An immutable array on a device. Its memory is released when it is collected."""

    def __init__(self, device: Device, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.device = device
        self.shape = shape
        self.dtype = dtype
        self._lifetime = Lifetime(device, self)
        with self._lifetime:
            size = padded_bytes(math.prod(shape) * dtype.itemsize)
            self.buffer = self._lifetime.buffer(size, "device" if device.staging else "shared")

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
                lifetime.submit(commands, [self])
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
