"""How an invocation gets each operand's element: by its own load, from a lane, or from a tile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter

from iree_spv.dtypes import DType
from iree_spv.errors import ConfigError
from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.stage import read_offsets, reads
from iree_spv.index import Index, Variable, as_index, delinearize, minimum, pick
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.kernel import ir
from iree_spv.lower import staging, swaps
from iree_spv.lower.memory import fetch
from iree_spv.lower.packing import Packing
from iree_spv.lower.scope import Scope
from iree_spv.lower.staging import StagedTile
from iree_spv.lower.template import Point, Source, Template, points
from iree_spv.schedule.model import Role
from iree_spv.schedule.nest import Subloop, TiledAxis, count
from iree_spv.sizes import is_fixed, largest


@dataclass(frozen=True)
class OperandReader:
    """An operand's element at each unrolled point."""

    element: Source
    fetched: Expr  # The element in terms of the nest's variables, as the inner loops get it.
    zeroed: frozenset[str] = frozenset()  # The reduction axes in whose overhang it is zero.
    stage: StagedTile | None = None


def with_negative_zeros(dispatch: Dispatch) -> Dispatch:
    """Literal zeros among the factors of a sum, such as padding, as -0.0; the sums are the same.

    lavapipe 22, which may run any target's bundle, takes 0.0 * x for 0.0 wherever it can see the
    zero, even if x is infinite or NaN.
    """

    def negated(value: Expr) -> Expr:
        if value.op == "select":
            return expr.select(value.args[0], *map(negated, value.args[1:]))
        is_zero = value.dtype.is_float and value is expr.const(0, value.dtype)
        return expr.const(-0.0, value.dtype) if is_zero else value

    factors = {e.attr for e in dispatch.product.plain_operands} if dispatch.product else set()
    operands = [
        replace(operand, value=negated(operand.value)) if number in factors else operand
        for number, operand in enumerate(dispatch.operands)
    ]
    return (
        dispatch
        if (new := tuple(operands)) == dispatch.operands
        else dispatch.with_root(operands=new)
    )


def read_operand(scope: Scope, number: int) -> OperandReader:
    schedule, operand = scope.schedule, scope.dispatch.operands[number]
    axes = [axis for axis in scope.nest.axes if not operand.loops.isdisjoint(axis.loop_names)]
    overhanging = [axis for axis in axes if axis.is_reduction and axis.guard is not expr.TRUE]
    value = scope.tiled(operand.element)
    is_packed = number in schedule.pack
    is_zero = is_packed and operand.element.op == "read"
    zeroed = frozenset(axis.name for axis in overhanging)
    if number in schedule.halo:
        stage, zeroed = staging.box(scope, number)
        return OperandReader(scope.template(stage.fetched), stage.fetched, zeroed, stage)
    if number in schedule.stage:
        order = sorted(axes, key=lambda axis: scope.tiles[number].ranks.get(axis.loop_names, -1))
        if is_packed:
            outer = _outer_subloops(axes)
            value = _pack(scope, value, outer + [axis.local for axis in order], axes, False)
        else:
            value = _with_last_row_repeated(scope, operand.element, axes)
        if not is_zero:
            inside = expr.all_of(axis.guard for axis in overhanging)
            value = expr.select(inside, value, expr.const(0, value.dtype))
        stage = staging.gathered(scope, number, value, order)
        return OperandReader(scope.template(stage.fetched), stage.fetched, zeroed, stage)
    if is_packed:
        value = _pack(scope, value, _order_of_use(axes, value.dtype), axes, True)
    zeroed = zeroed if is_zero else frozenset()
    indices = [scope.place(index.substitute(scope.nest.point)) for index in operand.indices]
    if any(axis.guard is not expr.TRUE for axis in axes):
        # The value was simplified for points inside the loops. A point in the overhang may have
        # the operand's indices in common with one of those, and yet another offset or guard.
        indices += map(scope.place, expr.indices_in([value]))
    is_shared = number in schedule.broadcast
    # Lanes that share an operand stand at different outputs, so only the reduction gives vectors.
    vectors = [subloop for axis in scope.nest.reduction for subloop in axis.with_role(Role.VECTOR)]
    template = scope.template(value, vectors=vectors if is_shared else None)
    key = _element_key(indices, template.subloops, is_packed)
    element, swapped = _once(template, key), swaps.swapped_subloop(scope)
    if is_shared and swapped and swapped.name in template.subloops:
        element = swaps.swapping(scope, swapped, element)
    elif is_shared:
        element = _share_among_lanes(scope, template, key)
    if template.subloops:  # Most points differ only in the others.
        element = _once(element, itemgetter(*template.subloops))
    fetched = scope.bound(value) if scope.dispatch.reads_local(value) else value
    return OperandReader(element, fetched, zeroed)


Key = Callable[[Point], tuple[int | Index, ...]]


def _with_last_row_repeated(scope: Scope, element: Expr, axes: Sequence[TiledAxis]) -> Expr:
    """The element in the nest's terms, with each row in the overhang standing for the last.

    That clamps a row once, before the reduction, in place of an address in every trip. It is done
    only if no address is then left to clamp, and not along an axis that is loaded as vectors.
    """
    plain, point = scope.tiled(element), dict(scope.point)
    for axis in axes:
        is_minor = any(it.stride(axis.local.name) == 1 for it in read_offsets(plain))
        if not (axis.is_reduction or is_minor):
            row = minimum(axis.coordinate, axis.extent - 1)
            indices = delinearize(row, [loop.extent for loop in axis.loops])
            point |= zip(axis.loop_names, indices, strict=True)
    (repeated,) = expr.substitute([element], point)
    offsets = [(expr.index_of(e.args[0]), scope.buffer(e.attr).size) for e in reads([repeated])]
    return repeated if all(it is not None and it.is_within(n) for it, n in offsets) else plain


