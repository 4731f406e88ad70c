"""ONNX's messages as plain data: the model's file, element types, tensors and attributes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import AttributeProto, TensorProto

from iree_spv.dtypes import Array, DType
from iree_spv.errors import InputError, RangeError, SourceError
from iree_spv.frontend.layers.value import Value
from iree_spv.ir import build, expr
from iree_spv.ir.graph import Tensor
from iree_spv.ir.model import Parameter

ELEMENT_TYPES: dict[int, tuple[DType, bool]] = {
    TensorProto.FLOAT: (DType.f32, False),
    TensorProto.FLOAT16: (DType.f16, False),
    TensorProto.BFLOAT16: (DType.bf16, False),
    TensorProto.DOUBLE: (DType.f64, False),
    TensorProto.BOOL: (DType.i1, False),
    **{
        getattr(TensorProto, f"{'U' * unsigned}INT{bits}"): (DType(f"i{bits}"), unsigned)
        for bits in (8, 16, 32, 64)
        for unsigned in (False, True)
    },
}
_NIBBLES = (TensorProto.INT4, TensorProto.UINT4)
FAILURES = (  # What the onnx package's passes raise.
    RuntimeError,
    ValueError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
)
_CODES = {element: code for code, element in ELEMENT_TYPES.items()}


class Nibbles(Value):
    """Four-bit integers, held one to a byte. No argument or result can be such."""

    @property
    def type(self) -> str:
        return "u4" if self.unsigned else "i4"

    def holding(self, tensor: Tensor) -> Value:
        return Nibbles(tensor, self.unsigned)


@contextmanager
def at(place: str, blames_inputs: bool = True) -> Iterator[None]:
    """Put the place before a message. Unless inputs can be to blame, a fault is the model's."""
    try:
        yield
    except RangeError as error:
        error.op = error.op or place
        raise
    except (InputError, SourceError) as error:
        kind = type(error) if blames_inputs else SourceError
        raise kind(f"{place}: {error}" if place else str(error)) from None


def load(path: Path) -> onnx.ModelProto:
    """The model in a file, without its external data."""
    try:
        return onnx.load_model_from_string(path.read_bytes())
    except OSError as error:
        raise SourceError(f"the file cannot be read: {error.strerror}") from None
    except DecodeError:
        raise SourceError("this is not an ONNX model, or it is cut off or damaged") from None


def text(name: str | bytes) -> str:
    """A string field. Protobuf gives bytes where a file's text is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def type_name(code: int) -> str:
    known = code in TensorProto.DataType.values()
    return str(TensorProto.DataType.Name(code)).lower() if known else f"number {code}"


def code(x: Value) -> int:
    return _CODES[x.dtype, x.unsigned]


def schema_type(dtype: DType, unsigned: bool) -> str:
    """A type as the schemas of ops spell it."""
    return f"tensor({type_name(_CODES[dtype, unsigned])})"


def element_type(code: int) -> tuple[DType, bool]:
    """The type, and whether it is unsigned."""
    if code not in ELEMENT_TYPES:
        supported = ", ".join(map(type_name, ELEMENT_TYPES))
        raise SourceError(f"the type {type_name(code)} is not supported; these are: {supported}")
    return ELEMENT_TYPES[code]


def parameter(info: onnx.ValueInfoProto) -> Parameter:
    kind, tensor = info.type.WhichOneof("value"), info.type.tensor_type
    if kind not in ("tensor_type", None):
        raise SourceError(f"only tensors are supported, not a {kind}")
    if not tensor.HasField("shape"):
        raise SourceError("its rank is unknown: declare a type and a shape, even a symbolic one")
    dtype, unsigned = element_type(tensor.elem_type)
    is_fixed = [dim.HasField("dim_value") and dim.dim_value >= 0 for dim in tensor.shape.dim]
    extents = zip(tensor.shape.dim, is_fixed, strict=True)
    shape = tuple(dim.dim_value if fixed else None for dim, fixed in extents)
    return Parameter(text(info.name), dtype, shape, unsigned)


def zero(code: int) -> Value:
    """The number 0 in a type, which may have four bits."""
    if code in _NIBBLES:
        return Nibbles(build.splat(expr.const(0, DType.i8)), code == TensorProto.UINT4)
    dtype, unsigned = element_type(code)
    return Value(build.splat(expr.const(0, dtype)), unsigned)


def initializer(tensor: TensorProto, folder: Path | None) -> Value:
    like = zero(tensor.data_type)
    data = _contents(tensor, folder).astype(like.numpy, copy=False)
    return like.holding(build.constant(data, text(tensor.name)))


def _contents(tensor: TensorProto, folder: Path | None) -> Array:
    """External data must lie inside the model's folder."""
    try:
        if tensor.data_location == TensorProto.EXTERNAL:
            _check_location(tensor, folder)
        if min(tensor.dims, default=0) < 0:
            raise ValueError("an extent is negative")
        return np.asarray(onnx.numpy_helper.to_array(tensor, str(folder)))
    except (ValueError, TypeError, OSError, OverflowError, onnx.checker.ValidationError) as error:
        raise SourceError(f"its {list(tensor.dims)} elements cannot be read: {error}") from None


def attribute(proto: AttributeProto, folder: Path | None) -> Any:
    match proto.type:
        case AttributeProto.STRING:
            return text(proto.s)
        case AttributeProto.STRINGS:
            return [text(string) for string in proto.strings]
        case AttributeProto.TENSOR:
            return initializer(proto.t, folder)
        case (
            AttributeProto.INT | AttributeProto.INTS | AttributeProto.FLOAT | AttributeProto.FLOATS
        ):
            return onnx.helper.get_attribute_value(proto)
    raise SourceError(f"the attribute {text(proto.name)!r} is not supported")


def _check_location(tensor: TensorProto, folder: Path | None) -> None:
    location = text({entry.key: entry.value for entry in tensor.external_data}.get("location", ""))
    if folder is None:
        raise SourceError(f"its data is in the file {location!r}: give the path of the model")
    path = (folder / location).resolve()
    if not path.is_relative_to(folder.resolve()):
        raise SourceError(f"its data file {location!r} must be inside the model's folder")
    if not path.is_file():
        raise SourceError(f"its data file {location!r} is missing: put it beside the model")
