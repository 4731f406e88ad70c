"""Element types. As in MLIR, integers have no sign of their own: each operation supplies one."""

from __future__ import annotations

import enum
import sys
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

PIXELS = "row-major RGBA pixels"  # The layout of an input or a result that is an image.
COMPONENTS = 4  # Of a pixel: red, green, blue and alpha.
WHITE = 255  # In bytes. In half floats it is 1.


class DType(enum.Enum):
    """An element type; its value is MLIR's spelling."""

    i1 = "i1"
    i8 = "i8"
    i16 = "i16"
    i32 = "i32"
    i64 = "i64"
    index = "index"
    f16 = "f16"
    bf16 = "bf16"
    f32 = "f32"
    f64 = "f64"

    __hash__ = object.__hash__  # Enum's own is written in Python, and every expression hashes one.

    def __init__(self, spelling: str) -> None:
        self.bits = 64 if spelling == "index" else int(spelling.lstrip("bfi"))
        self.is_float = "f" in spelling
        self.itemsize = max(self.bits // 8, 1)  # i1 takes a byte in memory, holding 0 or 1.

    def __str__(self) -> str:
        return self.value

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy type that holds it; integers are held signed."""
        if self is DType.i1:
            return np.dtype(np.bool_)
        if self is DType.bf16:
            import ml_dtypes  # Slow to import, and seldom needed.

            dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        else:
            dtype = np.dtype(f"{'f' if self.is_float else 'i'}{self.itemsize}")
        return dtype

    @cached_property
    def unsigned_numpy(self) -> np.dtype[Any]:
        """The unsigned NumPy type of the same size, to look at the bits."""
        dtype: np.dtype[Any] = np.dtype(f"u{self.itemsize}")
        return dtype

    @staticmethod
    def of(dtype: np.dtype[Any]) -> DType | None:
        """The element type for a NumPy type of either sign and byte order, if there is one."""
        if dtype.name == "bfloat16":
            return DType.bf16
        if dtype.kind == "b":
            return DType.i1
        kind = {"f": "f", "i": "i", "u": "i"}.get(dtype.kind)
        return DType.__members__.get(f"{kind}{dtype.itemsize * 8}")


def is_tensor(value: object) -> bool:
    """Whether it is PyTorch's. Whoever has one has imported PyTorch, which is slow to import."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def as_array(value: Any) -> Array:
    """As `np.asarray`, which refuses a tensor that requires grad, is on a GPU or holds bf16."""
    if not is_tensor(value):
        return np.asarray(value)
    torch = sys.modules["torch"]
    if value.dtype is torch.bfloat16:
        return as_array(value.detach().view(torch.int16)).view(DType.bf16.numpy)
    try:
        return np.asarray(value.numpy(force=True))
    except RuntimeError as error:  # A tensor without contents.
        raise TypeError(str(error)) from None