def _element_key(indices: Sequence[Index], used: Sequence[str], is_packed: bool) -> Key:
    """A function of a point that is equal for points that read the same element of an operand.

    Neighbouring outputs share most of their window, so there are far fewer keys than points.
    """
    atoms = [atom for index in indices for atom, _ in index.terms]
    divided = {name for atom in atoms if not isinstance(atom, Variable) for name in atom.variables}
    whole = [name for name in used if is_packed or name in divided]
    sums = [
        [(n, c) for n in used if n not in whole and (c := i.coefficient(n)) != 0] for i in indices
    ]
    sums = [terms for terms in sums if terms]
    return lambda point: (
        *[point[name] for name in whole],
        *[sum([point[name] * c for name, c in terms]) for terms in sums],
    )


def _once(source: Source, key: Key) -> Source:
    found: dict[object, Expr] = {}

    def element(point: Point) -> Expr:
        own = key(point)
        return found.get(own) or found.setdefault(own, source(point))

    return element


def _share_among_lanes(scope: Scope, template: Template, key: Key) -> Source:
    """Each lane loads a different one of the vectors that all lanes need, then broadcasts it."""
    nest = scope.nest
    lanes = nest.subgroup_size or 1
    axes = nest.parallel + nest.reduction
    used = [
        subloop for axis in axes for subloop in axis.subloops if subloop.name in template.subloops
    ]
    within = [d for axis in nest.reduction for d in axis.with_role(Role.VECTOR) if d in used]
    across = [subloop for subloop in used if subloop not in within]
    elements = list(points(within))
    distinct: dict[object, dict[str, int]] = {}
    for point in points(across):
        distinct.setdefault(key(point | elements[0]), point)
    starts = list(distinct.values())
    found: dict[object, Expr] = {}
    for first in range(0, len(starts), lanes):
        group = starts[first : first + lanes]
        filled = group + group[-1:] * (lanes - len(group))
        own = {d.name: pick(nest.lane, [point[d.name] for point in filled]) for d in across}
        for element in elements:
            loaded = template(own | element)
            is_uniform = loaded.op == "const" or len(group) == 1
            for lane, point in enumerate(group):
                shared = loaded if is_uniform else ir.subgroup_broadcast(loaded, lane)
                found.setdefault(key(point | element), shared)
    return lambda point: found[key(point)]


def _outer_subloops(axes: Sequence[TiledAxis]) -> list[Subloop]:
    ordered = sorted(axes, key=lambda axis: axis.is_reduction)
    return [subloop for axis in ordered for subloop in (axis.counter, *axis.outer_subloops)]


def _order_of_use(axes: Sequence[TiledAxis], dtype: DType) -> list[Subloop]:
    """Subloops such that a workgroup reads from front to back, and its lanes side by side."""
    ordered = sorted(axes, key=lambda axis: not axis.is_reduction)
    roles = (Role.SERIAL, Role.SUBGROUP, Role.REGISTER, Role.INVOCATION, Role.VECTOR)
    inner = [d for role in roles for axis in ordered for d in axis.inner_subloops if d.role is role]
    if dtype is DType.i8:  # Four steps in one word are what a packed dot product takes.
        steps = [d for axis in axes if axis.is_reduction for d in axis.with_role(Role.VECTOR)]
        inner.sort(key=lambda subloop: subloop in steps and subloop.size >= 4)
    fragment = [subloop for axis in ordered[::-1] for subloop in axis.with_role(Role.FRAGMENT)]
    return _outer_subloops(axes) + inner + fragment


def _pack(
    scope: Scope,
    value: Expr,
    subloops: Sequence[Subloop],
    axes: Sequence[TiledAxis],
    by_subloop: bool,
) -> Expr:
    """The value with its one read redirected to a copy that is row-major in `subloops`."""
    found = reads([value])
    if not found:  # The guards have shown that the constant is never read.
        return value
    places = scope.nest.locals if by_subloop else {}
    slot = scope.dispatch.slots[found[0].attr]
    overhanging = [it for it in axes if it.is_reduction and it.guard is not expr.TRUE]
    is_known = scope.dispatch.is_family  # Each member is packed with its own numbers.
    numbers = [*(it.size for it in subloops), *(it.extent for it in overhanging)]
    if not (is_known or is_fixed(*numbers)):
        raise ConfigError("pack: the constant's tiles would depend on a run-time size")
    overhanging += [it for it in axes if not it.is_reduction and (is_known or is_fixed(it.extent))]
    used = tuple(subloop for subloop in subloops if largest(subloop.size) > 1)
    packing = Packing(
        found[0].attr,
        used,
        tuple(tuple(d for d in (it.counter, *it.subloops, it.local) if d in used) for it in axes),
        as_index(read_offsets(found[0])[0]).substitute(places),
        tuple((i.substitute(places), bound) for axis in overhanging for i, bound in axis.bounds),
        slot.storage.head if slot.start == 0 else 0,
    )
    original, size = largest(slot.size), largest(packing.size)
    if not (is_known or packing.offset.is_fixed):
        raise ConfigError("pack: the constant's offsets would depend on a run-time size")
    limit = min(8 * original + 2**16, scope.target.max_buffer_range // value.dtype.itemsize - 16)
    if size > limit:
        raise ConfigError(
            f"pack: these tiles would turn {original:,} elements into {size:,}; "
            f"the limit is {limit:,}"
        )
    packed = fetch(scope.buffer(packing), expr.position(count(packing.subloops) + packing.head))
    return expr.substitute([value], values={found[0]: packed})[0]
