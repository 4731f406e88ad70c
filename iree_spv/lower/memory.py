"""Reads and writes: as wide as the index algebra allows, and always at a safe address."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from iree_spv.index import Index, as_index
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.kernel import ir
from iree_spv.kernel.ir import VECTOR_BYTES, FlatArray, Store
from iree_spv.lower.template import Point, Source, Template
from iree_spv.schedule.nest import Subloop
from iree_spv.sizes import divisor, is_fixed


def vector_width(offset: Index, subloop: Subloop) -> int:
    """How many values of a subloop, from an aligned one on, are neighbours at an aligned offset."""
    rest = offset - subloop.index
    return (
        1 if subloop.name in rest.variables else divisor(rest.divisor, rest.constant, subloop.size)
    )


def reader(
    value: Expr,
    subloops: Sequence[Subloop],
    vectors: Sequence[Subloop],
    sources: Mapping[Expr, Source] | None = None,
) -> Template:
    """A template whose `fetch`es become loads, a vector at a time along one of `vectors`."""

    def widen(e: Expr) -> Expr | None:
        offset = expr.index_of(e.args[0]) if e.op == "fetch" else None
        if offset is None:
            return None
        for subloop in vectors:
            # The last vector may end in the padding of a binding, which is less than 16 bytes.
            if (width := min(vector_width(offset, subloop), VECTOR_BYTES // e.dtype.itemsize)) > 1:
                start = expr.position(offset - subloop.index + subloop.index // width * width)
                whole = expr.node("fetch", e.dtype, (start,), e.attr, (width,))
                return expr.node("pick", e.dtype, (whole, expr.position(subloop.index % width)))
        return None

    return Template(expr.transform([value], widen)[0], subloops, sources, _finish)


def fetch(buffer: FlatArray, offset: Expr, version: int = 0) -> Expr:
    """A read that may be out of range, and whose width is still open."""
    return expr.node("fetch", buffer.dtype, (offset,), (buffer, version))


def stores(
    buffer: FlatArray,
    offset: Index,
    value: Source,
    guard: Source,
    points: Sequence[Point],
    vectors: Sequence[Subloop],
) -> Iterator[Store]:
    """Write `value` at each point, neighbours along one of `vectors` together."""
    widths = [(vector_width(offset, subloop), subloop.name) for subloop in vectors]
    width, name = max(widths, default=(1, ""))
    width = min(width, max(VECTOR_BYTES // buffer.dtype.itemsize, 4))
    for point in points:
        lanes = [point]
        if width > 1:
            start = as_index(point[name]).constant
            if start % width:
                continue
            lanes = [{**point, name: start + lane} for lane in range(width)]
        guards = [guard(lane) for lane in lanes]
        first = offset.substitute({key: as_index(number) for key, number in point.items()})
        if width > 1 and len(set(guards)) == 1 and guards[0] is not expr.FALSE:
            whole = ir.vector([value(lane) for lane in lanes])
            yield Store(buffer, expr.position(first), whole, guards[0])
            continue
        for k, (lane, condition) in enumerate(zip(lanes, guards, strict=True)):
            if condition is not expr.FALSE:
                yield Store(buffer, expr.position(first + k), value(lane), condition)


def in_words(separate: Sequence[Store]) -> Iterator[Store]:
    """Narrow elements that fill a word go as one store, where each might need atomics.

    No two of the stores may write one element.
    """
    words: dict[object, dict[int, Store]] = {}
    for store in separate:
        count, offset = 4 // store.buffer.dtype.itemsize, expr.index_of(store.offset)
        lane = offset % count if offset and count > 1 and not store.value.shape else None
        if offset and lane and not lane.terms and is_fixed(lane.constant):
            words.setdefault((store.buffer, offset - lane, store.guard), {})[lane.constant] = store
        else:
            words[len(words)] = {0: store}
    for word in words.values():
        if len(word) > 1 and 0 in word and len(word) * word[0].buffer.dtype.itemsize == 4:
            yield replace(word[0], value=ir.vector([word[lane].value for lane in sorted(word)]))
        else:
            yield from word.values()


def gather(elements: Sequence[Expr]) -> Expr:
    """A vector of these scalars: the one that they came from, if they are all of it, in order."""
    first = elements[0]
    if len(elements) == 1:
        return first
    if first.op == "element" and first.args[0].shape == (len(elements),):
        source = first.args[0]
        if all(e is ir.element(source, k) for k, e in enumerate(elements)):
            return source
    return ir.vector(elements)


def _finish(e: Expr) -> Expr:
    if e.op == "pick":
        return ir.element(e.args[0], e.args[1].attr)
    if e.op != "fetch":
        return e
    (buffer, version), offset = e.attr, e.args[0]
    width = e.shape[0] if e.shape else 1
    known = expr.index_of(offset)
    if known is None or not known.is_within(buffer.size):
        # A negative offset is a huge unsigned one, so one `min` keeps both ends.
        last = expr.position((buffer.size - 1) // width * width)
        offset = expr.apply("minui", offset, last)
    return ir.load(buffer, offset, width, version)
