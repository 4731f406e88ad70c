"""The moves reach every mechanism, the ranking learns, and the value check is sharp."""

import math
from dataclasses import replace

import numpy as np
import pytest

from iree_spv import api, compiler
from iree_spv.choose.default import default_schedule
from iree_spv.errors import ConfigError
from iree_spv.schedule.model import Role, Schedule, axis
from iree_spv.schedule.verify import verify
from iree_spv.target import load_target
from iree_spv.tuning.moves import neighbours
from iree_spv.tuning.ranking import Prospect, choose
from iree_spv.tuning.specimen import Specimen, mismatch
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


def legal_neighbours(dispatch, schedule):
    found = []
    for other in neighbours(dispatch, schedule, TARGET):
        try:
            verify(dispatch, other, TARGET)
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
    ],
)
def test_one_move_reaches(dispatch, wanted):
    assert any(wanted in str(other) for other in legal_neighbours(dispatch, START))


def test_the_default_schedule_can_be_unfused_and_gain_subgroups(dispatch):
    found = legal_neighbours(dispatch, default_schedule(dispatch, TARGET))
    assert any(other.has(Role.SUBGROUP) for other in found)
    assert any(("oc",) in [axis.loops for axis in other.axes] for other in found)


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


def test_a_specimen_keeps_the_signature_but_not_the_weights(dispatch):
    specimen = Specimen.of(dispatch)
    assert specimen.dispatch.signature == dispatch.signature
    weights = specimen.dispatch.slots[1].storage.data
    assert set(weights * 16) == set(range(-4, 5))


def test_small_results_are_compared_by_their_own_scale():
    small = np.float32([1e-6, 2e-6, np.nan])
    assert mismatch([small], [small]) is None
    assert "differ" in mismatch([small * np.float32(1.01)], [small])
    assert "differ" in mismatch([np.int32([1])], [np.int32([2])])
