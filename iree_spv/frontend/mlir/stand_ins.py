"""Structured ops that stand for linalg ops whose shapes are not known.

A stand-in has the op's loops and maps, and gives a `?` an extent beyond any real one. What the
index algebra proves over those loops holds over the real ones, so the graph's rewrites apply.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from iree_spv.errors import SourceError
from iree_spv.frontend.mlir.archives import Archives
from iree_spv.frontend.mlir.body import Body
from iree_spv.frontend.mlir.frame import Frame, State
from iree_spv.frontend.mlir.ops import linalg
from iree_spv.frontend.mlir.program import EntryPoint
from iree_spv.frontend.mlir.site import Binding, Site
from iree_spv.frontend.mlir.syntax import Operation, Region
from iree_spv.ir import expr, named
from iree_spv.ir.graph import MAX_ELEMENTS, Input, Result, StructuredOp
from iree_spv.ir.model import SOURCE_NAMES

OPEN = MAX_ELEMENTS + 1  # The extent of a loop that a `?` decides.
OWN_BODIES = ("linalg.generic", "linalg.map", "linalg.reduce")  # A stand-in leaves these out.

_AMPLE = OPEN**2  # The extent of an axis that holds whatever indexes it.
Axes = Sequence[Sequence[str | None]]  # For each axis of each operand, the loop that it is.


def stand_ins(program: EntryPoint) -> dict[Operation, StructuredOp]:
    """For each op that is one structured op, in the order of the file."""
    frame, found = _BlindFrame(State(program, Archives()), program.entry), {}
    for body in sorted(program.bodies.values(), key=lambda body: body.span):
        for op in body.walk():
            if op.name not in linalg.OPS or op.name in ("linalg.index", "linalg.softmax"):
                continue
            try:
                made = _read(op, _shapes(op, _axes(op, frame)), frame)
            except SourceError as error:
                raise op.place.error(f"{op.name}: {error}") from None
            if len(made.operands) == len(op.operands) and not any(
                isinstance(access.tensor, Result) for access in made.operands
            ):
                marks = {**made.attributes, SOURCE_NAMES: (op.spelling, op.name)}
                found[op] = replace(
                    made, attributes=marks, label=op.label, location=op.place.location
                )
    return found


class _BlindFrame(Frame):
    def run(self, region: Region, arguments: Sequence[Binding], body: Body | None) -> list[Binding]:
        return [expr.const(0, value.type.dtype) for value in region.yielded]


def _read(op: Operation, shapes: Sequence[tuple[int, ...]], frame: Frame) -> StructuredOp:
    tensors = [Input(shape, x.type.dtype) for shape, x in zip(shapes, op.operands, strict=True)]
    bare = op if op.name in OWN_BODIES else replace(op, regions=())
    made = linalg.OPS[op.name].read(Site(bare, tensors, frame, None))
    result = made[0] if isinstance(made, Sequence) else made
    assert isinstance(result, Result)
    return result.op


def _axes(op: Operation, frame: Frame) -> Axes:
    if "indexing_maps" in op.attributes:
        maps = Site(replace(op, operands=()), [], frame, None).maps(len(op.operands))
        return [linalg.loop_axes(m, linalg.loop_names(m)) for m in maps]
    if row := named.ROWS.get(op.name):
        return [[name if name in row.loops else None for name in axes] for axes in row.operands]
    # The rest only permute and drop axes, so they accept one extent throughout.
    made = _read(op, [(2,) * len(x.type.shape or ()) for x in op.operands], frame)
    return [[index.name for index in access.indices] for access in made.operands]


def _shapes(op: Operation, axes: Axes) -> list[tuple[int, ...]]:
    declared = [value.type.shape or () for value in op.operands]
    if list(map(len, axes)) != list(map(len, declared)):
        raise SourceError(f"expected operands of the ranks {list(map(len, axes))}")
    operands = [list(zip(*pair, strict=True)) for pair in zip(axes, declared, strict=True)]
    static = {name: n for pairs in operands for name, n in pairs if name and n is not None}
    is_open = any(name and name not in static for pairs in operands for name, _ in pairs)

    def extent(name: str | None, size: int | None) -> int:
        if name:
            return static.get(name, OPEN) if size is None else size
        return _AMPLE if is_open or size is None else size

    return [tuple(extent(*pair) for pair in pairs) for pairs in operands]
