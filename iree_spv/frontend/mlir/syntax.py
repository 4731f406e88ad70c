"""What the parser makes: types, attributes and operations, in MLIR's generic form."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from iree_spv.dtypes import DType
from iree_spv.errors import SourceError
from iree_spv.frontend.mlir.cursor import Place
from iree_spv.ir.graph import MAX_ELEMENTS, MAX_RANK
from iree_spv.sizes import same, typical

T = TypeVar("T")

DYNAMIC = -(2**63)  # In a list of sizes or offsets: the next operand gives this entry.
BUFFER_VIEW, FENCE = "!hal.buffer_view", "!hal.fence"  # IREE passes arguments as these.
ELEMENTS = {dtype.value: dtype for dtype in DType} | {
    f"{sign}i{bits}": DType(f"i{bits}") for sign in "su" for bits in (8, 16, 32, 64)
}


@dataclass(frozen=True)
class Type:
    """A scalar (no shape), a tensor, a memref or a vector. Any other type is all in `element`."""

    element: str
    shape: tuple[int | None, ...] | None = None
    container: str = "tensor"
    layout: str = field(default="", compare=False)  # A memref's, with its memory space, as written.

    def __str__(self) -> str:
        if self.shape is None:
            return self.element
        extents = "".join(f"{'?' if extent is None else extent}x" for extent in self.shape)
        return f"{self.container}<{extents}{self.element}{self.layout}>"

    @property
    def dtype(self) -> DType:
        if self.element not in ELEMENTS or self.container == "vector":
            if self.element.startswith("!torch."):
                remedy = "have torch-mlir lower it, with output_type='linalg-on-tensors'"
                raise SourceError(f"type {self} is not supported; {remedy}")
            listed = ", ".join(map(str, DType))
            if self.element not in ELEMENTS and self.shape is not None:
                remedy = f"convert its elements from {self.element} to one of {listed}"
            else:
                remedy = f"expected a scalar, or a ranked tensor or memref, of {listed}"
            raise SourceError(f"type {self} is not supported; {remedy}")
        return ELEMENTS[self.element]

    @property
    def is_memref(self) -> bool:
        return self.container == "memref"

    @property
    def unsigned(self) -> bool:
        return self.element.startswith("ui")

    def admits(self, shape: Sequence[int]) -> bool:
        own = self.shape or ()
        return len(own) == len(shape) and all(
            declared is None or same(declared, extent)
            for declared, extent in zip(own, shape, strict=True)
        )


@dataclass(frozen=True)
class FunctionType:
    inputs: tuple[Type, ...]
    results: tuple[Type, ...]


@dataclass(frozen=True)
class AffineMap:
    """Each result is in postfix order: integers, names, and + - * floordiv ceildiv mod."""

    dimensions: tuple[str, ...]
    symbols: tuple[str, ...]
    results: tuple[tuple[int | str, ...], ...]

    def evaluate(
        self, values: Sequence[T], constant: Callable[[int], T], apply: Callable[[str, T, T], T]
    ) -> tuple[T, ...]:
        """The results for values of the dimensions and symbols, in the caller's arithmetic."""
        named = dict(zip(self.dimensions + self.symbols, values, strict=True))
        stack: list[T] = []
        for result in self.results:
            for item in result:
                if isinstance(item, int):
                    stack.append(constant(item))
                elif item in named:
                    stack.append(named[item])
                else:
                    stack[-2:] = [apply(item, *stack[-2:])]
        return tuple(stack)


@dataclass(frozen=True)
class Opaque:
    """An attribute that is not looked into, such as `#linalg.iterator_type<parallel>`."""

    name: str
    body: str = ""


@dataclass(frozen=True)
class Location:
    """Of a `loc(...)`, only the name that it gives to a layer is kept."""

    name: str


@dataclass(frozen=True)
class Resource:
    """A `dense_resource`, whose bytes come at the end of the file."""

    name: str
    type: Type


@dataclass(frozen=True)
class NamedParameter:
    """A `#stream.parameter.named`, whose bytes are in a parameter archive."""

    scope: str
    key: str
    type: Type

    def __str__(self) -> str:
        return f"{self.scope[:80]!r}::" * bool(self.scope) + repr(self.key[:200])


@dataclass(frozen=True)
class Unreadable:
    """A constant of a type that is not supported. The value that it defines is refused."""

    type: Type


@dataclass(frozen=True, eq=False)
class Value:
    """An SSA value. Each use in the source refers to the one object."""

    name: str
    type: Type


@dataclass(frozen=True, eq=False)
class Region:
    """One block, whose terminator has become `yielded`."""

    arguments: tuple[Value, ...]
    operations: tuple[Operation, ...]
    yielded: tuple[Value, ...]
    end: Place
    span: tuple[int, int] = (0, 0)  # The offsets of its first op and of its closing brace.

    def walk(self) -> Iterator[Operation]:
        """Every operation, those in a region before the one that holds it."""
        for operation in self.operations:
            for region in operation.regions:
                yield from region.walk()
            yield operation


@dataclass(frozen=True, eq=False)
class Operation:
    """An operation under its current name, whichever syntax and spelling the source has."""

    name: str
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    attributes: dict[str, Any]
    regions: tuple[Region, ...]
    place: Place
    label: str
    spelling: str = ""  # The name as the source has it.
    # The memrefs among a structured op's outs. It has an unnamed result for each: the new contents.
    written: tuple[Value, ...] = ()
    span: tuple[int, int, int] = (0, 0, 0)  # The offsets of its start, its name and its end.


@dataclass(frozen=True)
class Definitions(Generic[T]):
    """Names in a file with several chunks or modules. Its own scope's wins, else the only one."""

    by_name: dict[str, dict[Hashable, T]] = field(default_factory=dict)

    def define(self, name: str, scope: Hashable, value: T, place: Place) -> None:
        if scope in self.by_name.setdefault(name, {}):
            raise place.error(f"{name!r} is defined twice; expected another name")
        self.by_name[name][scope] = value

    def all(self) -> list[T]:
        return [value for scopes in self.by_name.values() for value in scopes.values()]

    def find(self, name: str, scope: Hashable) -> T | None:
        found = self.by_name.get(name, {})
        return next(iter(found.values())) if len(found) == 1 else found.get(scope)


def check_size(shape: Sequence[int | None]) -> None:
    """Refuse a shape beyond the limits, before anything is allocated for it."""
    if len(shape) > MAX_RANK:
        raise SourceError(f"a tensor has rank {len(shape)}; the limit is {MAX_RANK}")
    if any(extent is not None and extent < 0 for extent in shape):
        raise SourceError(f"a tensor has shape {list(shape)}; expected no negative extent")
    if math.prod(typical(extent or 1) for extent in shape) > MAX_ELEMENTS:
        extents = "x".join("?" if extent is None else str(extent) for extent in shape)
        raise SourceError(f"a tensor of {extents} exceeds the limit of {MAX_ELEMENTS} elements")
