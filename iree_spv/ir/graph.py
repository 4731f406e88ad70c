"""Tensors, the one kind of op that makes them, and the graph that holds both.

Everything here is immutable and compared by identity. A tensor knows the op that made it, so a
graph is no more than its inputs and results.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from iree_spv import sizes
from iree_spv.counts import Count
from iree_spv.dtypes import Array, DType
from iree_spv.index import Index, variable
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr, describe, walk

MAX_RANK = 16
MAX_ELEMENTS = 2**31 - 1  # Shaders index with 32 bits.
NO_KEY = 2**31 - 1  # In a `Selection`, that of a candidate which is never picked.
STRATEGY = "__strategy"  # The attribute of an op that a strategy's step has selected.
PARTIAL = "__partial"  # That of an op whose sums may have any size, or need all their digits.
AMPLIFIED = "__amplified"  # That of an op whose last digit matters; see rewrites/amplification.py.
INEXACT = "__inexact"  # That of an op whose operands have an arbitrary last digit.
SMOOTH = "__smooth"  # That of an op that is no amplifier, though it compares or rounds.
INLINE = "__inline"  # That of an op that is computed wherever it is read, whatever that repeats.
KEEP = "__keep"  # That of an op that gets a buffer.
BARRIER = "util.optimization_barrier"  # The name of a copy that no constant is folded through.


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """An immutable array value: an `Input`, a `Constant`, an `Empty` or a `Result`."""

    shape: tuple[int, ...]
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def resized(self, size: Callable[[int], int]) -> Tensor:
        """The tensor with each run-time size replaced; a result's op stays as it is."""
        if sizes.is_fixed(*self.shape):
            return self
        new = replace(self, shape=tuple(map(size, self.shape)))
        if isinstance(new, Constant):
            return replace(new, data=np.broadcast_to(new.data, data_shape(new.shape)))
        return new

    def __repr__(self) -> str:
        return f"tensor<{'x'.join(map(str, (*self.shape, self.dtype)))}>"


@dataclass(frozen=True, eq=False, repr=False)
class Input(Tensor):
    """An argument of the program. A scalar is a tensor of rank 0."""

    name: str = ""


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Tensor):
    """Data known at compile time, of `dtype.numpy`. A splat is a view with all strides 0.

    Only a splat may have run-time sizes. Its data then has an extent of 1 in their places.
    """

    data: Array
    name: str = ""

    @property
    def is_splat(self) -> bool:
        return all(n == 1 or s == 0 for n, s in zip(self.shape, self.data.strides, strict=True))


@dataclass(frozen=True, eq=False, repr=False)
class Empty(Tensor):
    """A shape without contents. It reads as zeros."""


@dataclass(frozen=True, eq=False, repr=False)
class Result(Tensor):
    """A result of an op. Take it from `op.results`."""

    op: StructuredOp
    number: int


@dataclass(frozen=True)
class Loop:
    """One loop of an op. The name is an ASCII identifier, unique within the op."""

    name: str
    extent: int
    is_reduction: bool = False

    @property
    def index(self) -> Index:
        return variable(self.name, self.extent)

    @property
    def iterates(self) -> bool:
        """Whether it has several points, at some size at least."""
        return self.extent not in (0, 1)


@dataclass(frozen=True)
class Access:
    """The element of a tensor that a point of the loops touches.

    An input may be accessed out of range. That reads an arbitrary value, which the body must
    discard with a `select` on `within`: padding, concatenation and the like are written so.
    """

    tensor: Tensor
    indices: tuple[Index, ...]


