"""LSTM, GRU and RNN, unrolled over time.

The inputs' share of the gates is one matrix product for all steps. A step reads its share by a
number in a constant buffer, so all steps have the same code and share their kernels. Both
directions run in the same dispatches: a state has the axes direction, batch and hidden.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from iree_spv.errors import RangeError
from iree_spv.frontend.layers import activations, algebra, lookup, movement, stepping
from iree_spv.frontend.layers.scalar import Scalar
from iree_spv.frontend.layers.value import (
    Value,
    apply,
    cast,
    constant,
    require,
    widened,
)
from iree_spv.frontend.onnx.node import Call, converts
from iree_spv.ir import build, expr
from iree_spv.sizes import is_fixed, same_shape

Activation: TypeAlias = Callable[[Scalar], Scalar]
Step: TypeAlias = Callable[[int, Sequence[Value]], list[Value]]

_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
# A function, then the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Scalar], *tuple[float, ...]]] = {
    "relu": (activations.relu,),
    "tanh": (lambda x: x.call("tanh"),),
    "sigmoid": (activations.sigmoid,),
    "affine": (lambda x, alpha, beta: x * alpha + beta, 1, 0),
    "leakyrelu": (activations.leaky_relu, 0.01),
    "thresholdedrelu": (lambda x, alpha: x.where(x > alpha, 0), 1),
    "scaledtanh": (lambda x, alpha, beta: (x * beta).call("tanh") * alpha, 1, 1),
    "hardsigmoid": (activations.hardsigmoid, 0.2, 0.5),
    "elu": (activations.elu, 1),
    "softsign": (activations.softsign,),
    "softplus": (activations.softplus,),
}


class _Layer:
    """What the three ops share. Its tensors are in the type that sums are kept in."""

    def __init__(self, call: Call, gates: int, inputs: Sequence[Value | None]) -> None:
        x, w, r, bias, lengths = (*inputs, None, None)[:5]
        assert x and w and r
        require(x.rank == r.rank == 3, f"the input {x} and the weight {r} need three axes")
        self.call, self.dtype = call, x.dtype
        self.is_batch_first = bool(call.choice("layout", (0, 1), 0))
        self.is_reversed = _DIRECTIONS[call.choice("direction", _DIRECTIONS)]
        x = self._time_first(widened(x))
        (self.steps, batch, features), hidden = x.shape, call.get("hidden_size", r.shape[2])
        if not is_fixed(self.steps):
            raise RangeError(f"it is unrolled, and would take {self.steps} steps")
        most = stepping.MAX_STEPS // call.trips
        require(0 < self.steps <= most, f"it has {self.steps} steps, not 1 to {most}")
        self.shape = count, _, _ = len(self.is_reversed), batch, hidden
        _check(w, "W", [count, gates * hidden, features])
        _check(r, "R", [count, gates * hidden, hidden])
        self.weights = movement.transpose(widened(r), [0, 2, 1])
        bias = widened(bias) if bias else x.filled(0, [count, 2 * gates * hidden])
        _check(bias, "B", [count, 2 * gates * hidden])
        both = movement.reshape(bias, [count, 1, 2 * gates * hidden])
        input_bias, self.bias = movement.split(both, 2, [gates * hidden] * 2)
        rows = movement.reshape(x, [self.steps * batch, features])
        shares = algebra.matmul(rows, movement.transpose(widened(w), [0, 2, 1]), input_bias)
        self.shares = movement.reshape(shares, [count, self.steps, batch, gates, hidden])
        self.lengths = lengths
        if lengths:
            _check(lengths, "sequence_lens", [batch])

    def activations(self, *defaults: str) -> list[Activation]:
        """The functions `f`, `g` and `h` of the op's equations, each for either direction."""
        count = len(self.is_reversed)
        names = self.call.get("activations", defaults * count)
        require(
            len(names) >= len(defaults) * count,
            f"activations must hold {len(defaults) * count} names",
        )
        given = [iter(self.call.get(f"activation_{x}", ())) for x in ("alpha", "beta")]
        functions = []
        for name in names:
            require(name.lower() in _ACTIVATIONS, f"the activation {name!r} is not supported")
            function, *numbers = _ACTIVATIONS[name.lower()]
            functions.append((function, list(map(next, given, numbers))))
        is_first = Scalar(expr.within(build.point(self.shape)[0], 1))

        def either(role: int) -> Activation:
            (f, a), (g, b) = functions[role], functions[role + len(defaults) * (count - 1)]
            return lambda x: f(x, *a).where(is_first, g(x, *b))

        return [either(role) for role in range(len(defaults))]

    def clipped(self, x: Scalar) -> Scalar:
        limit = self.call.get("clip")
        return x if limit is None else x.clamp(-limit, limit)

    def recurrence(self, state: Value, gates: range) -> list[Value]:
        """The state's share of each of these gates, with its bias."""
        hidden = self.shape[2]
        columns = {2: range(gates.start * hidden, gates.stop * hidden)}
        weights, bias = movement.take(self.weights, columns), movement.take(self.bias, columns)
        return movement.split(algebra.matmul(state, weights, bias), 2, [hidden] * len(gates))

    def cell(
        self,
        step: int,
        formula: Callable[..., Sequence[Scalar]],
        states: Sequence[Value],
        *others: Value,
    ) -> list[Value]:
        """The states after `formula(shares, *states, *others)`, or as they were in the padding."""
        direction, batch, hidden = build.point(self.shape)

        def element(*operands: Any) -> list[Scalar]:
            *scalars, times, table = operands
            time = times[direction + int(self.is_reversed[0]),]
            shares = [table[direction, time, batch, k, hidden] for k in range(self.shares.shape[3])]
            made = formula(shares, *scalars)
            if not self.lengths:
                return list(made)
            length = times[batch + 3,]
            return [new.where(time < length, old) for new, old in zip(made, scalars, strict=False)]

        # The last entry keeps the buffer from being a splat, which would become part of the code.
        times = constant(np.array([step, self.steps - 1 - step, -1], np.int32), "time")
        if self.lengths:  # In the same buffer, as a kernel may have only four.
            times = movement.concat([times, self.lengths], 0)
        return lookup.generate(self.shape, element, [*states, *others], [times, self.shares])

    def run(self, step: Step, initial: Sequence[Value | None]) -> list[Value]:
        """The first state at every time, then the last value of each state."""
        states = [
            self._time_first(widened(x)) if x else self.shares.filled(0, self.shape)
            for x in initial
        ]
        for state in states:
            _check(state, "an initial state", self.shape)
        history = []
        for number in range(self.steps):
            states = step(number, states)
            history.append(states[0])
        parts = movement.split(stepping.stack(history), 1, [1] * len(self.is_reversed))
        forward = range(self.steps)
        orders = [{0: forward[::-1] if backwards else forward} for backwards in self.is_reversed]
        every = movement.concat(list(map(movement.take, parts, orders)), 1)
        if self.lengths:
            lengths = movement.along(self.lengths, 1, 3)
            times = lookup.iota(every.shape, 0)
            every = apply(lambda y, time, length: y.where(time < length, 0), every, times, lengths)
            states = [apply(lambda y, length: y.where(length > 0, 0), s, lengths) for s in states]
        every = movement.transpose(every, [2, 0, 1, 3]) if self.is_batch_first else every
        return [cast(x, self.dtype) for x in (every, *map(self._time_first, states))]

    def _time_first(self, x: Value) -> Value:
        """From the op's layout to the default one, or back."""
        return movement.transpose(x, [1, 0, 2]) if self.is_batch_first else x


