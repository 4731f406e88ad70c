"""Stable sorting and top-k, without a store to a computed address.

Short runs are sorted by counting each element's rank. Runs are then merged in pairs, and each
element of a merged run finds its source by bisection. A top-k keeps `k` elements of each run.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from iree_spv import sizes
from iree_spv.dtypes import DType
from iree_spv.frontend.layers import algebra, movement
from iree_spv.frontend.layers.lookup import Table, at, generate, iota, take_along
from iree_spv.frontend.layers.scalar import Scalar
from iree_spv.frontend.layers.value import Value, apply, require
from iree_spv.index import Index, as_index, ceil_div, maximum, minimum
from iree_spv.ir import build, expr
from iree_spv.ir.graph import Access, Loop, StructuredOp
from iree_spv.sizes import is_fixed, largest, smallest, typical

_MAX_COMPARISONS = 1 << 22  # Spent on counting ranks: longer runs save dispatches of merging,
_RUN_LENGTHS = (16, 1024)  # within these bounds.
_MIN_PRUNED = 1 << 15  # Elements from which it pays to look for the best blocks first,
_MIN_BLOCK = 8  # if the blocks can be this long.


def top_k(x: Value, k: int, axis: int, largest: bool = True) -> tuple[Value, Value]:
    """The `k` largest or least elements along an axis, in order, and their positions as i32.

    Equal elements keep their order. A NaN is larger than any number.
    """
    axis = x.axis(axis)
    require(0 <= k <= x.shape[axis], f"k is {k}, but axis {axis} of {x} has {x.shape[axis]}")
    others = [number for number in range(x.rank) if number != axis]
    if not k or not x.tensor.size:
        shape = [k if number == axis else n for number, n in enumerate(x.shape)]
        return x.filled(0, shape), Value(build.splat(expr.const(0, DType.i32), shape))
    keys = apply(lambda element: ~key_of(element) if largest else key_of(element), x)
    rows = movement.reshape(movement.transpose(keys, [*others, axis]), [-1, x.shape[axis]])
    found = movement.reshape(_positions_of_least(rows, k), [*[x.shape[n] for n in others], k])
    positions = movement.transpose(found, [*range(axis), x.rank - 1, *range(axis, x.rank - 1)])
    return take_along(x, positions, axis), positions


def sort(keys: Value, k: int) -> tuple[Value, Value]:
    """The `k` least of each row of a matrix of signed integers, and their positions as i32."""
    rows, extent = keys.shape
    shortest, longest = _RUN_LENGTHS
    length = min(
        max(_MAX_COMPARISONS // typical(keys.tensor.size), shortest), longest, largest(extent)
    )
    keys, positions = _sorted_runs(_blocks(keys, length), sizes.minimum(k, length))
    while largest(keys.shape[1]) > 1:
        length *= 2
        keys, positions = _merged_runs(keys, positions, sizes.minimum(k, length))
    return movement.reshape(keys, [rows, k]), movement.reshape(positions, [rows, k])


def bisect(
    shape: Sequence[int],
    low: Index | int,
    high: Index | int,
    holds: Callable[[Scalar, Table], Scalar],
    keys: Value,
) -> Value:
    """The last i32 in `(low, high]` for which the monotonic `holds(number, keys)` does, else `low`.

    There is one search for each `build.point(shape)`. It is a loop: drivers take many times as
    long to compile it unrolled.
    """
    (start,) = generate(shape, lambda: [at(low)])
    bits = max(largest(as_index(high).high - as_index(low).low).bit_length(), 1)
    step, found = Loop("step", bits, is_reduction=True), Scalar(expr.arg(0, DType.i32))
    tried = found + at(1 << bits - 1).call("shrui", at(step.index))
    is_better = tried.compare("le", at(high)).call("andi", holds(tried, Table(0, keys)))
    op = StructuredOp(
        "linalg.generic",
        (*build.parallel_loops(shape), step),
        (),
        (Access(start.tensor, build.point(shape)),),
        (tried.where(is_better, found).expr,),
        (keys.tensor,),
    )
    return Value(op.result)


def key_of(x: Scalar) -> Scalar:
    """A signed integer of 32 or 64 bits that orders as `x` does."""
    dtype = DType.i64 if x.dtype.bits == 64 else DType.i32
    sign = -(1 << dtype.bits - 1)
    if not x.dtype.is_float:
        key = x.to(dtype)
        return key.call("xori", sign) if x.unsigned else key
    bits, infinity = (Scalar(expr.cast("bitcast", v.expr, dtype)) for v in (x, x.like(math.inf)))
    magnitude = bits.call("andi", ~sign)
    return (infinity + 1).where(magnitude > infinity, (-magnitude).where(bits < 0, magnitude))


def _greatest(dtype: DType) -> int:
    return (1 << dtype.bits - 1) - 1


def _blocks(keys: Value, length: int) -> Value:
    """Each row cut into blocks. The padding comes last in a stable sort."""
    rows, extent = keys.shape
    padded = movement.pad(keys, [0, 0], [0, -extent % length], keys.filled(_greatest(keys.dtype)))
    return movement.reshape(padded, [rows, -1, length])


def _positions_of_least(keys: Value, k: int) -> Value:
    """The `k` least keys lie in the `k` blocks with the least minima, so only those are sorted."""
    rows, extent = keys.shape
    length = math.isqrt(typical(extent) // k) if is_fixed(k) else 0
    if (
        typical(keys.tensor.size) < _MIN_PRUNED
        or length < _MIN_BLOCK
        or smallest(extent) < k * length
    ):
        return sort(keys, k)[1]
    blocks = _blocks(keys, length)
    _, best = sort(movement.reshape(algebra.reduce(blocks, [2], "min"), [rows, -1]), k)
    in_order, _ = sort(best, k)
    shape = [rows, k, length]
    row, _, offset = build.point(shape)

    def candidate(block: Scalar, table: Table) -> list[Scalar]:
        position = block * length + at(offset)
        key = table[row, position].where(position < extent, _greatest(keys.dtype))
        return [key, position]

    made = generate(shape, candidate, [movement.reshape(in_order, [rows, k, 1])], [keys])
    candidates, positions = (movement.reshape(value, [rows, -1]) for value in made)
    return take_along(positions, sort(candidates, k)[1], 1)


def _sorted_runs(keys: Value, kept: int) -> tuple[Value, Value]:
    """The first `kept` keys of each block in order, and their positions in the row."""
    rows, count, length = keys.shape
    pairs = [rows, count, length, length]

    def precedes(own: Scalar, other: Scalar, place: Scalar, other_place: Scalar) -> Scalar:
        is_before = other.compare("le", own).where(other_place < place, other < own)
        return is_before.to(DType.i32)

    own, other = (movement.reshape(keys, [rows, count, *s]) for s in ([length, 1], [1, length]))
    ranks = algebra.reduce(apply(precedes, own, other, iota(pairs, 2), iota(pairs, 3)), [3], "add")
    pairs[2] = kept
    matches = apply(
        lambda rank, wanted, place: place.where(rank.compare("eq", wanted), 0),
        movement.reshape(ranks, other.shape),
        iota(pairs, 2),
        iota(pairs, 3),
    )
    places = movement.squeeze(algebra.reduce(matches, [3], "add"), [3])
    row, run, _ = build.point(places.shape)

    def entry(place: Scalar, table: Table) -> list[Scalar]:
        return [table[row, run, place], place + at(run * length)]

    ordered, positions = generate(places.shape, entry, [places], [keys])
    return ordered, positions


def _merged_runs(keys: Value, positions: Value, kept: int) -> tuple[Value, Value]:
    """The first `kept` entries of each pair of sorted runs. A tie goes to the left run."""
    rows, count, length = keys.shape
    shape = [rows, ceil_div(count, 2), kept]
    row, pair, place = build.point(shape)
    has_right = Scalar(expr.within(2 * pair + 1, count))

    def heads(key: Table, left: Scalar, right: Scalar) -> tuple[Scalar, Scalar]:
        """A key of each run."""
        other = key[row, 2 * pair + 1, right].where(has_right, _greatest(keys.dtype))
        return key[row, 2 * pair, left], other

    def is_taken(count: Scalar, key: Table) -> Scalar:
        """Whether at least that many of the entries before this one come from the left run."""
        left, right = heads(key, count - 1, at(place) - count)
        return left.compare("le", right)

    def entry(taken: Scalar, key: Table, position: Table) -> list[Scalar]:
        rest = at(place) - taken
        left, right = heads(key, taken, rest)
        is_least = left.compare("le", right).call("ori", rest.compare("ge", length))
        is_left = is_least.call("andi", taken < length)
        source = at(2 * pair).where(is_left, at(2 * pair + 1))
        return [left.where(is_left, right), position[row, source, taken.where(is_left, rest)]]

    taken = bisect(shape, maximum(place - length, 0), minimum(place, length), is_taken, keys)
    merged, sources = generate(shape, entry, [taken], [keys, positions])
    return merged, sources
