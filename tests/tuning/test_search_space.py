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
from iree_spv.tuning.similar_layers import carried_over, family
from iree_spv.tuning.test_case import KernelTest
from iree_spv.tuning.values import Slack, mismatch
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
        "broadcast=1",
        "vector=8",
        "oh[workgroup=3 register=2]",
    ],
)
def test_one_move_reaches(dispatch, wanted):
    assert any(wanted in str(other) for other in legal_neighbours(dispatch, START))


def test_the_default_schedule_can_be_unfused_and_gain_subgroups(dispatch):
    found = legal_neighbours(dispatch, default_schedule(dispatch, TARGET))
    assert any(other.has(Role.SUBGROUP) for other in found)
    assert any(("oc",) in [axis.loops for axis in other.axes] for other in found)


def test_moves_limit_a_tile_and_lift_the_limit(dispatch):
    start = Schedule((axis("oh", serial=2, invocation=4),))
    (limited,) = [it for it in legal_neighbours(dispatch, start) if "limit=6" in str(it)]
    assert any(str(it).endswith(str(start)) for it in legal_neighbours(dispatch, limited))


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
        (12, 64, "oh[register=2] ow[register=6] oc[subgroup=2 invocation=4 vector=4]"),
        (7, 12, "oh[register=2] ow[register=7] oc[subgroup=1 invocation=4 register=3]"),
    ],
)
def test_a_winner_is_refitted_for_a_similar_layer_and_tried_there_first(size, filters, wanted):
    donor, launch = planned(12, 16, 32).chosen_for, planned(size, 16, filters)
    lanes = axis("oc", subgroup=2, invocation=4, vector=4)
    winner = Schedule((axis("oh", register=2), axis("ow", register=6), lanes), broadcast=(0,))
    guess = carried_over(winner, donor, launch.chosen_for)
    assert family(donor) == family(launch.chosen_for) and str(guess).startswith(wanted)
    layers = [Candidates(it, TARGET, 8192) for it in (donor, launch.chosen_for)]
    layers[0].winner, layers[1].similar_layers = winner, layers
    assert layers[1].propose(2, math.inf)[0] == guess


def test_the_ranking_learns_from_similar_layers():
    pool = [Prospect(0, {"size": size}, 1.0) for size in (-2, 2)]
    start = (Prospect(0, {"size": 0}, 1.0), 1.0)
    for better in (0, 1):
        similar = [start, (pool[better], 0.7), (pool[1 - better], 1.4)]
        assert choose([start], pool, 1, [similar]) == [better]


def test_measurements_overrule_a_wrong_cost_model():
    """The model prefers small sizes, but the time is least at size 7."""
    pool = {size: Prospect(0.03 * size, {"size": size}, 1.0) for size in range(40)}
    measured = {0: math.exp(0.7)}
    for _ in range(4):
        rest = [size for size in pool if size not in measured]
        known = [(pool[size], time) for size, time in measured.items()]
        for number in choose(known, [pool[size] for size in rest], 2):
            measured[rest[number]] = math.exp(0.1 * abs(rest[number] - 7))
    assert min(measured.values()) == 1


def test_of_two_equals_the_one_that_compiles_faster_goes_first():
    known, slow = Prospect(0, {"a": 0}, 1), Prospect(0, {"a": 1}, 9)
    assert choose([(known, 1.0)], [slow, replace(slow, effort=1)], 1) == [1]


def test_a_test_case_keeps_the_signature_but_not_the_weights(dispatch):
    test_case = KernelTest.of(dispatch)
    assert test_case.dispatch.signature == dispatch.signature
    weights = test_case.dispatch.slots[1].storage.data
    assert set(weights * 16) == set(range(-4, 5))


def test_only_integers_that_come_from_floats_may_be_a_step_off_here_and_there():
    wanted = np.arange(-128, 128, dtype=np.int8)
    near = wanted + (wanted == 5)
    assert mismatch([near], [wanted], Slack(is_rounded=True)) is None
    assert mismatch([near], [wanted])
    for far in (wanted + np.int8(2) * (wanted == 5), wanted + (wanted > 0)):
        assert mismatch([far], [wanted], Slack(is_rounded=True))


def test_small_results_are_compared_by_their_own_scale():
    small = np.float32([1e-6, 2e-6, np.nan])
    assert mismatch([small], [small]) is None
    assert "differ" in mismatch([small * np.float32(1.01)], [small])
    assert "differ" in mismatch([np.int32([1])], [np.int32([2])])
