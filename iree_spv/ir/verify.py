"""Check that expressions and graphs are well formed. `flow` and `kernel` check theirs with this.

With IREE_SPV_VERIFY=1, as in the tests and the fuzzer, the compiler verifies after every stage. A
failure is a fault of the stage before, and never the user's.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from iree_spv.dtypes import DType
from iree_spv.index import Index
from iree_spv.ir import expr, semantics
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Graph, Input, Loop, StructuredOp
from iree_spv.ir.operations import OPERATIONS, Stage
from iree_spv.sizes import Size

VARIABLE = "IREE_SPV_VERIFY"


class Malformed(AssertionError):
    """A stage of the compiler made something that breaks the rules of its IR."""


def is_enabled() -> bool:
    return os.environ.get(VARIABLE) == "1"


def expect(holds: object, fault: str) -> None:
    if not holds:
        raise Malformed(fault)


@contextmanager
def inside(place: object) -> Iterator[None]:
    """Put the place before a failure's message."""
    try:
        yield
    except Malformed as error:
        raise Malformed(f"{place}: {error}") from None


def verify_expressions(roots: Iterable[Expr], stage: Stage) -> list[Expr]:
    """Check each node against its row of `OPERATIONS`, and return them all."""
    nodes = list(expr.walk(roots))
    allowed = {name for name, row in OPERATIONS.items() if stage in row.stages}
    attributes: set[tuple[str, object, type]] = set()  # Checked already; most are repeated.
    for e in nodes:
        if e.op not in allowed:
            raise Malformed(f"{e.op} has no row for {stage} in ir/operations.py")
        row = OPERATIONS[e.op]
        if row.operands not in (None, len(e.args)):
            raise Malformed(f"{e.op} takes {row.operands} operands, not {len(e.args)}")
        if (key := (e.op, e.attr, type(e.attr))) not in attributes:
            expect(_is_of(e.attr, row.attribute), f"{e.op} cannot have the attribute {e.attr!r}")
            attributes.add(key)
        if not _is_well_typed(e):
            raise Malformed(f"{e.op} cannot give {e.dtype} from {[str(a.dtype) for a in e.args]}")
    return nodes


def verify_variables(
    nodes: Iterable[Expr], indices: Iterable[Index], names: Collection[str]
) -> None:
    """Check that these indices, and those in the nodes, use only the named variables."""
    leaves = [e for e in nodes if not e.args]
    used = expr.index_variables(leaves).union(*(index.variables for index in indices))
    expect(used.issubset(names), f"the variables {sorted(used.difference(names))} are not bound")


def loop_names(loops: Collection[Loop]) -> set[str]:
    names = {loop.name for loop in loops}
    expect(len(names) == len(loops), "two loops have one name")
    return names


def verify_graph(graph: Graph) -> None:
    inputs = {port.tensor for port in graph.inputs}
    tensors = [t for op in graph.ops for t in op.tensors] + [p.tensor for p in graph.results]
    for tensor in tensors:
        expect(tensor in inputs or not isinstance(tensor, Input), f"{tensor} is no graph input")
    for op in graph.ops:
        with inside(op):
            _verify_op(op)


def _verify_op(op: StructuredOp) -> None:
    nodes = verify_expressions(op.body, Stage.GRAPH)
    verify_variables(nodes, [i for a in op.operands for i in a.indices], loop_names(op.loops))
    for access in op.operands:
        rank = len(access.indices)
        expect(rank == len(access.tensor.shape), f"{access.tensor} is accessed by {rank} indices")
    types = [result.dtype for result in op.results]
    expect([e.dtype for e in op.body] == types, "the body's types are not those of the results")
    arguments = {expr.arg(k, access.tensor.dtype) for k, access in enumerate(op.operands)}
    tables = {(k, table.dtype, len(table.shape)) for k, table in enumerate(op.tables)}
    for e in nodes:
        if e.op == "arg":
            expect(e in arguments, f"there is no operand {e.number} of {e.dtype}")
        elif e.op == "extract":
            fits = (e.number, e.dtype, len(e.args)) in tables
            expect(fits, f"there is no table {e.number} of {e.dtype} and rank {len(e.args)}")


def _is_of(value: object, kind: type | tuple[type, ...]) -> bool:
    if isinstance(kind, type):
        return isinstance(value, kind) or (kind is int and isinstance(value, Size))
    return isinstance(value, tuple) and len(value) == len(kind) and all(map(_is_of, value, kind))


def _is_well_typed(e: Expr) -> bool:
    types = [operand.dtype for operand in e.args]
    if e.op in semantics.ARITHMETIC:
        return set(types) == {e.dtype} and e.dtype.is_float == (e.op in semantics.FLOAT_OPS)
    if e.op in semantics.CASTS:
        kinds = semantics.CASTS[e.op]
        return (
            (types[0].is_float, e.dtype.is_float) == kinds
            if kinds
            else types[0].bits == e.dtype.bits
        )
    match e.op:
        case "cmpf" | "cmpi":
            is_float = e.op == "cmpf"
            known = semantics.FLOAT_PREDICATES if is_float else semantics.INTEGER_PREDICATES
            fits = types[0] is types[1] and types[0].is_float == is_float
            return fits and e.attr in known and e.dtype is DType.i1
        case "select":
            return types == [DType.i1, e.dtype, e.dtype]
        case "const":
            return bool(0 <= e.attr < 1 << e.dtype.bits)
        case "position":
            return e.dtype is DType.i32
        case "within":
            return e.dtype is DType.i1
        case "read" | "load" | "matrix_load" | "extract":
            return not any(dtype.is_float for dtype in types)
        case "vector":
            return set(types) == {e.dtype} and e.shape == (len(types),)
        case "element":
            return types == [e.dtype] and bool(e.args[0].shape) and e.number < e.args[0].shape[0]
    return True
