"""Keep denormals, which drivers take for zero, from turning a result into an infinity or NaN.

A value that may be denormal gets a second form, made by a copy of each op that makes the value:

    exp(a), and its multiples, quotients and sums, get their logarithm, for use where it is finite:
                                                    log(exp(a) / s) = a - log(s)
    a denormal constant and what it guards are scaled by k = 2**64, for use where they are tiny:
                                                    log(x + c) = log(x * k + c * k) - log(k)

The copies that nothing reads drop out of the graph.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from iree_spv.dtypes import Array, DType
from iree_spv.ir import build, expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.formula import Formula
from iree_spv.ir.graph import Access, Constant, Empty, Graph, StructuredOp, Tensor
from iree_spv.ir.reduction import identity
from iree_spv.reference.domain import compact
from iree_spv.rewrites.common import accumulators, arguments, is_elementwise, tensor_read

_F32 = DType.f32
_LEAST_NORMAL = 2.0**-126
_SHIFT = 64
_SCALE = 2.0**_SHIFT
_TINY = 2.0**-100  # Above this, a denormal term is less than half a unit in the last place.
_BASES = {"log": math.e, "log2": 2, "log10": 10}
_ROOTS = {"sqrt": 0.5, "rsqrt": -0.5, "cbrt": 1 / 3}
_EXTREMES = {"maximumf", "minimumf", "maxnumf", "minnumf"}
_COMMUTE_WITH_SCALING = {"addf", "subf", "negf", "absf", "select", *_EXTREMES}


@dataclass
class _Forms:
    logarithms: dict[Tensor, Tensor] = field(default_factory=dict)
    scaled: dict[Tensor, Tensor] = field(default_factory=dict)
    # The maximum that each was made with, as a softmax's terms are. Their sum is at least 1.
    shifts: dict[Tensor, Tensor] = field(default_factory=dict)


def guard_denormals(graph: Graph) -> Graph:
    """Constants must have been folded."""
    forms = _Forms()

    def rule(op: StructuredOp) -> Sequence[Tensor] | None:
        if len(op.outputs) > 1:
            return None
        if is_elementwise(op) and len(op.inputs) not in op.used_arguments:
            return [_Formulas(op, forms).rewritten()]
        (total,), (update,) = accumulators(op), op.body
        if op.inputs and set(update.args) == {total, arguments(op)[0]}:
            _derive_reduction(op, forms)
        return None

    return graph.rewrite(rule)


def _derive_reduction(op: StructuredOp, forms: _Forms) -> None:
    """The forms of a sum, a maximum or a minimum of a tensor."""
    combiner, source, start = op.body[0].op, op.inputs[0].tensor, op.outputs[0].tensor
    if combiner in _EXTREMES:
        forms.shifts[op.result] = op.result
    if source in forms.scaled and combiner in _COMMUTE_WITH_SCALING:
        larger = _each(lambda value: value * _SCALE, start)
        copy = op.with_tensors({start: larger, source: forms.scaled[source]})
        forms.scaled[op.result] = copy.result
    if (terms := forms.logarithms.get(source)) is None or start.dtype is not _F32:
        return
    if combiner in _EXTREMES:
        limit = _each(lambda value: _bound(combiner, value), start)
        forms.logarithms[op.result] = op.with_tensors({start: limit, source: terms}).result
    elif combiner == "addf" and _axes(forms.shifts.get(source, source)) != _axes(op.result):
        forms.logarithms[op.result] = _logarithm_of_sum(op, terms)


def _axes(tensor: Tensor) -> list[int]:
    """Of a maximum and a sum over the same axes, only one may have kept them."""
    return [extent for extent in tensor.shape if extent != 1]


def _logarithm_of_sum(op: StructuredOp, logarithms: Tensor) -> Tensor:
    """From those of its terms, which are added as fractions of the largest."""
    read, output = Access(logarithms, op.inputs[0].indices), op.outputs[0]

    def fold(combiner: str, term: Formula, *inputs: Access) -> Tensor:
        start = Access(build.splat(identity(combiner, _F32), op.result.shape), output.indices)
        body = expr.apply(combiner, expr.arg(len(inputs), _F32), term.expr)
        return replace(
            op, name="linalg.generic", inputs=inputs, outputs=(start,), body=(body,), attributes={}
        ).result

    term, top = (Formula(expr.arg(k, _F32)) for k in range(2))
    largest = fold("maximumf", term, read)
    total = fold("addf", (term - top).call("exp"), read, Access(largest, output.indices))
    parts = largest, total, output.tensor
    return _each(lambda a, b, start: _added(a + b.call("log"), start.call("log")), *parts)


def _each(formula: Callable[..., Formula], *tensors: Tensor) -> Tensor:
    return build.elementwise(lambda *values: formula(*map(Formula, values)).expr, *tensors)


class _Formulas:
    """For each node of one elementwise op: its value, and those of its other forms that it has."""

    def __init__(self, op: StructuredOp, forms: _Forms) -> None:
        self.op, self.forms = op, forms
        self.inputs, self.tables = list(op.inputs), list(op.tables)
        self.values: dict[Expr, Formula] = {}
        self.logarithms: dict[Expr, Formula] = {}
        self.scaled: dict[Expr, Formula] = {}

    def rewritten(self) -> Tensor:
        (root,) = self.op.body
        for e in expr.walk([root]):
            plain = Formula(expr.rebuild(e, tuple(self.values[it].expr for it in e.args)))
            self.values[e] = plain
            if e.dtype is _F32:
                self._derive(e)
            self.values[e] = self._consumed(e, plain)
        value = self.values[root]
        result = self.op.result if value.expr is root else self._made(value)
        for own, known in (
            (self.logarithms, self.forms.logarithms),
            (self.scaled, self.forms.scaled),
        ):
            if root in own:
                known[result] = self._made(own[root])
        shift = next(filter(None, map(self.forms.shifts.get, self.op.tensors)), None)
        if shift and all(e.op != "divf" for e in self.values):
            self.forms.shifts[result] = shift
        return result

    def _made(self, value: Formula) -> Tensor:
        """The op with another body, and only the inputs that this reads."""
        nodes = [e for e in expr.walk([value.expr]) if e.op == "arg"]
        numbers = {e: expr.arg(k, e.dtype) for k, e in enumerate(nodes)}
        output = self.op.outputs[0]
        return replace(
            self.op,
            name="linalg.generic",
            inputs=tuple(self.inputs[e.number] for e in nodes),
            outputs=(Access(Empty(output.tensor.shape, value.dtype), output.indices),),
            body=expr.substitute([value.expr], values=numbers),
            tables=tuple(self.tables),
        ).result

    def _read(self, e: Expr, other: Tensor) -> Formula:
        """The element of `other` at the place where `e` reads."""
        if e.op == "arg":
            self.inputs.append(Access(other, self.inputs[e.number].indices))
            return Formula(expr.arg(len(self.inputs) - 1, _F32))
        self.tables.append(other)
        return Formula(expr.extract(len(self.tables) - 1, _F32, self.values[e].expr.args))

    def _derive(self, e: Expr) -> None:
        values, logarithms = self.values, self.logarithms
        if tensor := tensor_read(self.op, e):
            if isinstance(tensor, Constant) and _is_guard(data := compact(tensor.data)):
                with np.errstate(over="ignore"):
                    larger = np.broadcast_to(data * np.float32(_SCALE), tensor.data.shape)
                self.forms.scaled[tensor] = Constant(tensor.shape, tensor.dtype, larger)
            for own, known in (
                (logarithms, self.forms.logarithms),
                (self.scaled, self.forms.scaled),
            ):
                if tensor in known:
                    own[e] = self._read(e, known[tensor])
        elif e.op == "const" and _is_guard(e.array):
            self.scaled[e] = values[e].like(e.value * _SCALE)
        else:
            self._derive_logarithm(e)
            self._derive_scaled(e)

    def _derive_logarithm(self, e: Expr) -> None:
        values, logarithms = self.values, self.logarithms
        if e.op == "exp":
            logarithms[e] = values[e.args[0]]
            return
        if not any(it in logarithms for it in e.args):
            return
        first = e.args[0]
        if e.op in ("mulf", "divf"):
            left, right = map(self._logarithm, e.args)
            logarithms[e] = left + right if e.op == "mulf" else left - right
        elif e.op == "addf" and all(self._is_worth_adding(e, it) for it in e.args):
            logarithms[e] = _added(*map(self._logarithm, e.args))
        elif e.op in _EXTREMES:
            left, right = (
                logarithms[it] if it in logarithms else _bound(e.op, values[it]) for it in e.args
            )
            logarithms[e] = left.call(e.op, right)
        elif e.op == "select":
            chosen, otherwise = map(self._logarithm, e.args[1:])
            logarithms[e] = chosen.where(values[first], otherwise)
        elif e.op == "log1p":
            logarithms[e] = logarithms[first].where(values[e] < _TINY, values[e].call("log"))

    def _is_worth_adding(self, total: Expr, term: Expr) -> bool:
        """The 1 inside a sigmoid is. A residual, or an epsilon after it, leaves nothing tiny."""
        is_epsilon = term.op == "const" and total is self.op.body[0]
        return term in self.logarithms or not (is_epsilon or tensor_read(self.op, term))

    def _derive_scaled(self, e: Expr) -> None:
        has_form = [it in self.scaled for it in e.args]
        if e.op in _COMMUTE_WITH_SCALING and any(has_form):
            grows = [it.dtype is _F32 for it in e.args]
        elif (e.op == "mulf" and any(has_form)) or (e.op, has_form) == ("divf", [True, False]):
            grows = [has_form[0], not has_form[0]]
        else:
            return
        pairs = zip(e.args, grows, strict=True)
        operands = [self._larger(it) if is_scaled else self.values[it] for it, is_scaled in pairs]
        self.scaled[e] = Formula(expr.rebuild(e, tuple(it.expr for it in operands)))

    def _logarithm(self, e: Expr) -> Formula:
        return self.logarithms[e] if e in self.logarithms else self.values[e].call("log")

    def _larger(self, e: Expr) -> Formula:
        if e in self.scaled:
            return self.scaled[e]
        plain = self.values[e] * _SCALE
        if (found := self.logarithms.get(e)) is None:
            return plain
        return (found + math.log(_SCALE)).call("exp").where(found < math.log(_TINY), plain)

    def _consumed(self, e: Expr, plain: Formula) -> Formula:
        """The node's value, from another form of an operand where that matters."""
        if e.op in _BASES and e.args[0] in self.logarithms:
            found = self.logarithms[e.args[0]] * (1 / math.log(_BASES[e.op]))
            return found.where(abs(found) < math.inf, plain)  # A factor may be negative.
        if e.op == "divf" and all(it in self.logarithms for it in e.args):
            found, is_tiny = self.logarithms[e], abs(self.values[e.args[1]]) < _TINY
            plain = found.call("exp").where(is_tiny & (found < math.inf), plain)
        if not any(it in self.scaled for it in e.args):
            return plain
        first, last = e.args[0], e.args[-1]

        def where_tiny(operand: Expr, make: Callable[[Formula], Formula]) -> Formula:
            larger = self._larger(operand)
            return make(larger).where(abs(larger) < _TINY * _SCALE, plain)

        if e.op in _BASES:
            return where_tiny(first, lambda x: x.call(e.op) - math.log(_SCALE, _BASES[e.op]))
        if e.op in _ROOTS:
            return where_tiny(first, lambda x: x.call(e.op) * _SCALE ** -_ROOTS[e.op])
        if e.op == "powf":
            power = self.values[last]
            return where_tiny(first, lambda x: x.call(e.op, power) * (power * -_SHIFT).call("exp2"))
        if e.op == "cmpf":
            return where_tiny(first, lambda x: x.compare(e.attr, self._larger(last)))
        if e.op == "divf" and last in self.scaled:
            return where_tiny(last, lambda x: self._larger(first) / x)
        if e.op in ("mulf", "divf"):
            tiny = first if first in self.scaled else last
            return where_tiny(tiny, lambda _: self.scaled[e] * (1 / _SCALE))
        return plain


def _added(left: Formula, right: Formula) -> Formula:
    """The logarithm of a sum, from those of its terms."""
    return left.call("maximumf", right) + (-abs(left - right)).call("exp").call("log1p")


def _bound(op: str, value: Formula) -> Formula:
    """The logarithm of a limit on a positive number. A negative lower limit does what 0 does."""
    return (value.call(op, 0) if op.startswith("max") else value).call("log")


def _is_guard(values: Array) -> bool:
    """Whether it holds a denormal, and has one sign. Training leaves denormals of no meaning."""
    has_one_sign = (values >= 0).all() or (values <= 0).all()
    return bool(has_one_sign and ((values != 0) & (np.abs(values) < _LEAST_NORMAL)).any())
