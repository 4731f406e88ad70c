"""Random generic ops that no named op resembles."""

from __future__ import annotations

import numpy as np

from iree_spv.dtypes import DType
from iree_spv.index import Index, as_index
from iree_spv.ir import expr
from iree_spv.ir.expr import Expr
from iree_spv.ir.graph import Access, Input, Loop, StructuredOp

f32, i32 = DType.f32, DType.i32


def random_op(rng: np.random.Generator, overrun: bool = True) -> StructuredOp:
    """An op with any maps, and a body that may depend on the loops' order.

    With `overrun` it may read out of range, which only the reference gives a meaning to.
    """
    dtype = (f32, i32)[rng.choice(2)]
    add, multiply, larger = (
        ("addf", "mulf", "maximumf") if dtype is f32 else ("addi", "muli", "maxsi")
    )
    extents = rng.choice([0, 1, 2, 3, 4], rng.integers(0, 5), p=[0.03, 0.17, 0.3, 0.3, 0.2])
    loops = tuple(Loop(f"d{k}", int(n), rng.random() < 0.4) for k, n in enumerate(extents))

    def index(loop: Loop) -> Index:
        other = loops[rng.integers(len(loops))].index
        x = loop.index
        odd = [
            x * 2 + 1,
            3 - x,
            x + other,
            x * 4 + other,
            x * 2 + other,
            x // 2,
            x % 2,
            as_index(1),
        ]
        return x if rng.random() < 0.65 else odd[rng.integers(len(odd))]

    def access(is_input: bool) -> Access:
        indices = [index(loops[k]) for k in rng.permutation(len(loops)) if rng.random() < 0.7]
        if indices and rng.random() < 0.1:
            indices.append(indices[0])
        slack = [0, 0, 0, 0, 0, 1, -1 if is_input and overrun else 0]
        shape = tuple(i.high + 1 + int(rng.choice(slack)) for i in indices)
        return Access(Input(shape, dtype), tuple(indices))

    inputs, outputs = (access(True), access(True)), [access(False)]
    if rng.random() < 0.35:
        twin = Access(Input(outputs[0].tensor.shape, dtype), outputs[0].indices)
        outputs.append(twin if rng.random() < 0.5 else access(False))
    x, y, *accumulators = (expr.arg(k, dtype) for k in range(2 + len(outputs)))
    where = sum((loop.index * (k + 1) for k, loop in enumerate(loops)), as_index(0))
    place = expr.convert(expr.position(where), dtype)
    tables = (Input((3,), dtype),)
    looked_up = expr.extract(0, dtype, [expr.convert(x, i32)])
    is_greater = expr.compare("ogt" if dtype is f32 else "sgt", x, accumulators[0])

    def update(accumulator: Expr) -> Expr:
        product = expr.apply(add, accumulator, expr.apply(multiply, x, y))
        choices = [
            x,
            product,
            expr.select(expr.within(where - 1, 4), product, accumulator),
            expr.select(expr.within(where, 2), accumulator, product),
            expr.apply(larger, expr.apply(add, looked_up, y), accumulator),
            expr.apply(add, accumulator, place),
            expr.apply("subf" if dtype is f32 else "subi", y, accumulator),
            expr.select(is_greater, place, accumulator),
        ]
        return choices[rng.integers(len(choices))]

    body = tuple(map(update, accumulators))
    return StructuredOp("linalg.generic", loops, inputs, tuple(outputs), body, tables)
