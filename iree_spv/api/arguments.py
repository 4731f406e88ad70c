"""Checks what a caller passes against a function's parameters. No value changes unannounced."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from iree_spv import sizes
from iree_spv.api import pictures
from iree_spv.bundle.patches import Images
from iree_spv.dtypes import COMPONENTS, Array, DType, as_array
from iree_spv.errors import InputError
from iree_spv.ir.model import Parameter, Shape
from iree_spv.sizes import Dim

Shapes: TypeAlias = Sequence[Sequence[int | Dim] | None] | Mapping[str | int, Sequence[int | Dim]]


def type_name(shape: Sequence[int | None], dtype: object) -> str:
    """A tensor's type as the command line spells it, such as `?x3xf32`."""
    return "".join(f"{_spelt(n)}x" for n in shape) + str(dtype)


def _spelt(extent: int | None) -> str:
    if extent is None or sizes.is_fixed(extent):
        return "?" if extent is None else str(extent)
    return "{}..{}".format(*sizes.bounds(extent))


def axis_size(parameters: Sequence[Parameter], position: int, axis: int, dim: Dim) -> int:
    """The size of one axis of an input, named for messages."""
    name = parameters[position].name
    is_unique = name and [it.name for it in parameters].count(name) == 1
    return sizes.symbol(f"{name if is_unique else f'input {position}'}.shape[{axis}]", dim)


def declared_type(parameter: Parameter) -> str:
    return type_name(parameter.shape, f"{'u' * parameter.unsigned}{parameter.dtype}")


def numpy_type(parameter: Parameter) -> np.dtype[Any]:
    return parameter.dtype.unsigned_numpy if parameter.unsigned else parameter.dtype.numpy


def describe(position: int, parameter: Parameter) -> str:
    return f"input {position}" + (f" ({parameter.name!r})" if parameter.name else "")


def check_count(function: str, parameters: Sequence[Parameter], count: int) -> None:
    if count != len(parameters):
        listed = ", ".join(f"{p.name!r}: {declared_type(p)}" for p in parameters)
        wanted = f"{len(parameters)} input{'s' * (len(parameters) != 1)}"
        raise InputError(f"{function!r} takes {wanted} ({listed}), but got {count}")


def in_order(
    function: str, parameters: Sequence[Parameter], inputs: Sequence[Any], named: Mapping[str, Any]
) -> list[Any]:
    """The inputs by position, followed by those that were given by name."""
    if len(inputs) == 1 and isinstance(inputs[0], Mapping):
        named = {**inputs[0], **named}
        inputs = []
    names = [parameter.name for parameter in parameters]
    for name in named:
        if names.count(name) != 1:
            raise InputError(f"{function!r} has no input {name!r}: its inputs are {names}")
        if name in names[: len(inputs)]:
            raise InputError(f"input {name!r} is given twice: by position and by name")
    rest = names[len(inputs) :] if named else []
    if missing := [name for name in rest if name not in named]:
        raise InputError(f"{function!r} also needs the inputs {missing}")
    check_count(function, parameters, len(inputs) + len(rest))
    return [*inputs, *(named[name] for name in rest)]


def check_shape(position: int, parameter: Parameter, shape: Shape) -> None:
    """Ranges are left to the bundle, which knows what the ops have made of them."""
    declared = parameter.shape
    if len(shape) != len(declared) or any(
        wanted is not None and wanted != extent and sizes.is_fixed(wanted)
        for wanted, extent in zip(declared, shape, strict=True)
    ):
        raise InputError(
            f"{describe(position, parameter)} has shape {'x'.join(map(_spelt, shape)) or '()'}, "
            f"but {declared_type(parameter)} was expected"
        )


def check_type(position: int, parameter: Parameter, dtype: np.dtype[Any], signless: bool) -> None:
    """`signless` lets an unsigned array stand for MLIR's integers, which have no sign."""
    wanted = numpy_type(parameter)
    if dtype.newbyteorder("=") == wanted:
        return
    if signless and (dtype.kind, wanted.kind) == ("u", "i") and dtype.itemsize == wanted.itemsize:
        return
    raise InputError(
        f"{describe(position, parameter)} holds {dtype.name}, but {declared_type(parameter)} was "
        f"expected: convert it to {wanted.name} first"
        + f", with white at {255 if parameter.unsigned else 1}"
        * parameter.is_image
    )


