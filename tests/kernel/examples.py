"""Kernels built by hand, and a way to run one on a device."""

import numpy as np

from iree_spv.bundle import model
from iree_spv.dtypes import DType
from iree_spv.index import Index, Variable, minimum, variable
from iree_spv.ir.expr import apply, compare, const, position, select, within
from iree_spv.kernel import ir
from iree_spv.runtime import Executable
from iree_spv.spirv import assemble, emit

F32, I32 = DType.f32, DType.i32


def source(name, size, dtype=F32):
    return ir.FlatArray(name, dtype, size, ir.Space.INPUT)


def result(name, size, dtype=F32):
    return ir.FlatArray(name, dtype, size, ir.Space.OUTPUT)


def shared(name, size, dtype=F32):
    return ir.FlatArray(name, dtype, size, ir.Space.SHARED)


def kernel(buffers, body, size=1, count=1, subgroup_size=None, comment=()):
    bound = tuple(b for b in buffers if b.space is not ir.Space.SHARED)
    local = tuple(b for b in buffers if b.space is ir.Space.SHARED)
    return ir.Kernel("test", comment, bound, local, size, (count, 1, 1), subgroup_size, tuple(body))


def invocation(size):
    return variable(ir.INVOCATION_ID, size)


def workgroup(count):
    return variable(ir.WORKGROUP_IDS[0], count)


def loop(name, extent, body, carried=(), start=None, step=1):
    return ir.For(Variable(name, extent), start or Index(), step, tuple(body), tuple(carried))


def executable(device, kernel, target=None):
    module = emit(kernel, target or device.target)
    shader = model.Shader(
        kernel.name,
        module.assembly,
        assemble(module.assembly),
        (kernel.workgroup_size, 1, 1),
        kernel.subgroup_size,
        features=module.features,
        matrix_shapes=module.matrix_shapes,
    )
    buffers = tuple(model.Buffer(b.name, b.space.value, b.dtype, (b.size,)) for b in kernel.buffers)
    bindings = tuple(
        model.Binding(k, 0, b.size_bytes, b.kind == "output") for k, b in enumerate(buffers)
    )
    dispatch = model.DispatchCommand(kernel.name, shader, bindings, kernel.workgroup_count)
    return Executable(device, model.Bundle("main", device.target.name, buffers, (dispatch,)))


def run(device, kernel, arrays, target=None):
    """The outputs, given the inputs; both are flat and in the order of their bindings."""
    with executable(device, kernel, target) as program:
        program.poison()
        return program.run([np.ravel(array) for array in arrays])


def staged_product(barriers=(True, True)):
    """`relu(a @ b)` for 10x24 and 24x4, with `b` staged in shared memory, and its NumPy form."""
    a, b, c, tile = source("a", 240), source("b", 96), result("c", 40), shared("tile", 32)
    me, block, k, step = invocation(8), variable("block", 2), variable("k", 24), variable("step", 8)
    row = block * 8 + me
    total, partial = (ir.variable(name, F32, (4,)) for name in ("total", "partial"))
    left = ir.load(a, position(minimum(row, 9) * 24 + minimum(k + step, 23)))
    update = ir.multiply_add(ir.vector([left] * 4), ir.load(tile, position(step * 4), 4), partial)
    copy = ir.Store(tile, position(me * 4), ir.load(b, position(minimum(k + me, 23) * 4), 4))
    inner = loop("step", 8, [], [ir.Carried(partial, total, update)])
    first, second = ([ir.Barrier()] * wanted for wanted in barriers)
    zero = const(0, F32)
    sums = ir.Carried(total, ir.vector([zero] * 4), partial)
    outer = loop("k", 24, [*first, copy, *second, inner], [sums], step=8)
    value = ir.vector([apply("maximumf", ir.element(total, n), zero) for n in range(4)])
    store = ir.Store(c, position(row * 4), value, within(row, 10))
    body = [loop("block", 2, [outer, store], start=workgroup(1))]
    return kernel([a, b, c, tile], body, size=8), lambda a, b: np.maximum(a @ b, 0).ravel()


def branching():
    """Swaps two carried values, and hoists one value that an earlier arm computes too."""
    x, y = source("x", 4, I32), result("y", 32, I32)
    me, trip = invocation(4), variable("trip", 4)
    p, q = ir.variable("p", I32), ir.variable("q", I32)
    loaded = ir.load(x, position(me))
    twice, place = apply("addi", loaded, loaded), trip * 8 + me
    choice = ir.If(
        within(trip - 1, 2),
        (ir.Store(y, position(place), twice),),
        (ir.Store(y, position(place), p),),
    )
    after = ir.Store(y, position(place + 4), select(compare("slt", q, p), twice, q))
    carried = [ir.Carried(p, loaded, q), ir.Carried(q, const(5, I32), p)]

    def answer(x):
        rows, p, q = [], x, np.full(4, 5)
        for trip in range(4):
            rows += [2 * x if trip in (1, 2) else p, np.where(q < p, 2 * x, q)]
            p, q = q, p
        return np.ravel(rows)

    return kernel([x, y], [loop("trip", 4, [choice, after], carried)], size=4), answer