@dataclass(frozen=True, eq=False, repr=False)
class StructuredOp:
    """Loops, an access per operand and a scalar body, with the meaning of `linalg.generic`.

    The results start as the tensors of `outputs`. At each point of the loops, `body[k]` replaces
    the element that `outputs[k]` accesses; `arg(i)` is the element of `operands[i]`.
    """

    name: str  # The op in the source's words, such as "linalg.matmul" or "tensor.pad".
    loops: tuple[Loop, ...]
    inputs: tuple[Access, ...]
    outputs: tuple[Access, ...]
    body: tuple[Expr, ...]
    tables: tuple[Tensor, ...] = ()  # What `extract` reads.
    attributes: Mapping[str, Any] = field(default_factory=dict)  # Never part of the meaning.
    label: str = ""  # The user's name for the layer: any text.
    location: str = ""  # For messages, such as "layer.mlir:3:8".
    # Or "f16" or "f16-fast". An f32 tensor may be stored in f16 unless the op that makes it, or
    # one that reads it, has "f32" here.
    precision: str = "f32"

    @cached_property
    def operands(self) -> tuple[Access, ...]:
        return self.inputs + self.outputs

    @cached_property
    def results(self) -> tuple[Result, ...]:
        starts = [access.tensor for access in self.outputs]
        return tuple(Result(t.shape, t.dtype, self, k) for k, t in enumerate(starts))

    @property
    def result(self) -> Result:
        (only,) = self.results
        return only

    @cached_property
    def divides(self) -> bool:
        return any(e.op == "divf" for e in walk(self.body))

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        """Every tensor that the op mentions."""
        return (*(access.tensor for access in self.operands), *self.tables)

    @cached_property
    def used_arguments(self) -> frozenset[int]:
        """The numbers of the operands whose elements the body uses."""
        return frozenset(e.number for e in walk(self.body) if e.op == "arg")

    @cached_property
    def has_sizes(self) -> bool:
        """Whether a run-time size has a part in it."""
        extents = [*(x.extent for x in self.loops), *(n for t in self.tensors for n in t.shape)]
        is_plain = all(index.is_fixed for access in self.operands for index in access.indices)
        return not (is_plain and sizes.is_fixed(*extents)) or expr.has_sizes(self.body)

    def resized(self, size: Callable[[int], int], new: dict[Tensor, Tensor]) -> StructuredOp:
        """The op with each run-time size replaced. `new` has its tensors so, and gains others."""
        for tensor in self.tensors:
            if tensor not in new:
                new[tensor] = tensor.resized(size)
        if not self.has_sizes:
            return self.with_tensors(new)

        def moved(access: Access) -> Access:
            return Access(new[access.tensor], tuple(i.resized(size) for i in access.indices))

        def attribute(value: Any) -> Any:
            return tuple(map(attribute, value)) if type(value) is tuple else size(value)

        return replace(
            self,
            loops=tuple(replace(loop, extent=size(loop.extent)) for loop in self.loops),
            inputs=tuple(map(moved, self.inputs)),
            outputs=tuple(map(moved, self.outputs)),
            body=expr.resized(self.body, size),
            tables=tuple(new[table] for table in self.tables),
            attributes={key: attribute(value) for key, value in self.attributes.items()},
        )

    @cached_property
    def uses(self) -> Counter[Tensor]:
        """Through how many operands the body reads each tensor."""
        return Counter(self.operands[k].tensor for k in self.used_arguments)

    def with_tensors(self, new: Mapping[Tensor, Tensor]) -> StructuredOp:
        """The same op on other tensors of the same types."""
        if not any(tensor in new for tensor in self.tensors):
            return self
        inputs, outputs = (
            tuple(Access(new.get(a.tensor, a.tensor), a.indices) for a in accesses)
            for accesses in (self.inputs, self.outputs)
        )
        tables = tuple(new.get(table, table) for table in self.tables)
        return replace(self, inputs=inputs, outputs=outputs, tables=tables)

    def __repr__(self) -> str:
        """The op as messages name it."""
        label = f" {self.label!r}" if self.label else ""
        return f"{self.name}{label}" + (f" at {self.location}" if self.location else "")


class Selection(StructuredOp):
    """Greedy selection, as in non-maximum suppression. A pick depends on all earlier ones, which no
    other op can say.

    The last parallel loop counts the picks of a row, and the reduction loop its candidates. In the
    body, `arg(0)` is a candidate's number and `arg(1)` that of a pick. `body[0]` is the candidate's
    key, and `body[1]` is not 0 if the two conflict. Each pick is the first candidate with the least
    key that is no earlier pick, conflicts with none, and whose key is not NO_KEY; else it is -1.
    The picks are the first result. The second is not used.
    """


@dataclass(frozen=True)
class Port:
    """An argument or a result as the caller sees it."""

    name: str
    tensor: Tensor
    unsigned: bool = False  # Whether NumPy holds its integers unsigned.
    is_image: bool = False  # HxWx4 pixels, in RGBA order.


