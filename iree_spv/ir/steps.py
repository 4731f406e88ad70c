"""Steps: operations such as a floor or a comparison, which can magnify a float's last digit."""

from __future__ import annotations

from collections.abc import Sequence

from iree_spv.ir import semantics
from iree_spv.ir.expr import Expr

_STEPS = {"floor", "ceil", "trunc", "round", "roundeven", "remf", "fptosi", "fptoui", "bitcast"}
_STEPS |= {"powf"}  # A negative base needs a whole exponent.
_EXACT = {"addf", "subf", "mulf", "divf", "fma", "negf", "absf", "copysign", *_STEPS} - {"powf"}
_EXACT |= {"maximumf", "minimumf", "maxnumf", "minnumf"}
APPROXIMATE = semantics.FLOAT_OPS.keys() - _EXACT  # exp, sqrt and the like.


def steps_among(nodes: Sequence[Expr], roots: Sequence[Expr]) -> list[Expr]:
    """The steps and the comparisons, except those at which the result is continuous."""
    comparisons = {e for e in nodes if e.op == "cmpf"}
    users = [e for e in nodes if not comparisons.isdisjoint(e.args)]
    used = [*roots, *(x for e in users if not _is_continuous_select(e) for x in e.args)]
    return [e for e in nodes if e.op in _STEPS] + [e for e in used if e.op == "cmpf"]


def _is_continuous_select(e: Expr) -> bool:
    """Whether it chooses between the values that it compares, as a clamp does, or by the sign of x
    between values that are 0 where x is, as LeakyReLU."""
    if e.op != "select" or e.args[0].op != "cmpf":
        return False
    x, bound = e.args[0].args
    if {x, bound} == set(e.args[1:]):
        return True

    def vanishes(value: Expr, depth: int = 3) -> bool:
        passes = depth > 0 and value.op in ("mulf", "negf", "expm1", "tanh")
        is_zero = value is x or (value.op == "const" and value.value == 0)
        return is_zero or (passes and any(vanishes(it, depth - 1) for it in value.args))

    return bound.op == "const" and bound.value == 0 and all(map(vanishes, e.args[1:]))
