"""`Loop` and `Scan`, unrolled. Shapes and constants must decide how often they run."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from iree_spv.dtypes import Array
from iree_spv.errors import RangeError, SourceError
from iree_spv.frontend.layers import movement, stepping
from iree_spv.frontend.layers.counted import Counted
from iree_spv.frontend.layers.value import Value, constant, decided, known, require
from iree_spv.frontend.onnx.body import Body
from iree_spv.frontend.onnx.node import Call, Datum, converts
from iree_spv.ir.graph import Result
from iree_spv.sizes import Size, integer


@converts("Loop")
def loop(call: Call, most: Value | None, condition: Value | None, *carried: Datum) -> list[Datum]:
    body: Body = call.get("body")
    state = [condition or constant(np.array(True)), *carried]
    fits = len(body.arguments) == len(state) + 1 and len(body.results) >= len(state)
    require(fits, f"its body does not take and give the {len(carried)} values that it carries")
    limit = math.inf if most is None else _decided(most, "trip count", call.node.inputs[0])
    _check_trips(call, limit if isinstance(limit, Size) else 0)
    trips = _count_trips(call, body, limit, state)
    final, stacks = _unroll(call, body, trips, state, lambda trip, old: [_number(trip), *old])
    return [*final[1:], *stacks]


@converts("Scan")
def scan(call: Call, *inputs: Any) -> Sequence[Value]:
    if call.version > 8:
        return _scan(call, inputs, "scan_input_directions")
    lengths, *batched = inputs
    require(lengths is None, "sequence_lens is not supported: convert the model to opset 9")
    size = batched[0].shape[batched[0].axis(0)]
    _check_trips(call, size)
    samples = zip(*[movement.split(x, 0, [1] * size) for x in batched], strict=True)
    inner = replace(call, trips=call.trips * size)
    made = [_scan(inner, [movement.squeeze(x, [0]) for x in own], "directions") for own in samples]
    return [movement.stack(column, 0) for column in zip(*made, strict=True)]


def _scan(call: Call, inputs: Sequence[Value], directions: str) -> Sequence[Value]:
    body: Body = call.get("body")
    count = call.get("num_scan_inputs")
    state, scanned = inputs[:-count], inputs[-count:]
    fits = 0 < count <= len(inputs) == len(body.arguments) and len(body.results) >= len(state)
    require(fits, f"its body does not fit {len(inputs)} inputs, of which {count} are scanned")

    def settings(count: int, *names: str) -> list[tuple[int, int]]:
        return list(zip(*[call.integers(name, [0] * count, count) for name in names], strict=True))

    def directed(x: Value, backwards: int) -> Value:
        return movement.flip(x, 0) if backwards else x

    pairs = zip(scanned, settings(count, "scan_input_axes", directions), strict=True)
    rows = [directed(movement.move_axis(x, axis, 0), backwards) for x, (axis, backwards) in pairs]
    trips = rows[0].shape[0]
    require(all(x.shape[0] == trips for x in rows), f"{list(scanned)} differ in their lengths")
    _check_trips(call, trips)

    def arguments(trip: int, old: Sequence[Datum]) -> list[Datum]:
        taken = [stepping.take(x, {0: movement.Span(trip, 1)}) for x in rows]
        return [*old, *(movement.squeeze(x, [0]) for x in taken)]

    final, stacks = _unroll(call, body, trips, state, arguments)
    chosen = settings(len(stacks), "scan_output_axes", "scan_output_directions")
    pairs = zip(stacks, chosen, strict=True)
    return [*final, *(movement.move_axis(directed(y, back), 0, axis) for y, (axis, back) in pairs)]


def _unroll(
    call: Call,
    body: Body,
    trips: int,
    state: Sequence[Datum],
    arguments: Callable[[int, Sequence[Datum]], Sequence[Datum]],
) -> tuple[Sequence[Any], list[Value]]:
    """The last state, and the body's further results, stacked."""
    history, initial = [], state
    for trip in range(max(trips, 1)):  # A loop of no trips needs one to learn the shapes.
        made = body.run(call, arguments(trip, state), max(trips, 1))
        state = list(map(_evaluated, made[: len(state)]))
        history.append(made[len(state) :])
    stacks = []
    for name, column in zip(body.results[len(state) :], zip(*history, strict=True), strict=True):
        fits = all(isinstance(x, Value) and not isinstance(x, Counted) for x in column)
        fits = fits and len(set(map(repr, column))) == 1
        require(fits, f"{name!r} must be a tensor with one shape and type in every trip")
        stacks.append(movement.take(stepping.stack(column), {0: range(trips)}))
    return state if trips else initial, stacks


def _count_trips(call: Call, body: Body, limit: float, initial: Sequence[Datum]) -> int:
    """Runs only the part of the body that the condition depends on."""
    needed = [0]
    while True:
        part, used = body.only([body.results[k] for k in needed])
        if not (
            more := [k for k, x in enumerate(body.arguments[1:]) if x in used and k not in needed]
        ):
            break
        needed += more
    never_changes = needed == [0] and body.arguments[0] not in used
    state, trips = list(initial), 0
    name = call.node.inputs[1]
    while trips < limit and _decided(state[0], "condition", name):
        if trips and never_changes:
            _check_trips(call, limit)
            return int(limit)
        _check_trips(call, trips + 1)
        for k, made in zip(needed, part.run(call, [_number(trips), *state], 1), strict=True):
            state[k] = _evaluated(made)
        trips, name = trips + 1, body.results[0]
    return trips


def _check_trips(call: Call, trips: float) -> None:
    if isinstance(trips, Size):
        raise RangeError(f"it is unrolled, and would take {trips} trips")
    require(
        trips * call.trips <= stepping.MAX_STEPS,
        f"it takes more than {stepping.MAX_STEPS:,} trips, counting those of the loops around it: "
        "export the body alone, and call that in a loop",
    )


def _decided(x: Datum, what: str, name: str) -> int:
    contents: Array | None = decided(x) if isinstance(x, Value) else None
    if contents is None:
        raise SourceError(
            f"its {what} {name!r} depends on the data, but only shapes and constants may decide "
            "how often a loop runs: export it with a fixed number of trips"
        )
    require(contents.size == 1, f"its {what} {name!r} must be one value, not {x}")
    return int(bool(contents.item())) if what == "condition" else integer(contents.item())


def _number(trip: int) -> Value:
    return constant(np.array(trip, np.int64))


def _evaluated(x: Datum) -> Datum:
    """A counter becomes a constant, so that no trip works it out from the first one on."""
    if isinstance(x, Value) and isinstance(x.tensor, Result) and (data := known(x)) is not None:
        return x.holding(constant(data).tensor)
    return x
