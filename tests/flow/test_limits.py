"""Every limit of the target is kept, whatever the driver tolerates."""

import numpy as np
import pytest

from iree_spv import ops
from iree_spv.compiler import compile_graph
from iree_spv.dtypes import DType
from iree_spv.errors import ConfigError, LimitError
from iree_spv.ir import build, expr
from iree_spv.ir.graph import Access, Graph, Input, Loop, Port, StructuredOp
from iree_spv.runtime import Executable
from iree_spv.schedule.model import Schedule, axis
from iree_spv.target import load_target
from tests.support.kernels import check, graph_of, integers, layer, steps


def graph(inputs, results):
    return Graph("main", *(tuple(Port("t", t) for t in side) for side in (inputs, results)))


def test_the_workgroup_count(swiftshader):
    bundle = check(swiftshader, layer((40, 40)), max_workgroup_count=(3, 2, 1))
    assert np.all(np.array(bundle.dispatches[0].workgroup_count) <= (3, 2, 1))


def test_bindings_in_a_chain_and_in_one_op(swiftshader):
    inputs = [ops.input((2, 3)) for _ in range(9)]
    bundle = check(
        swiftshader, graph_of(sum(inputs[1:], inputs[0]), ops.cat(inputs, 1)), max_bindings=4
    )
    assert max(len(dispatch.bindings) for dispatch in bundle.dispatches) == 4


@pytest.mark.parametrize(
    "make",
    [
        lambda: layer((30, 20), batch=2),
        lambda: layer((4, 4), cin=32, cout=40),
        lambda: graph_of(ops.matmul(ops.input((1, 9000)), ops.input((9000, 1)))),
        lambda: graph_of(ops.relu(ops.input((20001,), "f16"))),
    ],
)
def test_the_buffer_range(swiftshader, make):
    bundle = check(swiftshader, make(), max_buffer_range=16384)
    bindings = [binding for dispatch in bundle.dispatches for binding in dispatch.bindings]
    assert max(binding.size for binding in bindings) <= 16384
    assert {binding.offset % 256 for binding in bindings} == {0}
    assert len(bundle.dispatches) > 1


def test_a_computed_place_follows_its_window(swiftshader):
    """The offset is arithmetic on a position, and known once a half has only one point."""
    table = Input((9000,), DType.f32)
    place = expr.apply("muli", expr.position(build.point([2])[0]), expr.const(8000, DType.i32))
    beside = expr.apply("addi", place, expr.const(5, DType.i32))
    both = expr.apply("addf", *[expr.extract(0, DType.f32, [p]) for p in (place, beside)])
    picked = build.compute("pick", [2], [], lambda: both, [table])
    total = build.reduce(picked, [0], build.splat(expr.const(0, DType.f32)), "addf")
    values = [np.arange(9000, dtype="float32")]
    check(swiftshader, graph([table], [total]), inputs=values, max_buffer_range=16384)


def test_parts_whose_results_exceed_the_buffer_range_are_an_unfit_schedule():
    product = graph_of(ops.matmul(ops.input((64, 64)), ops.input((64, 64))))
    (loop,) = steps(product)[0].dispatch.reduction_loops
    with pytest.raises(ConfigError, match="partial results would exceed"):
        steps(product, Schedule((axis(loop.name, workgroup=64),)), max_buffer_range=16384)


def test_an_allocation_that_is_too_large_is_refused():
    with pytest.raises(LimitError, match="allocates at most"):
        compile_graph(graph_of(ops.relu(ops.input((2**29,)))), load_target("swiftshader"))


def test_loop_trips_of_a_sum(swiftshader):
    product = graph_of(ops.matmul(ops.input((5, 3001)), integers(3001, 6)))
    bundle = check(swiftshader, product, max_loop_trips=50)
    assert 0 < max(dispatch.shader.loop_trips for dispatch in bundle.dispatches) <= 50


def test_loop_trips_of_a_reduction_whose_order_matters(device):
    """The place of the first maximum, past lavapipe 22's silent cap."""
    x = Input((2, 140000), DType.f32)
    row, k = Loop("row", 2), Loop("k", 140000, is_reduction=True)
    value, best, place = expr.arg(0, DType.f32), expr.arg(1, DType.f32), expr.arg(2, DType.i32)
    is_better = expr.compare("ogt", value, best)
    starts = [build.splat(expr.const(-9, dtype), [2]) for dtype in (DType.f32, DType.i32)]
    op = StructuredOp(
        "argmax",
        (row, k),
        (Access(x, (row.index, k.index)),),
        tuple(Access(start, (row.index,)) for start in starts),
        (
            expr.select(is_better, value, best),
            expr.select(is_better, expr.position(k.index), place),
        ),
    )
    data = np.zeros(x.shape, "float32")
    data[0, [139990, 139999]] = data[1, [5, 100000]] = 1

    with Executable(device, compile_graph(graph([x], op.results), device.target)) as executable:
        assert executable.run([data])[1].tolist() == [139990, 5]


@pytest.mark.parametrize("target", ["swiftshader", "nvidia-ampere", "vulkan-baseline"])
def test_a_long_reduction_is_spread_over_invocations_and_dispatches(target):
    total = graph_of(ops.matmul(ops.input((1, 2**20)), ops.input((2**20, 1))))
    first, second = steps(total, target=target)
    assert first.kernel.workgroup_size > 1
    assert np.prod(first.kernel.workgroup_count) == second.dispatch.reduction_size > 1


@pytest.mark.parametrize("shape", [(1001,) * 3, (5,) * 12])
def test_a_huge_reduction_over_scattered_axes_is_planned_at_once(shape):
    x = Input(shape, DType.i8)
    source = build.extract_slice(x, [0] * len(shape), [n - 1 for n in shape], [1] * len(shape))
    total = build.reduce(source, range(len(shape)), build.splat(expr.const(0, DType.i8)), "maxsi")
    assert len(steps(graph([x], [total]), target="lavapipe", max_buffer_range=2**30)) <= 3