def _check(x: Value, name: str, shape: Sequence[int]) -> None:
    require(same_shape(x.shape, shape), f"{name} must have the shape {list(shape)}, but is {x}")


@converts("RNN")
def rnn(call: Call, *inputs: Value | None) -> list[Value]:
    layer = _Layer(call, 1, inputs)
    (f,) = layer.activations("tanh")

    def cell(shares: Sequence[Scalar], _: Scalar, own: Scalar) -> list[Scalar]:
        return [f(layer.clipped(shares[0] + own))]

    def step(number: int, states: Sequence[Value]) -> list[Value]:
        return layer.cell(number, cell, states, *layer.recurrence(states[0], range(1)))

    return layer.run(step, inputs[5:] or [None])


@converts("GRU")
def gru(call: Call, *inputs: Value | None) -> list[Value]:
    layer, resets_last = _Layer(call, 3, inputs), call.get("linear_before_reset")
    f, g = layer.activations("sigmoid", "tanh")

    def reset(shares: Sequence[Scalar], value: Scalar, r: Scalar) -> list[Scalar]:
        return [f(layer.clipped(shares[1] + r)) * value]

    def cell(shares: Sequence[Scalar], h: Scalar, z: Scalar, r: Scalar, n: Scalar) -> list[Scalar]:
        kept = f(layer.clipped(shares[0] + z))
        new = g(layer.clipped(shares[2] + (reset(shares, n, r)[0] if resets_last else n)))
        return [(-kept + 1) * new + kept * h]

    def step(number: int, states: Sequence[Value]) -> list[Value]:
        gates = layer.recurrence(states[0], range(3 if resets_last else 2))
        if not resets_last:
            gates += layer.recurrence(layer.cell(number, reset, states, gates[1])[0], range(2, 3))
        return layer.cell(number, cell, states, *gates)

    return layer.run(step, inputs[5:] or [None])


@converts("LSTM")
def lstm(call: Call, *inputs: Value | None) -> list[Value]:
    layer, is_coupled = _Layer(call, 4, inputs), call.get("input_forget")
    f, g, h = layer.activations("sigmoid", "tanh", "tanh")
    *initial, given = (*inputs[5:], None, None, None)[:3]
    (count, _, hidden), peepholes = layer.shape, []
    if given:
        _check(given, "P", [count, 3 * hidden])
        peepholes = movement.split(movement.reshape(widened(given), [count, 3, hidden]), 1, [1] * 3)

    def cell(shares: Sequence[Scalar], _: Scalar, c: Scalar, *others: Scalar) -> list[Scalar]:
        def gate(number: int, seen: Scalar) -> Scalar:
            total = shares[number] + others[number]
            return f(layer.clipped(total + others[4 + number] * seen if peepholes else total))

        admitted = gate(0, c)
        kept = -admitted + 1 if is_coupled else gate(2, c)
        c = kept * c + admitted * g(layer.clipped(shares[3] + others[3]))
        return [gate(1, c) * h(c), c]

    def step(number: int, states: Sequence[Value]) -> list[Value]:
        return layer.cell(number, cell, states, *layer.recurrence(states[0], range(4)), *peepholes)

    return layer.run(step, initial)
