"""The moves reach every mechanism, the ranking learns, and the value check is sharp."""

import math
from dataclasses import replace

import numpy as np
import pytest

from iree_spv import api, compiler, ops
from iree_spv.choose.default import default_schedule
from iree_spv.errors import ConfigError
from iree_spv.schedule.model import Role, Schedule, axis
from iree_spv.schedule.verify import verify
from iree_spv.target import load_target
from iree_spv.tuning.candidates import Candidates
from iree_spv.tuning.moves import neighbours
from iree_spv.tuning.ranking import Prospect, choose
from iree_spv.tuning.test_case import KernelTest, mismatch
from tools.bench.layers import Layer

TARGET = load_target("swiftshader")
START = Schedule(
    (
        axis("oh", register=2),
        axis("ow", register=2),
        axis("oc", subgroup=1, invocation=4, vector=2),
        axis("ic", register=2),
    ),
    broadcast=(0,),
)


@pytest.fixture(scope="module")
def dispatch():
    graph = api.read(Layer("a", (12, 12), 16, 32, (3, 3), (1, 1)).mlir())
    return compiler.plan(graph.specialize([(1, 12, 12, 16)], {}), TARGET).flow.dispatches[0]


def planned(size, channels, filters, target=TARGET, precision="f32"):
    """The launch of a 3x3 layer that has another before and after it, as in a network."""
    x = ops.input((1, 4, size, size))
    for shape in ((channels, 4, 1, 1), (filters, channels, 3, 3), (4, filters, 1, 1)):
        x = ops.relu(ops.conv2d(x, np.ones(shape, np.float32), padding=shape[2] // 2))
    graph, options = api.read(x).specialize([(1, 4, size, size)], {}), compiler.Options()
    launches = compiler.plan(graph, target, replace(options, precision=precision)).launches
    return max(launches, key=lambda launch: launch.chosen_for.flops)


def legal_neighbours(dispatch, schedule, target=TARGET):
    found = []
    for other in neighbours(dispatch, schedule, target):
        try:
            verify(dispatch, other, target)
        except ConfigError:
            continue
        found.append(other)
    return found


@pytest.mark.parametrize(
    "wanted",
    [
        "oh[register=3]",
        "ow[register=4]",
        "oh[] ow[register=4]",
        "ow[register=2] oh[register=2]",
        "oh*ow[register=4]",
        "vector=4",
        "oc[subgroup=2",
        "ic[workgroup=2",
        "kw[register=3]",
        "pack=1",
        "stage=1",
        "halo=0",
        "peel",
        "chain",
        "vector=8",
    ],
)
def test_one_move_reaches(dispatch, wanted):
    assert any(wanted in str(other) for other in legal_neighbours(dispatch, START))


def test_the_default_schedule_can_be_unfused(dispatch):
    found = legal_neighbours(dispatch, default_schedule(dispatch, TARGET))
    assert any(("oc",) in [axis.loops for axis in other.axes] for other in found)


def test_the_first_trials_on_a_gpu_are_of_every_kind_of_schedule():
    target = load_target("nvidia-ampere")
    launch = planned(32, 128, 128, target, "f16")
    candidates, tried = Candidates(launch.chosen_for, target, 8192), []
    candidates.ratios[launch.schedule] = 1.0
    while len(tried) < 12:
        tried += candidates.propose(4, most_effort=5)
        candidates.ratios |= dict.fromkeys(tried, 1.1)
    matrices = [it for it in [launch.schedule, *tried] if it.has(Role.FRAGMENT)]
    assert len(set(tried)) == len(tried)
    for has in (
        lambda it: it.halo,
        lambda it: it.in_matrix,
        lambda it: 1 in it.stage,
        lambda it: any("ic" in a.loops and a.size(Role.SUBGROUP) > 1 for a in it.axes),
    ):
        assert {bool(has(it)) for it in matrices} == {True, False}


def test_moves_reach_teams_the_matrix_epilogue_and_other_matrices():
    target = load_target("nvidia-ampere")
    narrow = replace(target.matrix_shapes[0], n=8)
    target = replace(target, matrix_shapes=(*target.matrix_shapes, narrow))
    sides = axis("ow", subgroup=1, fragment=16), axis("oc", subgroup=2, fragment=16)
    start = Schedule((*sides, axis("ic", fragment=16)), stage=(0, 1))
    dispatch = planned(32, 128, 128, target, "f16").chosen_for
    found = " | ".join(map(str, legal_neighbours(dispatch, start, target)))
    for wanted in ("in_matrix", "halo=0", "ic[subgroup=2", "register=2 fragment=8"):
        assert wanted in found


@pytest.mark.parametrize(
    ("size", "filters", "wanted"),
    [
        (12, 64, "oh[register=2] ow[register=6] oc[subgroup=2 invocation=4 "),
        (7, 32, "oh[register=1] ow[register=7] oc[subgroup=2 invocation=4 vector=4]"),
    ],
)
def test_a_winner_is_refitted_for_a_similar_layer_and_tried_there_first(size, filters, wanted):
    launches, families = (planned(12, 16, 32), planned(size, 16, filters)), {}
    donor, layer = (Candidates(it.chosen_for, TARGET, 8192) for it in launches)
    donor.join(families), layer.join(families)
    lanes = axis("oc", subgroup=2, invocation=4, vector=4)
    donor.winner = Schedule((axis("oh", register=2), axis("ow", register=6), lanes), broadcast=(0,))
    assert str(layer.propose(2, math.inf)[0]).startswith(wanted)


def test_a_winner_that_the_cost_model_condemns_for_a_similar_layer_is_no_guess():
    launches, families = (planned(12, 16, 32), planned(8, 16, 32)), {}
    donor, layer = (Candidates(it.chosen_for, TARGET, 8192) for it in launches)
    donor.join(families), layer.join(families)
    layer.ratios[launches[1].schedule] = 1.0
    donor.winner = launches[0].schedule
    assert layer.guesses()
    donor.winner = Schedule((axis("oc", invocation=4),))
    assert not layer.guesses()


def test_measurements_overrule_a_wrong_cost_model():
    """The model prefers small sizes, but large ones are faster."""
    pool = {n: Prospect(0.02 * n, {"size": 3 * n}, 1.0) for n in (-5, 5)}
    measured = [(Prospect(n / 50, {"size": 3 * n}, 1.0), math.exp(-n / 20)) for n in range(-4, 5)]
    measured.reverse()
    start = [measured[4]]
    assert choose(pool, [start], 1) == [-5]
    assert choose(pool, [measured], 1) == [5]
    assert choose(pool, [start, measured], 1) == [5]  # Those of a similar layer do too.


def test_a_schedule_unlike_any_tried_goes_before_a_twin_of_the_fastest():
    fastest, other = Prospect(0, {"lanes": 0}, 1), Prospect(0.05, {"lanes": 4}, 1)
    pool = {"twin": replace(fastest, features={"serial": 0.3}), "other": other, "its twin": other}
    assert choose(pool, [[(fastest, 1.0)]], 2) == ["other", "twin"]


def test_of_two_equals_the_one_that_compiles_faster_goes_first():
    known, slow = Prospect(0, {"a": 0}, 1), Prospect(0, {"a": 1}, 9)
    assert choose({"slow": slow, "fast": replace(slow, effort=1)}, [[(known, 1.0)]], 1) == ["fast"]


def test_a_test_case_keeps_the_signature_but_not_the_weights(dispatch):
    test_case = KernelTest.of(dispatch)
    assert test_case.dispatch.signature == dispatch.signature
    weights = test_case.dispatch.slots[1].storage.data
    assert set(weights * 16) == set(range(-4, 5))


def test_only_integers_that_come_from_floats_may_be_a_step_off_here_and_there():
    wanted = np.arange(-128, 128, dtype=np.int8)
    near = wanted + (wanted == 5)
    assert mismatch([near], [wanted], slack=1e-4) is None
    assert mismatch([near], [wanted])
    for far in (wanted + np.int8(2) * (wanted == 5), wanted + (wanted > 0)):
        assert mismatch([far], [wanted], slack=1e-4)


def test_small_results_are_compared_by_their_own_scale():
    small = np.float32([1e-6, 2e-6, np.nan])
    assert mismatch([small], [small]) is None
    assert "differ" in mismatch([small * np.float32(1.01)], [small])
    assert "differ" in mismatch([np.int32([1])], [np.int32([2])])