def to_array(position: int, parameter: Parameter, value: object, signless: bool) -> Array:
    """The value as an array of the parameter's own NumPy type."""
    if isinstance(value, int | float) and not isinstance(value, np.generic):
        array = _from_scalar(position, parameter, value, signless)
    elif parameter.is_image and pictures.is_picture(value):
        array = pictures.from_picture(value, numpy_type(parameter))
    else:
        try:
            array = as_array(value)
        except (TypeError, ValueError) as error:
            raise InputError(f"{describe(position, parameter)} is no array: {error}") from None
    if array.dtype.kind in "OSU":
        raise InputError(
            f"{describe(position, parameter)} is a {type(value).__name__}, "
            f"but an array of {declared_type(parameter)} was expected"
        )
    lacks_alpha = parameter.is_image and array.ndim > 1 and array.shape[2:] in ((), (1,), (3,))
    check_shape(position, parameter, (*array.shape[:2], COMPONENTS) if lacks_alpha else array.shape)
    check_type(position, parameter, array.dtype, signless)
    array = array.astype(numpy_type(parameter), copy=False)
    return pictures.with_alpha(array) if lacks_alpha else array


def _from_scalar(position: int, parameter: Parameter, value: float, signless: bool) -> Array:
    array = exactly([value], parameter.dtype, parameter.unsigned, signless)
    if array is None:
        wanted = declared_type(parameter)
        raise InputError(f"{describe(position, parameter)} is a number that {wanted} cannot hold")
    return array.reshape(())


def exactly(values: Sequence[float], dtype: DType, unsigned: bool, signless: bool) -> Array | None:
    """Python numbers as an array, or None if one does not fit. Floats round as literals do."""
    if dtype.is_float:
        try:
            wide = np.array(values, np.float64)
        except OverflowError:
            return None
        with np.errstate(over="ignore"):
            narrow = wide.astype(dtype.numpy)
        return None if (np.isinf(narrow) != np.isinf(wide)).any() else narrow
    low = 0 if unsigned or dtype is DType.i1 else -(2 ** (dtype.bits - 1))
    high = 2**dtype.bits + (0 if signless else low)
    if not all(isinstance(value, int) and low <= value < high for value in values):
        return None
    bits = np.array([value % 2**dtype.bits for value in values], dtype.unsigned_numpy)
    return bits if unsigned else bits.view(dtype.numpy)


def with_shapes(parameters: Sequence[Parameter], shapes: Shapes) -> tuple[Parameter, ...]:
    """The parameters with their open dimensions set, by name or by position."""
    if not isinstance(shapes, Mapping | Sequence):
        raise InputError("shapes must be a list with a shape per input, or a dict by name")
    names: list[object] = [parameter.name for parameter in parameters]
    result, given = list(parameters), set()
    for key, shape in shapes.items() if isinstance(shapes, Mapping) else enumerate(shapes):
        position = names.index(key) if names.count(key) == 1 else key
        if not isinstance(position, int) or not 0 <= position < len(names):
            raise InputError(f"a shape is given for input {key!r}, but the inputs are {names}")
        if shape is None:
            continue
        parameter = parameters[position]
        if position in given:
            raise InputError(f"two shapes are given for {describe(position, parameter)}: drop one")
        given.add(position)
        if not isinstance(shape, Sequence) or not all(
            isinstance(it, Dim) or (isinstance(it, numbers.Integral) and it >= 0) for it in shape
        ):
            wrong = f"the shape of {describe(position, parameter)} is {shape!r}"
            raise InputError(f"{wrong}, but a tuple of extents and Dims was expected")
        extents = tuple(
            axis_size(parameters, position, axis, it) if isinstance(it, Dim) else int(it)
            for axis, it in enumerate(shape)
        )
        check_shape(position, parameter, extents)
        result[position] = replace(parameter, shape=extents)
    return tuple(result)


def of_any_size(parameters: Sequence[Parameter], images: Images) -> list[Parameter]:
    """The parameters with the axes open along which images are cut into patches."""
    result = list(parameters)
    for position, axes in images.items():
        shape = [None if axis in axes else n for axis, n in enumerate(result[position].shape)]
        result[position] = replace(result[position], shape=tuple(shape))
    return result


def fixed_shapes(parameters: Sequence[Parameter]) -> list[Shape]:
    """The parameters' shapes, which must leave a call nothing to decide but sizes in a range."""
    for position, parameter in enumerate(parameters):
        if parameter.decides_shapes:
            raise InputError(
                f"the contents of {describe(position, parameter)} decide shapes, so the program "
                "is compiled when it is called: pass that input, or fix it with --constant "
                "(constants= in Python)"
            )
        if None in parameter.shape:
            raise InputError(
                f"{describe(position, parameter)} is {declared_type(parameter)}: give its shape "
                "with --shape (shapes= in Python), where an extent may be a range like 32..1280"
                + "; for an image, that of its tensor, like 1x3xHxW"
                * parameter.is_image
            )
    return [tuple(n for n in parameter.shape if n is not None) for parameter in parameters]
