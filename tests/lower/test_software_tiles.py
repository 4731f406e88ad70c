"""Swaps, rolled epilogues and loops over results: what the rules for software drivers rely on."""

from dataclasses import replace

import numpy as np
import pytest

import iree_spv
from iree_spv import Dim, ops
from iree_spv.kernel.statistics import statistics
from iree_spv.schedule.model import Role, Schedule, axis
from tests.support.kernels import Fixed, check, elements, integers, layer, loops, steps


def tile(rows, depth, columns=4, serial=1, pack=(1,), chain=True):
    """Of a 1x1 layer, with lanes along its channels."""
    lanes = axis("oc", subgroup=1, invocation=4, register=columns // 4, vector=4)
    pixels = axis(("oh", "ow"), serial=serial, register=rows)
    return Schedule((pixels, lanes, axis("ic", **depth)), pack=pack, broadcast=(0,), chain=chain)


def pointwise(size=(5, 7), cin=64, cout=32, **options):
    return layer(size, cin, cout, kernel=1, pad=0, **options)


def kinds(kernel):
    return [elements(kernel.body, op) for op in ("subgroup_broadcast", "subgroup_shuffle_xor")]


def test_four_steps_of_a_sum_go_by_three_swaps():
    (swapped,) = steps(pointwise(), tile(4, {"register": 4}))
    (plain,) = steps(pointwise(), tile(4, {"vector": 4}))
    assert (kinds(swapped.kernel), kinds(plain.kernel)) == ([0, 12], [16, 0])


def test_a_target_without_quad_operations_broadcasts():
    features = iree_spv.target.load_target("swiftshader").features - {"subgroup_quad"}
    (launch,) = steps(pointwise(), tile(4, {"register": 4}), features=features)
    assert kinds(launch.kernel) == [16, 0]


@pytest.mark.parametrize("cin", [8, 16, 21])
@pytest.mark.parametrize("changes", [{}, {"pack": ()}, {"chain": False}, {"serial": 3}], ids=str)
def test_swaps_are_right_where_tiles_overhang(swiftshader, cin, changes):
    schedule = tile(3, {"register": 4, "vector": 2}, **changes)
    bundle = check(swiftshader, pointwise(cin=cin, cout=20), schedule)
    assert "subgroup_quad" in bundle.shaders[0].features


@pytest.mark.parametrize("last", ["ic", "kw"])
def test_swaps_are_right_in_a_padded_window(swiftshader, last):
    lanes = axis("oc", subgroup=1, invocation=4)
    sums = sorted([axis("kw", register=4), axis("ic", register=4)], key=lambda it: it.name == last)
    schedule = Schedule((axis("ow", register=3), lanes, *sums), broadcast=(0,), chain=True)
    bundle = check(swiftshader, layer((5, 7), cin=6, cout=6), schedule)
    assert "subgroup_quad" in bundle.shaders[0].features


def test_an_overhang_of_swapped_steps_adds_no_infinity(swiftshader):
    image = integers(1, 5, 7, 6)
    image[0, 2, 3, 5] = np.inf
    check(swiftshader, pointwise(cin=6), tile(3, {"register": 4}), [image])


@pytest.mark.parametrize("rows, trips", [(16, 4), (25, 5), (18, 6), (17, 1)])
def test_a_large_epilogue_is_a_loop(swiftshader, rows, trips):
    schedule = tile(rows, {"vector": 4})
    (launch,) = steps(pointwise(), schedule)
    assert [it.counter.extent for it in loops(launch.kernel.body)[1:]] == [trips] * (trips > 1)
    assert statistics(launch.kernel).loop_trips <= launch.lowered.loop_trips
    check(swiftshader, pointwise(), schedule)


def test_only_a_driver_whose_stores_branch_gets_that_loop():
    (launch,) = steps(pointwise(), tile(16, {"vector": 4}), quirks=frozenset())
    assert len(loops(launch.kernel.body)) == 1


def test_a_rolled_epilogue_takes_a_range_and_a_residual(swiftshader):
    x, weights = ops.input((1, 64, 3, Dim(1, 40))), integers(64, 64, 1, 1)
    schedule = tile(16, {"register": 4})
    schedule = replace(schedule, axes=(axis("ow", register=16), *schedule.axes[1:]))
    sums = ops.add(ops.conv2d(x, weights), x)
    program = iree_spv.compile(sums, device=swiftshader, strategy=Fixed(schedule))
    assert "for_rows" in program.dispatches[0].assembly
    for width in (1, 17, 40):
        image = integers(1, 64, 3, width)
        expected = np.einsum("fc,nchw->nfhw", weights[..., 0, 0], image) + image
        np.testing.assert_array_equal(program(image), expected)


@pytest.mark.parametrize("target", ["swiftshader", "lavapipe-26"])
def test_the_rules_load_a_shallow_layers_weights_once(target):
    (launch,) = steps(pointwise((56, 56), cin=16, cout=96), target=target)
    found = statistics(launch.kernel)
    assert {bool(it.carried) for it in loops(launch.kernel.body)} == {False}
    assert found.multiply_adds_per_global_element > 8


def test_narrow_groups_are_not_looped_down_the_rows():
    (launch,) = steps(layer((28, 28), 256, 256, groups=32), target="lavapipe-26")
    assert all(it.size(Role.SERIAL) == 1 for it in launch.schedule.axes if it.loops == ("oh",))