@dataclass(frozen=True, eq=False)
class Graph:
    """A function. Each input's tensor is an `Input`, whose shape may have run-time sizes."""

    name: str
    inputs: tuple[Port, ...]
    results: tuple[Port, ...]
    counts: tuple[Count, ...] = ()

    @cached_property
    def ops(self) -> tuple[StructuredOp, ...]:
        """The ops that the results need, each after its producers."""
        return producers([port.tensor for port in self.results])

    def rewrite(self, rule: Callable[[StructuredOp], Sequence[Tensor] | None]) -> Graph:
        """Offer each op, already on rewritten operands, to `rule`; None keeps the op."""
        new: dict[Tensor, Tensor] = {}
        for old in self.ops:
            op = old.with_tensors(new)
            with sizes.blaming(op):
                results = rule(op) or op.results
            new.update((a, b) for a, b in zip(old.results, results, strict=True) if a is not b)
        ports = [replace(port, tensor=new.get(port.tensor, port.tensor)) for port in self.results]
        return replace(self, results=tuple(ports)) if new else self

    def with_tensors(self, new: Mapping[Tensor, Tensor]) -> Graph:
        """The graph with other tensors in the place of some of its inputs."""
        graph = self.rewrite(lambda op: op.with_tensors(new).results)
        ports = [replace(port, tensor=new.get(port.tensor, port.tensor)) for port in graph.results]
        return replace(graph, results=tuple(ports))

    def at(self, values: Mapping[str, int] | None = None) -> Graph:
        """The graph where each symbol has the value of its name, or by default its typical one."""
        size = sizes.at(values)
        new = {port.tensor: port.tensor.resized(size) for port in self.inputs}
        for op in self.ops:
            new.update(zip(op.results, op.resized(size, new).results, strict=True))
        inputs, results = (
            tuple(replace(it, tensor=new.get(it.tensor) or it.tensor.resized(size)) for it in ports)
            for ports in (self.inputs, self.results)
        )
        return replace(self, inputs=inputs, results=results)

    def at_shapes(self, shapes: Sequence[Sequence[int]]) -> Graph:
        """The graph whose symbols are read off these shapes of its inputs."""
        values = sizes.read_off([port.tensor.shape for port in self.inputs], shapes)
        return self.at(values) if values else self

    def __str__(self) -> str:
        names = {port.tensor: f"%in{k}" for k, port in enumerate(self.inputs)}
        lines = [f"graph {self.name!r}({', '.join(f'{n}: {t}' for t, n in names.items())})"]

        def name(tensor: Tensor) -> str:
            return names.get(tensor) or f"{type(tensor).__name__.lower()} {tensor}"

        for number, op in enumerate(self.ops):
            names.update((r, f"%t{number}" + f".{r.number}" * bool(r.number)) for r in op.results)
            loops = [f"{'reduce ' * x.is_reduction}{x.name}<{x.extent}" for x in op.loops]
            lines.append(f"  %t{number} = {op} over ({', '.join(loops)})")
            for k, access in enumerate(op.operands):
                lines.append(f"    arg{k} = {name(access.tensor)}{list(access.indices)}")
            lines += [f"    table {k} = {name(table)}" for k, table in enumerate(op.tables)]
            lines += [f"    {line}" for line in describe(op.body)]
        return "\n".join([*lines, "  return " + ", ".join(name(p.tensor) for p in self.results)])


def data_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of an array that is the same all along each axis of a run-time size."""
    return tuple(n if sizes.is_fixed(n) else 1 for n in shape)


def producers(tensors: Sequence[Tensor]) -> tuple[StructuredOp, ...]:
    """The ops that these tensors depend on, each after its own producers."""
    order: list[StructuredOp] = []
    seen: set[StructuredOp] = set()
    stack = [(t.op, False) for t in reversed(tensors) if isinstance(t, Result)]
    while stack:
        op, expanded = stack.pop()
        if expanded:
            order.append(op)
        elif op not in seen:
            seen.add(op)
            stack.append((op, True))
            stack += [(t.op, False) for t in reversed(op.tensors) if isinstance(t, Result)]
    return tuple(order)
