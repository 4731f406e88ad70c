"""Numbers, lists of numbers and hex strings become arrays, in linear time and little memory."""

from __future__ import annotations

import binascii
import math
import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from iree_spv.dtypes import Array, DType
from iree_spv.errors import SourceError
from iree_spv.index import ceil_div
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr

_PIECE = 1 << 16  # Bytes of a list that are converted at a time.
_DECIMAL = re.compile(r"-?[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]+)?")
_INTEGER = re.compile(r"-?([0-9]{1,40}|0x[0-9A-Fa-f]+)")
_COMMA = re.compile(rb",")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[],"))
_BLANKS = bytes.maketrans(b"[]\t\r\n", b"     ")


def scalar(text: str, dtype: DType) -> Expr:
    """One literal. For a float type, hex gives the bits."""
    if dtype is DType.i1 and text in ("true", "false"):
        return expr.const(text == "true", dtype)
    if dtype.is_float and _DECIMAL.fullmatch(text):
        return expr.const(float(text), dtype)
    if _INTEGER.fullmatch(text):
        value = int(text, 16 if "x" in text else 10)
        lowest = 0 if dtype.is_float else -(1 << dtype.bits - 1)
        if lowest <= value < 1 << dtype.bits:
            return expr.from_bits(value % (1 << dtype.bits), dtype)
    raise SourceError(f"expected a value that fits {dtype}, found {text[:40]!r}")


def unhex(text: memoryview) -> memoryview:
    """The bytes of a string such as 0x00FF."""
    try:
        if bytes(text[:2]) == b"0x":
            return memoryview(binascii.a2b_hex(text[2:]))
    except binascii.Error:
        pass
    raise SourceError("expected a string of 0x and an even number of hex digits")


def from_bytes(raw: memoryview, shape: tuple[int, ...], dtype: DType) -> Array:
    """A view of little-endian elements. One element stands for all."""
    size = math.prod(shape)
    if dtype is DType.i1:
        flat = _booleans(np.frombuffer(raw, np.uint8), size)
    elif len(raw) in (dtype.itemsize, size * dtype.itemsize):
        bits = np.frombuffer(raw, dtype.unsigned_numpy.newbyteorder("<"))
        flat = bits.astype(dtype.unsigned_numpy, copy=False).view(dtype.numpy)
    else:
        raise SourceError(
            f"expected {size * dtype.itemsize} bytes for {size} elements of {dtype}, "
            f"found {len(raw)}"
        )
    return flat.reshape(shape) if flat.size == size else np.broadcast_to(flat[0], shape)


def _booleans(raw: Array, size: int) -> Array:
    """MLIR once packed eight to a byte and now does not; the length tells which."""
    if raw.size == 1 and 1 < size <= 8 and raw[0] not in (0, 255):
        raise SourceError("versions of MLIR differ on this byte of i1; write a list of true, false")
    if raw.size in (1, size):
        return np.asarray(raw != 0)
    if raw.size != ceil_div(size, 8):
        raise SourceError(f"expected {size} bytes or bits of i1, found {raw.size} bytes")
    return np.unpackbits(raw, count=size, bitorder="little").view(np.bool_)


def from_text(text: memoryview, shape: tuple[int, ...], dtype: DType) -> Array:
    """The elements of `dense<...>`: nothing, one for all, or lists nested as the shape says."""
    if any(b"/" in piece for piece in _pieces(text)):
        text = memoryview(re.sub(rb"//[^\n\r]*", b"", text))
    size = math.prod(shape)
    structure = b",".join(piece.translate(None, _NOT_STRUCTURE) for piece in _pieces(text))
    if size == 0 and not bytes(text).translate(None, b"[], \t\r\n"):
        return np.empty(shape, dtype.numpy)
    if not structure:
        return np.broadcast_to(_numbers(bytes(text), dtype)[0], shape)
    count = structure.count(b",") + 1
    if count != size or structure != _structure(shape):
        raise SourceError(f"expected lists nested to shape {list(shape)}, found {count} elements")
    del structure
    flat, filled = np.empty(size, dtype.numpy), 0
    for piece in _pieces(text):
        numbers = _numbers(piece, dtype)
        flat[filled : filled + numbers.size] = numbers
        filled += numbers.size
    return flat.reshape(shape)


def _pieces(text: memoryview) -> Iterator[bytes]:
    """The text, cut at some of its commas."""
    start = 0
    while comma := _COMMA.search(text, start + _PIECE):
        yield bytes(text[start : comma.start()])
        start = comma.end()
    yield bytes(text[start:])


def _structure(shape: tuple[int, ...]) -> bytes:
    """The brackets and commas of a literal of this shape."""
    text = b""
    for extent in reversed(shape):
        text = b"[" + (text + b",") * (extent - 1) + text + b"]"
    return text


def _numbers(text: bytes, dtype: DType) -> Array:
    """Literals between commas. Plain decimals go in bulk; the rest, and faults, one by one."""
    text = text.translate(_BLANKS)
    if text.strip() and not text.translate(None, b"0123456789-, " + b".eE+" * dtype.is_float):
        with suppress(ValueError, OverflowError), np.errstate(over="ignore"):
            if dtype.is_float or dtype.bits < 64:
                wide = np.float64 if dtype.is_float else np.int64
                values = np.loadtxt([text.decode()], wide, delimiter=",", ndmin=1)
            else:  # Older NumPy would read an integer that overflows as a float.
                values = np.array(list(map(int, text.split(b","))), object)
            half = 1 << dtype.bits - 1
            if dtype.is_float or (-half <= values.min() and values.max() < 2 * half):
                return values.astype(dtype.numpy)
    items = text.split(b",")
    bits = {x: scalar(x.strip().decode(errors="replace"), dtype).attr for x in dict.fromkeys(items)}
    return np.array([bits[item] for item in items], dtype.unsigned_numpy).view(dtype.numpy)
