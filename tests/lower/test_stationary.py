"""A factor that waits in a private array while a loop goes through the results."""

import numpy as np
import pytest

import iree_spv
from iree_spv import Dim, ops
from iree_spv.compiler import plan
from iree_spv.dtypes import DType
from iree_spv.frontend.onnx import read_onnx
from iree_spv.index import variable
from iree_spv.ir import expr
from iree_spv.kernel import ir
from iree_spv.kernel.interpreter import Trap, interpret
from iree_spv.kernel.statistics import statistics
from iree_spv.reference import evaluate
from iree_spv.schedule.model import Role, Schedule, axis
from iree_spv.target import load_target
from tests.support.kernels import (
    Fixed,
    check,
    inputs_for,
    integers,
    layer,
    options_for,
    steps,
)
from tests.support.onnx_models import model, node
from tools.fuzz.interpret import interpret_plan

LANES = {"subgroup": 1, "invocation": 4}


def weights_kept(pixels=("oh", "ow"), taps=1, chain=True, **depth):
    window = [axis(name, register=taps) for name in ("kh", "kw")]
    axes = (axis(pixels, serial=8), axis("oc", **LANES, register=2, vector=2), *window)
    return Schedule((*axes, axis("ic", **depth)), pack=(1,), broadcast=(0,), chain=chain)


def image_kept(**depth):
    axes = (axis("oc", serial=7), axis(("oh", "ow"), **LANES, register=3), axis("ic", **depth))
    return Schedule(axes, pack=(1,), broadcast=(1,), chain=True)


def pointwise(cin, **options):
    return layer((5, 7), cin, 20, kernel=1, pad=0, **options)


CASES = {
    "swapped": (pointwise(32), weights_kept(register=8, vector=4)),
    "overhanging": (pointwise(21), weights_kept(register=24)),
    "broadcast": (pointwise(9), weights_kept(register=9)),
    "in vectors": (pointwise(16), weights_kept(chain=False, register=4, vector=4)),
    "in parts": (pointwise(44), weights_kept(workgroup=3, register=8, vector=2)),
    "halves": (pointwise(16, dtype="float16"), weights_kept(register=8, vector=2)),
    "padded": (layer((5, 7), 4, 20), weights_kept("ow", taps=3, register=4)),
    "image": (pointwise(32), image_kept(register=8, vector=4)),
    "image in parts": (pointwise(30), image_kept(workgroup=2, register=16)),
}


@pytest.mark.parametrize("name", CASES)
def test_either_factor_is_kept_and_the_sums_are_right(swiftshader, name):
    graph, schedule = CASES[name]
    done = plan(graph, load_target("swiftshader"), options_for(schedule))
    kernel, inputs = done.launches[0].kernel, inputs_for(graph)
    assert len(kernel.private) == 1
    assert statistics(kernel).loop_trips <= done.launches[0].lowered.loop_trips
    np.testing.assert_array_equal(interpret_plan(done, inputs)[0], evaluate(graph, inputs)[0])
    check(swiftshader, graph, schedule)


@pytest.mark.parametrize("schedule", [weights_kept(register=24), image_kept(register=24)])
def test_an_overhang_adds_no_infinity(swiftshader, schedule):
    image = integers(1, 5, 7, 21)
    image[0, 2, 3, :2] = np.inf, 1
    check(swiftshader, pointwise(21), schedule, [image])


def test_nothing_is_kept_across_a_loop_of_the_reduction_or_for_another_driver():
    assert not steps(pointwise(64), weights_kept(register=32))[0].kernel.private
    assert not steps(pointwise(32), weights_kept(register=32), quirks=frozenset())[0].kernel.private


def test_the_interpreter_traps_a_place_in_a_neighbour_s_array():
    array = ir.FlatArray("kept", DType.f32, 2, ir.Space.PRIVATE)
    place = expr.position(2 - 2 * variable(ir.INVOCATION_ID, 2))
    store = ir.Store(array, place, expr.const(1, array.dtype))
    with pytest.raises(Trap, match=r"kept\[2\] is out of range"):
        interpret(ir.Kernel("k", (), (), (), 2, (1, 1, 1), None, (store,), private=(array,)), [])


def test_a_loop_over_results_ends_with_a_run_time_extent(swiftshader):
    weights = integers(16, 16, 1, 1)
    sums = ops.conv2d(ops.input((1, 16, 1, Dim(1, 40))), weights)
    schedule = weights_kept("ow", register=16)
    program = iree_spv.compile(sums, device=swiftshader, strategy=Fixed(schedule))
    for width in (1, 8, 19, 40):
        image = integers(1, 16, 1, width)
        expected = np.einsum("fc,nchw->nfhw", weights[..., 0, 0], image)
        np.testing.assert_array_equal(program(image), expected)
    assert "OpLogicalAnd" in program.dispatches[0].assembly


@pytest.mark.parametrize(("size", "kept"), [((56, 56), "oc"), ((7, 7), "oh")])
def test_the_rules_keep_the_factor_that_more_trips_use(size, kept):
    launch = steps(layer(size, 512, 1024, kernel=1, pad=0))[0]
    (lanes,) = (it for it in launch.schedule.axes if it.size(Role.INVOCATION) > 1)
    assert launch.kernel.private and lanes.loops[0] == kept


@pytest.mark.parametrize("channels", [(64, 9), (64, 40), (300, 8)])
def test_sums_in_turn_get_no_tile_that_loads_a_weight_for_each_product(channels):
    nodes = [
        node("Resize", "low,,scales", "up", mode="nearest"),
        node("Concat", "up,full", "joined", axis=1),
        node("Conv", "joined,w", pads=[1] * 4),
    ]
    shapes = {"low": (1, channels[0], 24, 40), "full": (1, channels[1], 48, 80)}
    constants = {"scales": np.float32([1, 1, 2, 2]), "w": integers(64, sum(channels), 3, 3)}
    graph = read_onnx(model(nodes, shapes, constants)).specialize(list(shapes.values()), {})
    (launch,) = (it for it in steps(graph) if it.dispatch.earlier)
    assert statistics(launch.kernel).multiply_adds_per_global_element > 4


def test_parts_take_no_more_memory_as_images_grow():
    small, large = (steps(layer((n, n), 128, 128))[0].schedule for n in (20, 200))
    assert small.size(Role.WORKGROUP) > 1 == large.size(Role.WORKGROUP)
