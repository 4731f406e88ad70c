"""The symbolic arrays that `iree_spv.ops` works on, and the model that a set of them makes."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from iree_spv.dtypes import DType, as_array
from iree_spv.errors import InputError
from iree_spv.frontend.layers import algebra
from iree_spv.frontend.layers.scalar import Scalar
from iree_spv.frontend.layers.value import Value, constant, require
from iree_spv.ir.graph import Graph, Input, Port, producers
from iree_spv.ir.model import Model, Parameter

Operand: TypeAlias = "Symbol | ArrayLike"


@dataclass(frozen=True, eq=False, repr=False)
class Argument(Input):
    """An input that remembers its sign and when it was made."""

    unsigned: bool = False
    serial: int = field(default_factory=itertools.count().__next__)


def _operator(
    combine: Callable[[Value, Value], Value], reflected: bool = False
) -> Callable[[Symbol, Operand], Symbol]:
    def method(self: Symbol, other: Operand) -> Symbol:
        return Symbol(combine(*(as_values(other, self) if reflected else as_values(self, other))))

    return method


def _elementwise(formula: Callable[[Scalar, Scalar], Scalar]) -> Callable[[Value, Value], Value]:
    return lambda a, b: algebra.arithmetic(formula, a, b)


def _true_divide(a: Scalar, b: Scalar) -> Scalar:
    return a.call("divf", b)


class Symbol:
    """An array that a program will compute. It has a shape and a type, and no contents yet."""

    __array_ufunc__ = None  # Makes NumPy leave `array + symbol` to the methods below.

    def __init__(self, value: Value) -> None:
        self._value = value

    @property
    def shape(self) -> tuple[int, ...]:
        return self._value.shape

    @property
    def dtype(self) -> str:
        """The element type, such as "f32" or "u8"."""
        return self._value.type

    __add__ = _operator(_elementwise(operator.add))
    __sub__ = _operator(_elementwise(operator.sub))
    __mul__ = _operator(_elementwise(operator.mul))
    __truediv__ = _operator(_elementwise(_true_divide))
    __matmul__ = _operator(algebra.matmul)
    __radd__ = _operator(_elementwise(operator.add), reflected=True)
    __rsub__ = _operator(_elementwise(operator.sub), reflected=True)
    __rmul__ = _operator(_elementwise(operator.mul), reflected=True)
    __rtruediv__ = _operator(_elementwise(_true_divide), reflected=True)
    __rmatmul__ = _operator(algebra.matmul, reflected=True)

    def __neg__(self) -> Symbol:
        return Symbol(algebra.arithmetic(operator.neg, self._value))

    def __repr__(self) -> str:
        return f"Symbol({self._value})"


def as_values(*operands: Operand) -> list[Value]:
    """The operands of one op. Arrays and numbers are copied, in the type of the first symbol."""
    first = next((x._value for x in operands if isinstance(x, Symbol)), None)
    return [x._value if isinstance(x, Symbol) else _constant(x, first) for x in operands]


def _constant(operand: Any, like: Value | None) -> Value:
    try:
        given = as_array(operand)
    except (TypeError, ValueError) as error:
        raise InputError(f"an operand is not an array of numbers: {error}") from None
    require(DType.of(given.dtype), f"expected a Symbol, an array or a number, not {operand!r:.60}")
    if like is None:
        return constant(given.astype(np.float32) if given.dtype == np.float64 else given.copy())
    with np.errstate(all="ignore"):
        data = given.astype(like.numpy)
    is_kept = like.dtype.is_float or np.array_equal(data, given)
    require(is_kept, f"a constant holds numbers that the other operand's {like.type} cannot hold")
    return constant(data)


def read_symbols(source: Symbol | Sequence[Symbol]) -> Model:
    """The function from the inputs that the symbols depend on, oldest first, to the symbols."""
    symbols = [source] if isinstance(source, Symbol) else list(source)
    is_valid = symbols and all(isinstance(symbol, Symbol) for symbol in symbols)
    require(is_valid, "expected a result of iree_spv.ops, or a tuple of them")
    results = [Port(f"output{k}", v.tensor, v.unsigned) for k, v in enumerate(as_values(*symbols))]
    ends = [port.tensor for port in results]
    tensors = {*ends, *(tensor for op in producers(ends) for tensor in op.tensors)}
    arguments = sorted((t for t in tensors if isinstance(t, Argument)), key=lambda t: t.serial)
    inputs = [Port(t.name or f"input{k}", t, t.unsigned) for k, t in enumerate(arguments)]
    names = [port.name for port in inputs]
    require(len(set(names)) == len(names), f"the inputs must have different names, not {names}")
    graph = Graph("main", tuple(inputs), tuple(results))
    parameters = [Parameter(p.name, p.tensor.dtype, p.tensor.shape, p.unsigned) for p in inputs]
    return Model(graph.name, tuple(parameters), lambda shapes, contents: graph)
