"""The symbolic arrays that `iree_spv.ops` works on, and the model that a set of them makes."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ParamSpec, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from iree_spv import sizes
from iree_spv.dtypes import Array, DType, as_array, is_tensor
from iree_spv.errors import InputError, SourceError
from iree_spv.frontend.fitting import fit
from iree_spv.frontend.layers import algebra
from iree_spv.frontend.layers.scalar import Scalar
from iree_spv.frontend.layers.value import Value, constant, require
from iree_spv.ir.graph import Graph, Input, Port, Tensor, producers
from iree_spv.ir.model import Model, Parameter, Shape
from iree_spv.sizes import Dim

Operand: TypeAlias = "Symbol | ArrayLike"
Arguments = ParamSpec("Arguments")

_SERIALS = itertools.count()


@dataclass(frozen=True, eq=False, repr=False)
class Argument(Input):
    """An input that remembers its sign and when it was made."""

    unsigned: bool = False
    serial: int = 0


@dataclass(frozen=True)
class _Step:
    """How a symbol with a range was made. A later op may narrow the range, and it is made again."""

    function: Callable[..., Symbol] | None  # None for an input.
    operands: Any  # The positional arguments, then pairs of a keyword and its value.
    serial: int = field(default_factory=_SERIALS.__next__)

    def run(self, change: Callable[[Any], Any]) -> Value:
        assert self.function
        positional, named = _mapped(change, self.operands)
        with sizes.blaming(f"the op {self.function.__name__}"):
            return self.function(*positional, **dict(named))._value


def recorded(function: Callable[Arguments, Symbol]) -> Callable[Arguments, Symbol]:
    """Lets an op take symbols with ranges."""

    @functools.wraps(function)
    def op(*positional: Arguments.args, **named: Arguments.kwargs) -> Symbol:
        operands = (positional, list(named.items()))
        found = [it for it in _leaves(operands) if isinstance(it, Symbol | sizes.Size)]
        if all(isinstance(it, Symbol) and not it._step for it in found):
            return function(*positional, **named)
        made = object.__new__(Symbol)
        made._step = _Step(function, _mapped(_copied, operands))
        try:
            made._value = made._step.run(
                lambda it: Symbol(it._value) if isinstance(it, Symbol) else it
            )
        except (InputError, SourceError):
            model = _model([made])
            shapes = [tuple(n for n in it.shape if n is not None) for it in model.parameters]
            (port,) = fit(model, shapes, {}).results
            made._value = Value(port.tensor, port.unsigned)
        return made

    return op


def _operator(
    combine: Callable[[Value, Value], Value], reflected: bool = False
) -> Callable[[Symbol, Operand], Symbol]:
    @recorded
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
        self._step: _Step | None = None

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

    @recorded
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


def argument(shape: Sequence[int | Dim], dtype: DType, name: str, unsigned: bool) -> Symbol:
    serial = next(_SERIALS)
    extents = tuple(
        sizes.symbol(f"{name or f'input{serial}'}.shape[{axis}]", it) if isinstance(it, Dim) else it
        for axis, it in enumerate(shape)
    )
    made = Symbol(Value(Argument(extents, dtype, name, unsigned, serial), unsigned))
    made._step = None if sizes.is_fixed(*extents) else _Step(None, ((), ()))
    return made


def read_symbols(source: Symbol | Sequence[Symbol]) -> Model:
    """The function from the inputs that the symbols depend on, oldest first, to the symbols."""
    symbols = [source] if isinstance(source, Symbol) else list(source)
    is_valid = symbols and all(isinstance(symbol, Symbol) for symbol in symbols)
    require(is_valid, "expected a result of iree_spv.ops, or a tuple of them")
    model = _model(symbols, is_final=True)
    names = [parameter.name for parameter in model.parameters]
    require(len(set(names)) == len(names), f"the inputs must have different names, not {names}")
    return model


def _model(results: Sequence[Symbol], is_final: bool = False) -> Model:
    """Only a final model names its sizes after its parameters; until then users may hold them."""
    steps, ends, stack = dict[Symbol, _Step](), list[Tensor](), list(results)
    while stack:
        symbol = stack.pop()
        if symbol._step and symbol not in steps:
            steps[symbol] = symbol._step
            stack += [it for it in _leaves(symbol._step.operands) if isinstance(it, Symbol)]
        if not (symbol._step and symbol._step.function):
            ends.append(symbol._value.tensor)
    tensors = {*ends, *(tensor for op in producers(ends) for tensor in op.tensors)}
    arguments = sorted((t for t in tensors if isinstance(t, Argument)), key=lambda t: t.serial)
    names = [it.name or f"input{k}" for k, it in enumerate(arguments)]

    def specialize(shapes: Sequence[Shape], contents: Mapping[int, Array]) -> Graph:
        given = {
            old: replace(old, shape=tuple(shape))
            for old, shape in zip(arguments, shapes, strict=False)
            if not sizes.is_fixed(*old.shape)
        }
        values = _replayed(steps, given)
        inputs = [
            Port(name, given.get(it, it), it.unsigned)
            for name, it in zip(names, arguments, strict=True)
        ]
        made = [values.get(symbol) or symbol._value for symbol in results]
        ports = [Port(f"output{k}", it.tensor, it.unsigned) for k, it in enumerate(made)]
        return Graph("main", tuple(inputs), tuple(ports))

    def parameter(name: str, it: Argument) -> Parameter:
        shape = list(it.shape)
        for axis, extent in enumerate(shape):
            for own in sizes.symbols(extent) if is_final else ():
                shape[axis] = sizes.symbol(f"{name}.shape[{axis}]", own.dim)
        return Parameter(name, it.dtype, tuple(shape), it.unsigned)

    return Model("main", tuple(map(parameter, names, arguments)), specialize)


def _replayed(
    steps: Mapping[Symbol, _Step], given: Mapping[Argument, Argument]
) -> dict[Symbol, Value]:
    """The symbols' values, with other inputs in the place of those that have ranges."""
    values: dict[Symbol, Value] = {}
    extents = {
        own.name: extent
        for old, new in given.items()
        for size, extent in zip(old.shape, new.shape, strict=True)
        for own in sizes.symbols(size)
    }

    def operand(it: Any) -> Any:
        if isinstance(it, sizes.Size):
            is_known = all(own.name in extents for own in sizes.symbols(it))
            require(is_known, f"the size {it} is that of an input which the result does not read")
            return sizes.evaluate(it, extents)
        return Symbol(values.get(it) or it._value) if isinstance(it, Symbol) else it

    for symbol, step in sorted(steps.items(), key=lambda pair: pair[1].serial):
        if step.function:
            values[symbol] = step.run(operand)
        else:
            assert isinstance(symbol._value.tensor, Argument)
            values[symbol] = symbol._value.holding(given[symbol._value.tensor])
    return values


def _copied(operand: Any) -> Any:
    is_array = isinstance(operand, np.ndarray) or is_tensor(operand)
    return as_array(operand).copy() if is_array else operand


def _leaves(tree: Any) -> list[Any]:
    return [x for it in tree for x in _leaves(it)] if isinstance(tree, list | tuple) else [tree]


def _mapped(change: Callable[[Any], Any], tree: Any) -> Any:
    return [_mapped(change, it) for it in tree] if isinstance(tree, list | tuple) else change(tree)
