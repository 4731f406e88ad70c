"""Move a multiplicand's guard into its operand, so that the product is plain.

`total += (guard ? x[i] : 0) * w[j]` becomes `total += y[i, loops of guard] * w[j]`, where the
operand `y` holds the guard as it would hold padding. A transposed convolution whose stride does not
divide its window has such a guard.
"""

from __future__ import annotations

from dataclasses import replace

from iree_spv.flow.dispatch import Dispatch
from iree_spv.flow.stage import Operand, coordinate
from iree_spv.ir import expr


def with_guards_in_operands(dispatch: Dispatch) -> Dispatch:
    """Only narrow operands gain by it: matrix units and packed arithmetic take nothing else."""
    if (product := dispatch.product) is None:
        return dispatch
    operands, (accumulator,) = list(dispatch.operands), dispatch.accumulators
    for side, other in (product.sides, product.sides[::-1]):
        argument = side.operand
        if side.guard is expr.TRUE or side.zero_point or argument is None:
            continue
        if argument.dtype.bits >= product.dtype.bits or argument in expr.walk([other.value]):
            continue
        old, used = operands[argument.attr], expr.index_variables([side.guard])
        loops = [loop for loop in dispatch.loops if loop.name in used]
        axes = {x.name: coordinate(k, x.extent) for k, x in enumerate(loops, len(old.indices))}
        (guard,) = expr.substitute([side.guard], axes)
        operands[argument.attr] = Operand(
            (*old.indices, *(loop.index for loop in loops)),
            expr.select(guard, old.value, expr.const(0, argument.dtype)),
        )
        plain = expr.convert(argument, product.dtype, unsigned=side.unsigned)
        (update,) = expr.substitute([accumulator.update], values={side.value: plain})
        accumulator = replace(accumulator, update=update)
    if accumulator is dispatch.accumulators[0]:
        return dispatch
    return dispatch.with_root(operands=tuple(operands), accumulators=(accumulator,))
