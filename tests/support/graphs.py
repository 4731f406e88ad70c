"""Small graphs, seeded random ops and a point-by-point interpreter, for tests of graph passes."""

import itertools

import numpy as np

from iree_spv import reference
from iree_spv.dtypes import DType
from iree_spv.index import as_index
from iree_spv.ir import build, expr, named
from iree_spv.ir.graph import Access, Empty, Input, Loop, StructuredOp
from tools.fuzz import cases
from tools.fuzz.generic import random_op as random_op

f32, i32 = DType.f32, DType.i32


def graph_of(*results):
    return cases.graph_of(results)


def small_integers(rng, tensor):
    return rng.integers(-4, 5, tensor.shape).astype(tensor.dtype.numpy)


def arguments(graph, seed=0):
    rng = np.random.default_rng(seed)
    return [small_integers(rng, port.tensor) for port in graph.inputs]


def names(graph):
    return [op.name for op in graph.ops]


def assert_same_values(before, after, tolerance=0.0):
    assert after.inputs == before.inputs
    arrays = arguments(before)
    pairs = zip(reference.evaluate(after, arrays), reference.evaluate(before, arrays), strict=True)
    for actual, expected in pairs:
        assert reference.compare(actual, expected, tolerance) is None


def convolution(image, weights, start=None, layout="nhwc", stride=1, dilation=1, **fields):
    """A generic 2-D convolution; the filter is HWCF for NHWC, and FCHW for NCHW."""
    filter_layout = "hwcf" if layout == "nhwc" else "fchw"
    size = dict(zip(layout, image.shape, strict=True))
    taps = dict(zip(filter_layout, weights.shape, strict=True))
    rows, columns = ((size[x] - (taps[x] - 1) * dilation - 1) // stride + 1 for x in "hw")
    parallel = [Loop("n", size["n"]), Loop("oh", rows), Loop("ow", columns), Loop("f", taps["f"])]
    reductions = [Loop(f"k{x}", taps[x], True) for x in "hwc"]
    n, oh, ow, f, kh, kw, c = (loop.index for loop in parallel + reductions)
    read = {"n": n, "h": oh * stride + kh * dilation, "w": ow * stride + kw * dilation, "c": c}
    tap = {"h": kh, "w": kw, "c": c, "f": f}
    written = tuple({"n": n, "h": oh, "w": ow, "c": f}[x] for x in layout)
    start = start or Empty(tuple(i.high + 1 for i in written), image.dtype)
    x, w = (expr.convert(expr.arg(k, t.dtype), start.dtype) for k, t in enumerate((image, weights)))
    add, multiply = ("addf", "mulf") if start.dtype.is_float else ("addi", "muli")
    return StructuredOp(
        "linalg.generic",
        (*parallel, *reductions),
        (
            Access(image, tuple(read[x] for x in layout)),
            Access(weights, tuple(tap[x] for x in filter_layout)),
        ),
        (Access(start, written),),
        (expr.apply(add, expr.arg(2, start.dtype), expr.apply(multiply, x, w)),),
        **fields,
    ).result


def zero_pad(source, amounts):
    return build.pad(source, amounts, amounts, build.splat(expr.const(0, source.dtype)))


def interpret(op, values):
    """Run the op one point at a time, folding its body as constants."""
    results = [values[access.tensor].copy() for access in op.outputs]
    arrays = [values[access.tensor] for access in op.inputs] + results

    def read(array, position, dtype):
        clamped = tuple(min(max(i, 0), n - 1) for i, n in zip(position, array.shape, strict=True))
        return expr.const(array[clamped] if array.size else 0, dtype)

    def look_up(node):
        if node.op == "extract":
            return read(values[op.tables[node.attr]], [a.value for a in node.args], node.dtype)
        return None

    for point in itertools.product(*(range(loop.extent) for loop in op.loops)):
        counters = {loop.name: i for loop, i in zip(op.loops, point, strict=True)}
        positions = [tuple(i.evaluate(counters) for i in a.indices) for a in op.operands]
        elements = {
            expr.arg(k, access.tensor.dtype): read(arrays[k], positions[k], access.tensor.dtype)
            for k, access in enumerate(op.operands)
        }
        indices = {name: as_index(i) for name, i in counters.items()}
        body = expr.transform(expr.substitute(op.body, indices, elements), look_up)
        for result, position, value in zip(results, positions[len(op.inputs) :], body, strict=True):
            result[position] = value.value
    return results


WINDOWED = sorted(name for name, row in named.ROWS.items() if row.spatial)


def named_op(name, units="", **attributes):
    """A named op with unequal extents, strides and dilations; `units` are axes of extent 1."""
    row = named.ROWS[name]
    extents = {loop: 2 + k % 3 for k, loop in enumerate(row.loops)}
    count = len(row.spatial)
    strides, dilations = ((2, 3, 1), (3, 1, 2)) if row.takes_strides else ((1, 1, 1), (1, 1, 1))
    for axis, stride, dilation in zip(row.spatial, strides, dilations, strict=False):
        if axis in units:
            extents[f"o{axis}"] = extents[f"k{axis}"] = 1
        extents[axis] = extents[f"o{axis}"] * stride + (extents[f"k{axis}"] - 1) * dilation
    dtype = i32 if name.endswith(("_q", "_unsigned")) else f32
    *inputs, output = (Input(tuple(extents[x] for x in axes), dtype) for axes in row.operands)
    return row.build(inputs, output, strides[:count], dilations[:count], attributes)
