"""What the reader of one op works with, and the table that such readers are entered in."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias

from iree_spv.dtypes import DType
from iree_spv.errors import SourceError
from iree_spv.frontend import extents
from iree_spv.frontend.mlir.body import Body, element
from iree_spv.frontend.mlir.memory import MemRef
from iree_spv.frontend.mlir.syntax import DYNAMIC, AffineMap, Opaque, Operation, Region, Type
from iree_spv.ir import build
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Constant, StructuredOp, Tensor
from iree_spv.sizes import same_shape

# A scalar is an expression if it is known or belongs to a body, and otherwise a tensor of rank 0.
Datum: TypeAlias = Tensor | Expr
Binding: TypeAlias = Datum | MemRef  # What an SSA value stands for.
Reader: TypeAlias = Callable[["Site"], Binding | Sequence[Binding]]


class Frame(Protocol):
    """The function that an op stands in."""

    def run(
        self, region: Region, arguments: Sequence[Binding], body: Body | None
    ) -> list[Binding]: ...
    def call(self, name: str, arguments: Sequence[Binding], body: Body | None) -> list[Binding]: ...
    def speculate(self, region: Region, body: Body | None) -> list[Binding]: ...
    def check_write(self) -> None: ...
    def constant(self, attribute: Any) -> Datum: ...
    def global_value(self, name: str) -> Datum: ...
    def set_global(self, name: str, value: Datum) -> None: ...


@dataclass(frozen=True)
class Definition:
    """How an op is written (see `parser`) and read."""

    form: str
    read: Reader
    sized: bool = False  # Its scalar index operands decide shapes.
    folds: bool = False  # Known operands give known results.


class Table(dict[str, Definition]):
    def reads(self, names: str, form: str, **traits: bool) -> Callable[[Reader], Reader]:
        """Enter a function as the reader of the ops whose names are separated by spaces."""

        def enter(read: Reader) -> Reader:
            self.update(dict.fromkeys(names.split(), Definition(form, read, **traits)))
            return read

        return enter


class Site:
    """One op with the values of its operands, which a reader takes in order.

    Every method checks what it returns, as the generic syntax lets a file say anything.
    """

    def __init__(
        self, op: Operation, operands: Sequence[Binding], frame: Frame, body: Body | None
    ) -> None:
        self.op, self.frame, self.body = op, frame, body
        self.remaining = deque(zip((value.type for value in op.operands), operands, strict=True))

    @property
    def type(self) -> Type:
        """The type of the only result."""
        require(len(self.op.results) == 1, f"expected 1 result, found {len(self.op.results)}")
        return self.op.results[0].type

    def binding(self) -> Binding:
        require(bool(self.remaining), f"expected more than {len(self.op.operands)} operands")
        return self.remaining.popleft()[1]

    def take(self) -> Datum:
        """The next operand; of a memref, what it holds now."""
        return contents(self.binding())

    def view(self) -> MemRef:
        if not isinstance(view := self.binding(), MemRef):
            raise SourceError("expected a memref as the operand")
        return view

    def write(self, view: MemRef, tensor: Tensor) -> None:
        require(self.body is None, "a region cannot write to a memref; expected it to yield")
        self.frame.check_write()
        view.write(tensor)

    def take_all(self) -> list[Datum]:
        return [self.take() for _ in range(len(self.remaining))]

    def tensor(self) -> Tensor:
        return as_tensor(self.take())

    def tensors(self) -> list[Tensor]:
        return [as_tensor(datum) for datum in self.take_all()]

    def scalar(self, dtype: DType) -> Datum:
        if self.remaining:
            found = self.remaining[0][0]
            fits = found.shape is None and found.dtype is dtype
            require(fits, f"expected an operand of type {dtype}, found {found}")
        return self.take()

    def size(self) -> int:
        """An operand that must follow from constants and shapes."""
        value = measured(self.scalar(DType.index))
        if value is None:
            raise SourceError(
                "a size or offset depends on the data; expected one that follows from constants, "
                "shapes and integer arguments"
            )
        return extents.as_size(value)

    def sizes(self, name: str, count: int | None = None) -> tuple[int, ...]:
        """A list attribute, with operands in its dynamic places."""
        return tuple(self.size() if n == DYNAMIC else n for n in self.integers(name, count))

    def shape(self) -> tuple[int, ...]:
        """The result's shape, with operands in its dynamic places."""
        require(self.type.shape is not None, f"expected a tensor as the result, found {self.type}")
        return tuple(self.size() if n is None else n for n in self.type.shape or ())

    def attribute(self, name: str) -> Any:
        require(name in self.op.attributes, f"expected the attribute {name}")
        return self.op.attributes[name]

    def flag(self, name: str) -> bool:
        """A unit or a boolean attribute."""
        value = self.op.attributes.get(name, False)
        return bool(value.value if isinstance(value, Expr) else value)

    def integer(self, name: str) -> int:
        return _integer(self.attribute(name), name)

    def integers(self, name: str, count: int | None = None) -> tuple[int, ...]:
        """A list, or a dense attribute of rank 1."""
        values = as_integers(self.attribute(name), name)
        if count is not None and len(values) != count:
            raise SourceError(f"expected {count} entries in {name}, found {len(values)}")
        return values

    def word(self, name: str, default: str | None = None) -> str:
        """A string, a bare word, or what stands in the brackets of an enumeration."""
        if default is not None and name not in self.op.attributes:
            return default
        return as_word(self.attribute(name), name)

    def maps(self, count: int) -> tuple[AffineMap, ...]:
        maps = self.attribute("indexing_maps")
        fits = isinstance(maps, tuple) and all(isinstance(m, AffineMap) for m in maps)
        require(fits and len(maps) == count, f"expected {count} affine maps in indexing_maps")
        return tuple(maps)

    def evaluate(
        self, body: Body, arguments: Sequence[Expr], yields: Sequence[DType] = ()
    ) -> list[Expr]:
        """What the op's region yields: these types, or else one value for each output of `body`."""
        require(len(self.op.regions) == 1, f"expected 1 region, found {len(self.op.regions)}")
        (region,) = self.op.regions
        outputs = list(yields) or [access.tensor.dtype for access in body.outputs]
        for what, values, expected in (
            ("take", region.arguments, [argument.dtype for argument in arguments]),
            ("yield", region.yielded, outputs),
        ):
            found = [value.type for value in values]
            if [t.shape is None and t.dtype for t in found] != expected:
                lists = [", ".join(map(str, types)) for types in (expected, found)]
                raise SourceError(f"expected the region to {what} ({lists[0]}), found ({lists[1]})")
        return [body.scalar(contents(x)) for x in self.frame.run(region, arguments, body)]

    def annotated(self, op: StructuredOp) -> Sequence[Tensor]:
        """The op's results, once it has the source's unit attributes and those named `__...`."""
        marks: dict[str, Any] = {}
        for name, value in self.op.attributes.items():
            if name.startswith("__") and isinstance(value, Expr | int | str):
                marks[name] = value.value if isinstance(value, Expr) else value
            elif value is True:
                marks[name] = True
        return replace(op, attributes={**marks, **op.attributes}).results


