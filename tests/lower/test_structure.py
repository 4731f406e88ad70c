"""What schedules do to the kernel IR: nothing in a schedule is ignored."""

from dataclasses import replace

import numpy as np
import pytest

from iree_spv import ops
from iree_spv.kernel import ir
from iree_spv.schedule.model import Schedule, axis
from iree_spv.schedule.nest import distribute, fold
from iree_spv.target import load_target
from tests.support.kernels import check, elements, expressions, graph_of, layer, loops, steps

TILED = Schedule(
    (
        axis("oh", register=2),
        axis("ow", register=4),
        axis("oc", subgroup=1, invocation=4, vector=4),
        axis("kh", register=3),
        axis("kw", register=3),
        axis("ic"),
    )
)


def nests(graph, schedule):
    (step,) = steps(graph, schedule)
    general = distribute(step.dispatch, schedule, load_target("swiftshader"))
    return general, fold(general), step.kernel


def test_perfect_tiles_fold_the_loops_and_the_min_away():
    general, folded, kernel = nests(layer(pad=0, size=(10, 10)), TILED)
    assert all(axis.is_loop and "min(" in str(axis.size) for axis in general.axes)
    assert not any(axis.is_loop for axis in folded.parallel)
    assert [axis.size.constant for axis in folded.axes if not axis.size.terms] == [
        1,
        2,
        4,
        16,
        3,
        3,
        1,
    ]
    assert [loop.counter.name for loop in loops(kernel.body)] == ["ic.tile"]
    assert not {"within", "minui", "select"} & {e.op for e in expressions(kernel.body)}


def test_tiles_that_do_not_divide_keep_the_min_and_guard_their_stores():
    _, folded, kernel = nests(layer(pad=0, size=(9, 10)), TILED)
    assert [axis.name for axis in folded.axes if axis.size.terms] == ["oh"]
    guards = [s.guard.op for s in ir.statements(kernel.body) if isinstance(s, ir.Store)]
    assert guards == ["const"] * 4 + ["within"] * 4  # The second row of the last tile overhangs.


def test_fewer_workgroups_than_tiles_keep_the_cyclic_loop(swiftshader):
    schedule = replace(TILED, axes=(axis("oh", workgroup=3, register=2), *TILED.axes[1:]))
    _, _, kernel = nests(layer(size=(14, 8)), schedule)
    outer = loops(kernel.body)[0]
    assert (outer.counter.extent, outer.step) == (7, 3)
    assert np.prod(kernel.workgroup_count) == 3 * 2
    check(swiftshader, layer(size=(14, 8)), schedule)


def inner_counts(graph, schedule):
    body = loops(steps(graph, schedule)[0].kernel.body)[-1].body
    return elements(body, "load"), elements(body, "multiply_add")


def test_neighbouring_outputs_share_their_window():
    assert inner_counts(layer(), TILED) == (4 * 6 + 9 * 4, 2 * 4 * 4 * 9)


def test_broadcast_divides_the_shared_loads_among_the_lanes():
    assert inner_counts(layer(), replace(TILED, broadcast=(0,)))[0] == 4 * 6 // 4 + 9 * 4


def test_packing_makes_the_filter_loads_vectors():
    def widths(schedule):
        body = loops(steps(layer(), schedule)[0].kernel.body)[-1].body
        return {e.shape for e in expressions(body) if e.op == "load" and e.attr[0].size > 1000}

    assert widths(TILED) == {()}
    assert widths(replace(TILED, pack=(1,))) == {(4,)}


@pytest.mark.parametrize(("cout", "width"), [(16, (4,)), (130, (2,)), (13, ())])
def test_stores_are_as_wide_as_alignment_allows(cout, width):
    body = steps(layer(cout=cout), TILED)[0].kernel.body
    assert {s.value.shape for s in ir.statements(body) if isinstance(s, ir.Store)} == {width}


def test_odd_shapes_keep_the_structure():
    schedule = replace(TILED, pack=(1,), broadcast=(0,))
    assert inner_counts(layer((13, 17), cin=3, cout=130), schedule) == inner_counts(
        layer(), schedule
    )


def test_staging_adds_barriers_and_moves_the_inner_loads_to_shared_memory():
    axes = (
        axis(("oh", "ow"), invocation=4, vector=4),
        axis("oc", invocation=4, vector=4),
        axis(("kh", "kw", "ic"), serial=8),
    )
    kernel = steps(layer(), Schedule(axes, stage=(0, 1)))[0].kernel
    assert sum(isinstance(s, ir.Barrier) for s in ir.statements(kernel.body)) == 2
    inner = [e for e in expressions(loops(kernel.body)[-1].body) if e.op == "load"]
    assert [(e.attr[0].space, e.shape) for e in inner] == [(ir.Space.SHARED, (4,))] * 2


def test_peeling_leaves_interior_tiles_without_guards(swiftshader):
    graph, schedule = layer((9, 19)), replace(TILED, peel=True)
    (choice,) = steps(graph, schedule)[0].kernel.body
    assert not {"within", "minui"} & {e.op for e in expressions(choice.then)}
    assert {"within", "minui"} <= {e.op for e in expressions(choice.otherwise)}
    check(swiftshader, graph, schedule)


@pytest.mark.parametrize("way", [{}, {"pack": (1,)}, {"stage": (0, 1)}, {"halo": (0,)}])
def test_a_reductions_overhang_does_not_multiply_zero_by_infinity(swiftshader, way):
    graph = graph_of(ops.matmul(ops.input((3, 5)), np.ones((5, 4), "float32")))
    x = np.ones((3, 5), "float32")
    x[1, 0] = np.inf  # The element just past the end of the first row.
    reduction = steps(graph)[0].dispatch.reduction_loops[0].name
    check(swiftshader, graph, Schedule((axis(reduction, register=4),), **way), [x])


def test_a_tile_that_lies_wholly_in_padding_needs_no_branch(device):
    graph = layer((2, 2), pad=9)
    schedule = Schedule((axis("oh", register=2), axis("ow", invocation=2, register=2)))
    assert not any(
        isinstance(s, ir.If) for s in ir.statements(steps(graph, schedule)[0].kernel.body)
    )
    check(device, graph, schedule)


def test_a_point_in_the_overhang_does_not_stand_in_for_one_inside(swiftshader):
    """Tap 3 of one window and tap 0 of the next are one pixel, but only one is guarded rightly."""
    axes = (axis("ow", register=2), axis("oc", invocation=4), axis("kw", register=4))
    graph = layer((6, 6), cin=1, cout=4, stride=3, pad=3)
    check(swiftshader, graph, Schedule(axes, broadcast=(0,)))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("unrolled", [1, 3])
def test_zero_padding_times_an_infinite_weight_is_nan(device, dtype, unrolled):
    weights = np.ones((1, 1, 3, 3), dtype)
    weights[0, 0, 0, 0] = np.inf
    graph = graph_of(ops.conv2d(ops.input((1, 1, 1, 1), "f" + dtype[-2:]), weights, padding=1))
    schedule = Schedule((axis("kh", register=unrolled), axis("kw", register=unrolled)))
    check(device, graph, schedule, [np.ones((1, 1, 1, 1), dtype)])


def test_weights_that_are_all_zero_do_not_swallow_infinity(device):
    graph = graph_of(ops.matmul(ops.input((2, 1)), np.zeros((1, 1), "float32")))
    check(device, graph, inputs=[np.array([[np.inf], [1]], "float32")])
