"""Layers that keep as many elements as the data says: by a mask, or by suppressing overlaps."""

from __future__ import annotations

from collections.abc import Sequence

from iree_spv.dtypes import DType
from iree_spv.frontend.layers import counted, movement, scanning, sorting
from iree_spv.frontend.layers.lookup import Table, at, generate, iota
from iree_spv.frontend.layers.scalar import Scalar
from iree_spv.frontend.layers.value import Value, apply, cast
from iree_spv.ir import build, expr
from iree_spv.ir.graph import NO_KEY, Access, Empty, Loop, Selection

_CORNERS = 4  # A box's features: its least and greatest coordinates, then the threshold.


def positions_of_true(mask: Value) -> tuple[Value, Value]:
    """For a vector of booleans: where those that hold are, as i32, and how many they are."""
    owners, _, count = _laid_end_to_end(cast(mask, DType.i32), mask.shape[0])
    return owners, count


def suppress_overlaps(
    corners: Sequence[Value], scores: Value, admitted: Value, threshold: Value, most: int
) -> Value:
    """Non-maximum suppression: a row of batch, class and box, as i32, for each box that is kept.

    The boxes' four corner coordinates have the axes batch and box, and `scores` and `admitted`
    have the classes between those. Of each class, at most `most` are kept, the best first.
    """
    batches, classes, boxes = scores.shape
    keys = apply(lambda s, ok: (~sorting.key_of(s)).where(ok, NO_KEY), scores, admitted)
    columns = [*corners, movement.broadcast(threshold, [batches, boxes])]
    # As bits, so that no lower precision applies to them.
    features = apply(lambda x: _bits(x, DType.i32), movement.stack(columns, 2))
    shape = (batches, classes, most)
    batch, kind, _ = build.point(shape)
    own, picked = (Scalar(expr.arg(k, DType.i32)) for k in range(2))
    key = Table(0, keys)[batch, kind, own]
    a, b = (
        [_bits(Table(1, features)[batch, box, k], DType.f32) for k in range(_CORNERS + 1)]
        for box in (own, picked)
    )
    selection = Selection(
        "selection",
        (*build.parallel_loops(shape), Loop("candidate", boxes, is_reduction=True)),
        (),
        tuple(Access(Empty(shape, DType.i32), build.point(shape)) for _ in range(2)),
        (key.expr, _overlaps(a, b).expr),
        (keys.tensor, features.tensor),
    )
    # The picks are only ever looked up, so nothing is fused into their kernel.
    picks = Value(selection.results[0])
    batch, kind = build.point(shape[:2])
    last = sorting.bisect(shape[:2], -1, most - 1, lambda k, t: t[batch, kind, k] >= 0, picks)
    lengths = movement.reshape(apply(lambda k: k + 1, last), [-1])
    rows, ranks, count = _laid_end_to_end(lengths, batches * classes * most)

    def entry(row: Scalar, rank: Scalar, column: Scalar, table: Table) -> list[Scalar]:
        batch, kind = row / classes, row.call("rem", classes)
        return [batch.where(column < 1, kind.where(column < 2, table[batch, kind, rank]))]

    size = [rows.shape[0], 3]
    operands = [movement.along(rows, 0, 2), movement.along(ranks, 0, 2), iota(size, 1)]
    return counted.counted(generate(size, entry, operands, [picks])[0], 0, count)


def _overlaps(a: Sequence[Scalar], b: Sequence[Scalar]) -> Scalar:
    """Whether the intersection over the union exceeds the threshold, rounded as in onnxruntime."""
    sides = [a[k + 2].call("min", b[k + 2]) - a[k].call("max", b[k]) for k in range(2)]
    areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)]
    common = sides[0] * sides[1]
    ratio = common / (areas[0] + areas[1] - common)
    return ((sides[0] > 0) & (sides[1] > 0) & (ratio > b[_CORNERS])).to(DType.i32)


def _bits(x: Scalar, dtype: DType) -> Scalar:
    return Scalar(expr.cast("bitcast", x.expr, dtype))


def _laid_end_to_end(lengths: Value, most: int) -> tuple[Value, Value, Value]:
    """For runs of these lengths: the run of each place, the place within that, and their sum."""
    runs = lengths.shape[0]
    starts = scanning.scan(
        movement.pad(lengths, [1], [0], lengths.filled(0)), 0, lambda a, b: expr.apply("addi", a, b)
    )
    place = at(build.point([most])[0])
    owners = sorting.bisect([most], 0, runs - 1, lambda k, table: table[k,] <= place, starts)
    (ranks,) = generate([most], lambda run, table: [place - table[run,]], [owners], [starts])
    return owners, ranks, movement.reshape(movement.take(starts, {0: movement.Span(runs, 1)}), ())