def require(condition: object, message: str) -> None:
    if not condition:
        raise SourceError(message)


def contents(binding: Binding) -> Datum:
    return binding.read() if isinstance(binding, MemRef) else binding


def known(datum: Datum) -> Expr | None:
    """A scalar's value, if it is a constant."""
    if isinstance(datum, Constant) and not datum.shape:
        return element(datum, ())
    return datum if isinstance(datum, Expr) and datum.op == "const" else None


def measured(datum: Datum) -> Expr | None:
    """A scalar's value, if it follows from constants and run-time sizes."""
    if isinstance(datum, Expr):
        return datum if extents.is_measure(datum) else None
    found = None if datum.shape else measures(datum)
    return found[0] if found else known(datum)


def measures(tensor: Tensor) -> list[Expr] | None:
    """The elements of a tensor that was made of run-time sizes."""
    return extents.elements(tensor) if extents.holds_sizes(tensor) else None


def alike(left: Datum | MemRef, right: Datum | MemRef) -> bool:
    """Whether two values have one type, for an op that fails if they do not."""
    return left.dtype is right.dtype and same_shape(left.shape, right.shape)


def as_tensor(datum: Datum) -> Tensor:
    if isinstance(datum, Tensor):
        return datum
    require(measured(datum), "tensors cannot be made inside a region; expected scalar ops")
    return (
        build.splat(datum)
        if datum.op == "const"
        else extents.from_elements([datum], (), datum.dtype)
    )


def as_integers(attribute: Any, name: str) -> tuple[int, ...]:
    if isinstance(attribute, Constant) and len(attribute.shape) == 1 and attribute.size <= 1024:
        attribute = tuple(attribute.data.tolist())
    require(isinstance(attribute, tuple), f"expected {name} to be a list of integers")
    return tuple(_integer(entry, name) for entry in attribute)


def as_word(attribute: Any, name: str) -> str:
    require(isinstance(attribute, str | Opaque), f"expected {name} to be a name")
    return attribute.body if isinstance(attribute, Opaque) else str(attribute)


def _integer(attribute: Any, name: str) -> int:
    value = attribute.value if isinstance(attribute, Expr) else attribute
    require(type(value) is int, f"expected {name} to hold integers")
    return int(value)
